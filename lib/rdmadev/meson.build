sources += files(
  'address.cpp',
  'connection.cpp',
  'device.cpp',
  'device_arguments.cpp',
  'domain.cpp',
  'driver.cpp',
  'events.cpp',
  'paths.cpp',
  'qp_states.cpp',
  'queues.cpp',
  'registry.cpp',
  'request_checks.cpp',
)
