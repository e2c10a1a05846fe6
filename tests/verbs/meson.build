system_libraries = dependency('libibverbs').get_variable(pkgconfig: 'libdir')

verbs_tests = executable(
  'rpdk-verbs-tests',
  files(
    'churn_test.cpp',
    'cm_test.cpp',
    'connections.cpp',
    'descriptor_test.cpp',
    'fixture.cpp',
    'host_test.cpp',
    'library_test.cpp',
    'lifetime_test.cpp',
    'main.cpp',
    'posting_test.cpp',
    'process.cpp',
    'thread_test.cpp',
  ),
  cpp_args: [
    '-DRPDK_LIBRARIES="@0@"'.format(meson.project_build_root() / 'lib/verbs'),
    '-DRPDK_SYSTEM_LIBRARIES="@0@"'.format(system_libraries),
    '-Wno-missing-field-initializers',  # The structures of verbs are meant to be mostly zero.
  ],
  link_with: [libibverbs, librdmacm],
  dependencies: [gtest, threads],
  override_options: quick_to_compile,
)

foreach driver, configuration : {
  'shm': {'others': 'Roce*', 'eal': ''},
  'roce': {
    'others': 'Shm*',
    'eal': '--no-pci --vdev net_null0,no-rx=1 --vdev rdma_roce0,port=net_null0,ip=192.0.2.1/24,mtu=4200',
  },
}
  test(
    driver,
    verbs_tests,
    args: ['--gtest_brief=1', '--gtest_filter=-' + configuration['others']],
    env: {'RPDK_EAL_ARGS': configuration['eal']},
    protocol: 'gtest',
    suite: 'verbs',
    is_parallel: false,
    timeout: 300,
  )
endforeach
