sources += files(
  'connections.cpp',
  'endpoints.cpp',
  'ethernet_service.cpp',
  'host_device.cpp',
  'host_queues.cpp',
  'ib_device.cpp',
  'key_table.cpp',
  'mad_channel.cpp',
  'management_service.cpp',
  'port_state.cpp',
)
