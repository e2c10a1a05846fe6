rpdk_bare_port = executable('rpdk-bare-port', 'bare_port.cpp', dependencies: [rpdk_dep, dpdk, fmt])
rpdk_line_probe = executable('rpdk-line-probe', 'line_probe.cpp', dependencies: threads)
