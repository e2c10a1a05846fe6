sources += files('device.cpp', 'ethdev.cpp', 'link.cpp', 'steering.cpp', 'virtual_ports.cpp')
