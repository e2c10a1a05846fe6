gtest = [dependency('gtest'), dependency('gmock')]

# The time goes into compiling these tests, not into running them, and most of it into the same headers and templates.
quick_to_compile = ['optimization=0', 'unity=on', 'unity_size=100']

# For tests that reach below the public API.
test_support = declare_dependency(
  link_with: static_library(
    'rpdk-test-support',
    'support/end.cpp',
    include_directories: public_includes,
    override_options: ['optimization=1'],
  ),
  include_directories: include_directories('.'),
  dependencies: [rpdk_internal_dep, gtest, dependency('zlib')],
)

subdir('unit')
subdir('sim')
subdir('roce')
subdir('shm')
subdir('conformance')
subdir('verbs')
subdir('tools')
subdir('programs')
subdir('bench')
