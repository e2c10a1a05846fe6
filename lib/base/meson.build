sources += files(
  'buffer.cpp',
  'bytes.cpp',
  'clock.cpp',
  'descriptor.cpp',
  'log.cpp',
  'quiescence.cpp',
  'resident.cpp',
  'shared_memory.cpp',
)
