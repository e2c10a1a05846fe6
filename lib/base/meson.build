sources += files('buffer.cpp', 'bytes.cpp', 'clock.cpp', 'log.cpp', 'quiescence.cpp', 'resident.cpp')
