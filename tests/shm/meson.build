shm_tests = executable(
  'rpdk-shm-tests',
  files('direct_copy_test.cpp', 'fabric_test.cpp', 'filler_test.cpp', 'forged_test.cpp'),
  dependencies: [test_support, dependency('gtest_main')],
  override_options: quick_to_compile,
)
test('shm', shm_tests, args: ['--gtest_brief=1'], protocol: 'gtest', suite: 'shm', is_parallel: false, timeout: 120)
