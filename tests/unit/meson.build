unit = executable(
  'rpdk-unit',
  files('base_test.cpp', 'connection_manager_test.cpp', 'net_test.cpp', 'rdmadev_test.cpp', 'wire_test.cpp'),
  cpp_args: '-DRPDK_CAPTURES="@0@"'.format(meson.project_source_root() / 'tests/captures'),
  dependencies: [test_support, dependency('gtest_main')],
  override_options: quick_to_compile,
)
test('unit', unit, args: ['--gtest_brief=1'], protocol: 'gtest', suite: 'unit', timeout: 120)
