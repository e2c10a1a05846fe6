sources += files('interface.cpp', 'neighbours.cpp', 'stack.cpp')
