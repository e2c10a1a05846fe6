conformance = executable(
  'rpdk-conformance',
  files(
    'capability_test.cpp',
    'connection_test.cpp',
    'datagram_test.cpp',
    'device_test.cpp',
    'fixture.cpp',
    'main.cpp',
    'protection_test.cpp',
    'queue_test.cpp',
    'region_test.cpp',
    'state_test.cpp',
    'thread_test.cpp',
    'transfer_test.cpp',
  ),
  dependencies: [rpdk_dep, gtest, fmt, threads],
  override_options: quick_to_compile,
)

# A configuration is the EAL arguments that open its devices, and its ends:
# NEAR_DEVICE NEAR_IP FAR_DEVICE FAR_IP VACANT_IP. One configuration of each driver should run the heavy tests.
conformance_configurations = {
  'roce-loopback': {
    'eal': ['--vdev=net_null0,no-rx=1', '--vdev=rdma_roce0,port=net_null0,ip=192.0.2.1/24,mtu=4200,workers=2'],
    'ends': ['rdma_roce0', '192.0.2.1', 'rdma_roce0', '192.0.2.1', '192.0.2.3'],
  },
}

foreach name, link : {
  'roce-ipv4': {'net': '192.0.2.', 'options': '/24,mtu=4200', 'heavy': true},
  'roce-ipv6': {'net': '2001:db8::', 'options': '/64'},
  'roce-v1': {'net': '192.0.2.', 'options': '/24,roce=v1'},
  'roce-vlan': {'net': '192.0.2.', 'options': '/24,vlan=100'},
}
  eal = []
  ends = []
  foreach host, role : {'1': 'server', '2': 'client'}
    eal += [
      f'--vdev=net_memif@host@,role=@role@,bsize=4352,socket=rpdk-conformance-{pid}',
      f'--vdev=rdma_roce@host@,port=net_memif@host@,workers=2,ip=' + link['net'] + host + link['options'],
    ]
    ends += [f'rdma_roce@host@', link['net'] + host]
  endforeach
  conformance_configurations += {name: link + {'eal': eal, 'ends': ends + [link['net'] + '3']}}
endforeach

shm_gid = 'fe80::52:5044:4b00:'
conformance_configurations += {
  'shm': {
    'eal': ['--vdev=rdma_shm1,lid=1,workers=2,fabric={pid}', '--vdev=rdma_shm2,lid=2,workers=2,fabric={pid}'],
    'ends': ['rdma_shm1', shm_gid + '1', 'rdma_shm2', shm_gid + '2', shm_gid + '3'],
    'heavy': true,
  },
  'shm-loopback': {
    'eal': ['--vdev=rdma_shm1,lid=1,workers=2,link=ethernet,fabric={pid}'],
    'ends': ['rdma_shm1', shm_gid + '1', 'rdma_shm1', shm_gid + '1', shm_gid + '3'],
  },
}

foreach name, configuration : conformance_configurations
  filter = configuration.get('heavy', false) ? [] : ['--gtest_filter=-Heavy*']
  test(
    name,
    conformance,
    args: [filter, '--gtest_brief=1', '--in-memory', '--no-pci', configuration['eal'], '--', configuration['ends']],
    protocol: 'gtest',
    suite: 'conformance',
    is_parallel: false,  # Each polls on two cores.
    timeout: 300,
  )
endforeach
