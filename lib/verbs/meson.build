# Drop-in libibverbs.so.1 and librdmacm.so.1. Their folder is private, so that they never shadow the system's.
verbs_install_dir = get_option('libdir') / 'rpdk' / 'verbs'

verbs_exports = custom_target(
  input: dependency('libibverbs').get_variable('libdir') / 'libibverbs.so.1',
  output: ['libibverbs.map', 'stand_ins.cpp'],
  command: [find_program('python3'), files('exports.py'), '@INPUT@', '@OUTPUT@'],
)

# Threads run in it until the process ends, so it is never unloaded.
verbs_link_args = ['-Wl,-z,nodelete', '-Wl,-Bsymbolic']

# It holds the one copy of RPDK, which librdmacm uses through private symbols.
libibverbs = shared_library(
  'ibverbs',
  files(
    'adapters.cpp',
    'batch.cpp',
    'context.cpp',
    'cq.cpp',
    'engine.cpp',
    'failures.cpp',
    'kernel_only.cpp',
    'local_paths.cpp',
    'memory.cpp',
    'names.cpp',
    'objects.cpp',
    'posting.cpp',
    'progress.cpp',
    'qp.cpp',
    'spin_lock.cpp',
    'start_up.cpp',
  ),
  verbs_exports[1],
  dependencies: rpdk_internal_dep,
  link_args: [verbs_link_args, '-Wl,--version-script=' + verbs_exports[0].full_path()],
  link_depends: verbs_exports[0],
  soversion: 1,
  install: true,
  install_dir: verbs_install_dir,
)

subdir('cm')

librdmacm = shared_library(
  'rdmacm',
  cm_sources,
  include_directories: [public_includes, internal_includes],
  dependencies: [fmt, threads],
  link_with: libibverbs,
  link_args: [verbs_link_args, '-Wl,--version-script=' + cm_version_script],
  link_depends: cm_version_script,
  soversion: 1,
  install: true,
  install_dir: verbs_install_dir,
  install_rpath: '$ORIGIN',
)
