# The folder above defines the library, so that it is built beside libibverbs.
cm_sources = files(
  'addresses.cpp',
  'addrinfo.cpp',
  'connections.cpp',
  'events.cpp',
  'library.cpp',
  'queues.cpp',
  'rsockets.cpp',
)
cm_version_script = meson.current_source_dir() / 'librdmacm.map'
