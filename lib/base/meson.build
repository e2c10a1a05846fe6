sources += files('buffer.cpp', 'clock.cpp', 'log.cpp', 'quiescence.cpp', 'resident.cpp')
