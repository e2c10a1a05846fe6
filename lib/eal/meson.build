sources += files('command_line.cpp', 'eal.cpp')
