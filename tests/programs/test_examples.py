"""rdma-core's example programs."""

import hosts
from hosts import CM, for_each

GROUP, OTHER_GROUP = "239.1.2.3", "239.1.2.4"
TRANSPORTS = ("rc", "uc", "ud", "srq")


class Examples:
    def test_devinfo(self):
        output = self.server.run("ibv_devinfo", "-v")
        self.assertRegex(output, rf"hca_id:\s+{self.device}\n")
        self.assertRegex(output, r"state:\s+PORT_ACTIVE")
        self.assertRegex(output, r"GID\[  0\]:\s+\S+")

    @for_each(**{name: (name,) for name in TRANSPORTS}, **{f"{name}_events": (name, "-e") for name in TRANSPORTS})
    def check_pingpong(self, transport, *options):
        size = 1024 if transport == "ud" else 10000
        for output in self.pair_over_tcp(f"ibv_{transport}_pingpong", *self.gid_option, "-c", "-n", 50, "-s", size,
                                         *options):
            self.assertIn(f"{2 * 50 * size} bytes in", output)
            self.assertNotIn("invalid data", output)

    @for_each(plain=(), own_qp=("-q",))
    def check_rping(self, *options):
        common = ["-a", self.server.address, "-C", 10, "-S", 5000, "-V", "-v", *options]
        for output in self.pair(CM, ["rping", "-s", *common], ["rping", "-c", *common]):
            self.assertEqual(hosts.pings(output), list(range(10)))

    @for_each(ucmatose=("ucmatose",), ucmatose_migrating=("ucmatose", "-m"), udaddy=("udaddy",))
    def check_cm(self, *program):
        command = [*program, "-c", 3, "-C", 10]
        for output in self.pair(CM, command, [*command, "-s", self.server.address]):
            self.assertRegex(output, "(?s)data transfers complete.*return status 0")

    def test_rdma_server_and_client(self):
        server, client = self.pair(CM, ["rdma_server"], ["rdma_client", "-s", self.server.address])
        self.assertIn("rdma_server: end 0", server)
        self.assertIn("rdma_client: end 0", client)

    def test_mckey_reaches_each_member_and_no_other(self):
        def join(host, group, *options):
            return self.start(host, "mckey", "-m", group, "-b", host.address, *options).await_text("joined")

        sender, first, second, third = self.make_hosts(4)
        members = [join(host, GROUP, "-C", 20) for host in (first, second)]
        stranger = join(third, OTHER_GROUP, "-C", 1)
        for output in self.finish(*members, join(sender, GROUP, "-C", 20, "-s")):
            self.assertRegex(output, "(?s)data transfers complete.*return status 0")
        self.assertNotIn("complete", stranger.await_text("receiving data transfers").out)


class Shm(Examples, hosts.Shm):
    pass


class Roce(Examples, hosts.Roce):
    pass
