sim = executable(
  'rpdk-sim',
  files('network.cpp', 'random_test.cpp', 'recovery_test.cpp'),
  dependencies: [test_support, dependency('gtest_main')],
  override_options: ['optimization=1'],
)
test('sim', sim, args: ['--gtest_brief=1'], protocol: 'gtest', suite: 'sim', timeout: 300)
