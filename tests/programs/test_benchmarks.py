"""perftest, qperf and fio. They must move all that was asked of them, at whatever speed."""

import json
import re

import hosts
from hosts import CM, TCP, for_each

PERFTESTS = [f"{verb}_{kind}" for verb in ("send", "write", "read", "atomic") for kind in ("bw", "lat")]
QPERF_RC = ("rc_bw", "rc_bi_bw", "rc_lat", "rc_rdma_read_bw", "rc_rdma_read_lat", "rc_rdma_write_bw",
            "rc_rdma_write_lat", "rc_rdma_write_poll_lat", "rc_compare_swap_mr", "rc_fetch_add_mr",
            "ver_rc_compare_swap", "ver_rc_fetch_add")
QPERF_UD = ("ud_bw", "ud_bi_bw", "ud_lat")


class Benchmarks:
    @for_each(**{test: (test, False) for test in PERFTESTS}, **{f"{test}_cm": (test, True) for test in PERFTESTS})
    def check_perftest(self, test, over_cm):
        size = 8 if test.startswith("atomic") else 5000
        count = 300 if test.endswith("bw") else 20
        command = [f"ib_{test}", "-F", "-n", count, *([] if test.startswith("atomic") else ["-s", size])]
        if over_cm:
            _, output = self.pair(CM, [*command, "-R"], [*command, "-R", self.server.address])
        else:
            _, output = self.pair_over_tcp(*command)
        self.assertRegex(output, rf"Device\s+: {self.device}\n")
        self.assertRegex(output, rf"rdma_cm QPs\s+: {'ON' if over_cm else 'OFF'}")
        self.assertRegex(output, rf"#bytes +#iterations.*\n {size} +{count} +\d")

    # Its default MTU, and its default size for UD, is 2048 whatever the link's.
    @for_each(**{test: (test, "-mt", 1024) for test in QPERF_RC}, **{test: (test, "-m", 1024) for test in QPERF_UD},
              rc_lat_cm=("rc_lat", "-cm1"))
    def check_qperf(self, test, *options):
        if "-cm1" in options:  # It gives rdma_cm the address at which it met the server.
            self.share_addresses_with_the_kernel()
        self.start(self.server, "qperf").await_text(TCP)
        output = self.client.run("qperf", self.server.control_address, "-t", 1, "-vvs", "-un", *options, test)
        messages = re.findall(r"^ +(?:loc|rem)_recv_msgs += +(\d+)", output, re.MULTILINE)
        self.assertGreater(sum(map(int, messages)), 0, output)

    # It asks for no RNR retries, so it must not send more than the server has receives.
    @for_each(write=("write", 1 << 20), read=("read", 1 << 20), send=("send", 16 << 11))
    def check_fio(self, verb, size):
        def job(*options):
            return ["fio", "--name=job", "--ioengine=rdma", "--port=8998", "--bs=2k", f"--size={size}",
                    "--output-format=json", *options]

        outputs = self.pair(CM, job("--rw=read", "--iodepth=16"),
                            job("--rw=write", f"--verb={verb}", f"--hostname={self.server.address}"))
        [server], [client] = (json.loads(output[output.index("{"):])["jobs"] for output in outputs)
        self.assertEqual((server["error"], client["error"], client["write"]["io_bytes"]), (0, 0, size))
        self.assertEqual(server["read"]["io_bytes"], size if verb == "send" else 0)


class Shm(Benchmarks, hosts.Shm):
    pass


class Roce(Benchmarks, hosts.Roce):
    pass
