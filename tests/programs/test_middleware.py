"""libfabric, UCX, and Open MPI over UCX. Each is forbidden every transport but verbs."""

import pathlib
import re

import hosts
import installation
import network
from hosts import for_each

ALLREDUCE = installation.share(installation.BUILD / "tests/programs/allreduce")
REMOTE_SHELL = pathlib.Path(__file__).with_name("remote-shell")

FI_PINGPONG = ["fi_pingpong", "-c", "-I", 20]
ALL_ANSWERED = " 20      =20 "  # Its columns for sent and acknowledged.

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none",
          "--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any",
          "--mca", "btl", "self", "--mca", "coll", "basic,tuned,libnbc", "--mca", "mpi_yield_when_idle", "1",
          "--mca", "oob_tcp_if_include", hosts.CONTROL_IFACE]
ONLY_VERBS = ["-x", "UCX_TLS=rc_verbs,ud_verbs,self"]


class Middleware:
    @for_each(msg=("msg", 10000), dgram=("dgram", 512))
    def check_fi_pingpong(self, endpoint, size):
        if endpoint == "msg":  # It looks for devices behind the kernel's addresses.
            self.share_addresses_with_the_kernel()
        for output in self.pair_over_tcp(*FI_PINGPONG, "-p", "verbs", "-e", endpoint, "-S", size):
            self.assertIn(ALL_ANSWERED, output)

    def test_fi_pingpong_rdm(self):
        """Only as far as the results: its teardown fails now and then on a loaded machine, as doc/rpdk-run.md says."""
        self.share_addresses_with_the_kernel()
        command = [*FI_PINGPONG, "-p", "verbs;ofi_rxm", "-e", "rdm", "-S", 100000]
        server = self.start(self.server, *command).await_text(hosts.TCP)
        for end in self.start(self.client, *command, self.server.control_address), server:
            end.await_text(ALL_ANSWERED)

    def test_ucx_lists_both_transports(self):
        found = re.findall(rf"Transport: (\w+)\n# +Device: {self.device}:1", self.server.run("ucx_info", "-d"))
        self.assertEqual(sorted(found), ["rc_verbs", "ud_verbs"])

    def expect_ucx_perftest(self, *options, **variables):
        _, output = self.pair_over_tcp("ucx_perftest", "-n", 50, "-w", 5, *options, **variables)
        self.assertRegex(output, r"Final: +50 ")
        self.assertNotRegex(output, "UCX +(WARN|ERROR)")

    @for_each(send=("am_lat",), write=("put_bw", "-D", "zcopy", "-s", 10000), read=("get", "-D", "zcopy", "-s", 10000),
              atomic=("fadd",))
    def check_ucx_perftest_rc_verbs(self, test, *options):
        self.expect_ucx_perftest("-x", "rc_verbs", "-d", f"{self.device}:1", "-t", test, *options)

    def test_ucx_perftest_tagged(self):
        self.expect_ucx_perftest("-t", "tag_bw", "-s", 100000, UCX_TLS="rc_verbs,ud_verbs:aux")

    def expect_allreduce(self, ranks, *arguments, **variables):
        [output] = self.finish(self.enterContext(self.server.start_bare(*MPIRUN, *arguments, **variables)))
        self.assertEqual(sorted(output.splitlines()), [f"rank {rank} of {ranks}: 0 wrong" for rank in range(ranks)])


class Shm(Middleware, hosts.Shm):
    def test_mpi_allreduce_on_four_ranks(self):
        self.expect_allreduce(4, *ONLY_VERBS, "-n", 4, *self.server.launcher, ALLREDUCE)

    def test_mpi_has_no_way_but_verbs(self):
        no_device = ["-x", "UCX_NET_DEVICES=none:1"]
        with self.server.start_bare(*MPIRUN, *ONLY_VERBS, *no_device, "-n", 2, installation.RUN, ALLREDUCE) as mpirun:
            self.assertNotIn("wrong", mpirun.await_failure().out)
            self.assertRegex(mpirun.out + mpirun.err, "none:1.* not available")


class Roce(Middleware, hosts.Roce):
    def test_mpi_allreduce_between_two_hosts(self):
        first, second = ([*ONLY_VERBS, "-H", host.control_address, "-n", 1, *host.launcher, ALLREDUCE]
                         for host in (self.server, self.client))
        self.expect_allreduce(2, "--mca", "plm_rsh_agent", REMOTE_SHELL, *first, ":", *second,
                              REMOTE_PID=str(self.client.namespace.pid))
        for host in self.server, self.client:
            self.assertGreater(host.namespace.received_bytes(network.IFACE), 500_000 * 8)
