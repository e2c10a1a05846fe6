# Neither is sanitized: both end up in programs that are not, or run under each other.
redirector = shared_module(
  'rpdk-redirector',
  'redirector.cpp',
  # Left defined, the two macros would rename open() and stat(). A caller may well pass them a null path.
  cpp_args: ['-U_FILE_OFFSET_BITS', '-U_FORTIFY_SOURCE', '-fno-delete-null-pointer-checks', '-fno-exceptions'],
  override_options: ['b_sanitize=none'],
  install: true,
  install_dir: verbs_install_dir,
)

rpdk_run = executable(
  'rpdk-run',
  'main.cpp',
  cpp_args: [
    '-DRPDK_BIN_DIR="@0@"'.format(get_option('prefix') / get_option('bindir')),
    '-DRPDK_VERBS_DIR="@0@"'.format(get_option('prefix') / verbs_install_dir),
    '-DRPDK_REDIRECTOR="@0@"'.format(import('fs').name(redirector.full_path())),
  ],
  link_depends: [redirector, libibverbs, librdmacm],
  override_options: ['b_sanitize=none'],
  install: true,
)
