roce_tests = executable(
  'rpdk-roce-tests',
  files('device_test.cpp', 'switch.cpp', 'wire_test.cpp', 'workers_test.cpp'),
  dependencies: [test_support, meson.get_compiler('cpp').find_library('rte_net_ring')],
  override_options: quick_to_compile,
)
test('roce', roce_tests, args: ['--gtest_brief=1'], protocol: 'gtest', suite: 'roce', is_parallel: false, timeout: 300)
