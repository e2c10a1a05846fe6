# A stock program cannot load libraries that were built with a sanitizer.
if get_option('b_sanitize') != 'none'
  subdir_done()
endif

announcer = shared_module('announcer', 'announcer.cpp')
allreduce = executable(
  'allreduce',
  'allreduce.cpp',
  cpp_args: '-DOMPI_SKIP_MPICXX',
  dependencies: dependency('ompi-c', include_type: 'system'),
)

# Their cases mostly wait, so they overlap. But some spin, so no other test runs beside them.
foreach name : ['launcher', 'examples', 'benchmarks', 'middleware', 'pyverbs', 'field_faults']
  test(
    name,
    find_program('python3'),
    args: ['-B', files('../tools/tap.py'), '--jobs', '3', 'test_' + name],
    env: {'RPDK_BUILD': meson.project_build_root(), 'PYTHONPATH': meson.current_source_dir()},
    depends: [rpdk_run, rpdk_perf, announcer, allreduce],  # All that is installed, too.
    protocol: 'tap',
    suite: 'programs',
    is_parallel: false,
    timeout: 600,
  )
endforeach
