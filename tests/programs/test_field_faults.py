"""What users of other software RDMA stacks have run into with stock programs."""

import dataclasses
import re

import hosts
import network
from hosts import CM

SOON = 20  # Seconds: far less than a user would call a hang, on a loaded machine too.


def rping(role, address, count=10):
    return ["rping", role, "-a", address, "-C", count, "-V", "-v"]


def gids(host):
    return {int(index): gid for index, gid in re.findall(r"GID\[ *(\d+)\]:\s+(.+)", host.run("ibv_devinfo", "-v"))}


class OnEachDriver:
    def test_two_namespaces_use_one_address_and_port_at_once(self):
        networks = {10: (self.server, self.client), 20: self.make_hosts(2)}
        address = self.server.address
        servers = {count: self.start(server, *rping("-s", address, count)).await_text(CM)
                   for count, (server, _) in networks.items()}

        _, outsider = self.make_hosts(2)
        self.assertRegex(self.start(outsider, *rping("-c", address)).await_failure().err, "RDMA_CM_EVENT_")

        clients = {count: self.start(client, *rping("-c", address, count)) for count, (_, client) in networks.items()}
        for count in networks:
            for output in self.finish(servers[count], clients[count]):
                self.assertEqual(hosts.pings(output), list(range(count)))

    def test_pingpong_passes_with_each_listed_gid_and_with_none(self):
        listed = gids(self.server)
        self.assertIn(0, listed)
        for option in [(), *(("-g", index) for index in listed)]:
            with self.subTest(option):
                for output in self.pair_over_tcp("ibv_rc_pingpong", "-n", 10, *option):
                    self.assertIn("10 iters in", output)

    def test_a_gid_beyond_the_table_is_refused(self):
        server = self.start(self.server, "ibv_rc_pingpong", "-g", 99)
        self.assertIn("can't read sgid of index 99", server.await_failure(SOON).err)


class Shm(OnEachDriver, hosts.Shm):
    def test_an_ordinary_user_needs_no_set_up(self):
        self.assertRegex(self.server.run("cat", "/proc/self/status"), r"CapEff:\s+0+\n")
        self.assertIn("PORT_ACTIVE", self.server.run("ibv_devinfo"))
        for address in "127.0.0.1", self.server.address:
            with self.subTest(address):
                for output in self.pair(CM, rping("-s", address), rping("-c", address)):
                    self.assertEqual(hosts.pings(output), list(range(10)))
        self.assertEqual(list(self.server.home.iterdir()), [])


class Roce(OnEachDriver, hosts.Roce):
    def ordinary_user_with(self, *eal):
        return dataclasses.replace(self.server, eal=eal, user=hosts.ordinary_user())

    def test_it_starts_without_hugepages_a_nic_or_privileges(self):
        host = self.ordinary_user_with("--no-pci", "--no-huge", "--vdev", "net_null0,no-rx=1",
                                       "--vdev", "rdma_roce0,port=net_null0,ip=192.0.2.1/24")
        self.assertIn("PORT_ACTIVE", host.run("ibv_devinfo"))
        self.assertIn("PORT_ACTIVE", host.run("env", "RUNTIME_DIRECTORY=/proc/unwritable", "ibv_devinfo"))

    def test_a_pci_port_that_is_not_bound_says_what_to_do(self):
        absent = "ffff:ff:1f.7"
        host = self.ordinary_user_with("-a", absent, "--vdev", f"rdma_roce0,port={absent},ip=192.0.2.1/24")
        self.assertRegex(self.start(host, "ibv_devinfo").await_failure().err, f"RPDK: .*{absent}.*dpdk-devbind")

    def test_the_address_argument_is_a_gid_and_answers_arp(self):
        self.assertEqual(gids(self.server)[0], f"::ffff:{self.server.address}, RoCE v2")
        self.start(self.server, *rping("-s", self.server.address)).await_text(CM)
        kernel = self.client.namespace
        kernel.add_address(network.IFACE, self.client.address)
        kernel.run("ping", "-n", "-c", 1, "-w", SOON, self.server.address)
        self.assertIn("lladdr", kernel.run("ip", "neighbour", "show", self.server.address))

    def test_an_unreachable_peer_is_an_error_event(self):
        client = self.start(self.client, *rping("-c", "192.0.2.99"))
        self.assertRegex(client.await_failure(SOON).err, "RDMA_CM_EVENT_(ADDR_ERROR|UNREACHABLE)")
