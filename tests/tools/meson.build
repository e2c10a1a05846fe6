python = find_program('python3')
tool_environment = {
  'RPDK_PERF': rpdk_perf.full_path(),
  'RPDK_SANITIZED': get_option('b_sanitize') == 'none' ? '' : 'yes',
  'LSAN_OPTIONS': 'print_suppressions=0:suppressions=' + meson.current_source_dir() / 'dpdk-leaks.txt',
}

# Each has two processes that poll, so none runs beside another test. The endings mostly wait, so they overlap.
foreach name : ['command_line', 'transfers', 'corruption', 'endings', 'short_runs', 'wire', 'quickstart']
  test(
    name,
    python,
    args: ['-B', files('tap.py'), '--jobs', name == 'endings' ? '3' : '1', 'test_' + name],
    env: tool_environment,
    depends: rpdk_perf,
    protocol: 'tap',
    suite: 'tools',
    is_parallel: false,
    timeout: 400,
  )
endforeach
