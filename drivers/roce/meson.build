sources += files('device.cpp', 'ethdev.cpp', 'link.cpp', 'link_receive.cpp', 'steering.cpp', 'virtual_ports.cpp')
