project(
  'rpdk',
  'cpp',
  version: '0.1.0',
  license: 'BSD-3-Clause',
  meson_version: '>= 1.0.0',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=2'],
)

add_project_arguments(
  '-march=x86-64-v2',
  '-fno-semantic-interposition',
  '-fno-tree-slp-vectorize',  # It packs neighbouring counters into vectors, and lengthens the data path.
  '-Wshadow',
  '-Wnon-virtual-dtor',
  '-DRPDK_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp',
)

dpdk = dependency('libdpdk', version: '>= 22.11', include_type: 'system')
fmt = dependency('fmt')
isal = dependency('libisal')
numa = dependency('numa')
threads = dependency('threads')

# Headers only: RPDK speaks the vocabulary of verbs, and never calls the library.
meson.get_compiler('cpp').has_header('infiniband/verbs.h', required: true)
meson.get_compiler('cpp').has_header('tl/expected.hpp', required: true)

public_includes = include_directories('lib/base/include', 'lib/rdmadev/include', 'lib/eal/include')
internal_includes = include_directories('lib', 'drivers')

sources = []
subdir('lib')
subdir('drivers')

library_dependencies = [dpdk, fmt, isal, numa, threads]
librpdk = static_library(
  'rpdk',
  sources,
  include_directories: [public_includes, internal_includes],
  dependencies: library_dependencies,
)

# Drivers register themselves, so nothing refers to them by name and the whole archive must be linked.
rpdk_dep = declare_dependency(include_directories: public_includes, link_whole: librpdk)

# For tests of what lies below the public API.
rpdk_internal_dep = declare_dependency(
  include_directories: internal_includes,
  dependencies: [rpdk_dep, library_dependencies],
)

subdir('lib/verbs')
subdir('apps')
if get_option('tests')
  subdir('tests')
endif
