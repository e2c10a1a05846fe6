sources += files(
  'device.cpp',
  'direct_copy.cpp',
  'directory.cpp',
  'filler.cpp',
  'host_ports.cpp',
  'inlet.cpp',
  'link.cpp',
  'link_sockets.cpp',
  'outlet.cpp',
  'sockets.cpp',
)
