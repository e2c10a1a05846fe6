rpdk_bare_port = executable('rpdk-bare-port', 'bare_port.cpp', dependencies: rpdk_internal_dep)
rpdk_verbs_perf = executable('rpdk-verbs-perf', 'verbs_perf.cpp', dependencies: fmt, link_with: [libibverbs, librdmacm])
rpdk_line_probe = executable('rpdk-line-probe', 'line_probe.cpp', dependencies: threads)

test(
  'bench',
  find_program('python3'),
  args: ['-B', files('../tools/tap.py'), 'test_bench'],
  env: {'PYTHONPATH': meson.current_source_dir(), 'RPDK_BUILD': meson.project_build_root()},
  depends: [rpdk_perf, rpdk_bare_port, rpdk_verbs_perf, rpdk_line_probe],
  protocol: 'tap',
  suite: 'bench',
  is_parallel: false,
  timeout: 120,
)
