"""All seven tests, with every byte verified, on shm and over each kind of port."""

import contextlib
import unittest

import launch
import network
import perf

SIZES = [1, 8, 1021, 4096, 70001, 1 << 20]


class Transfers:
    """Gets a case for each test below."""

    def run_test(self, test, sizes, *more, **how):
        with self.link() as link:
            results = link.measure(perf.PERF, perf.arguments(test, sizes, 0.03, *more), **how)
        self.assertEqual([(result["test"], result["size"], result["verified"]) for result in results],
                         [(test, size, "--verify" in more) for size in perf.sizes_for(test, sizes)])
        for result in results:
            self.assertGreater(result["messages"], 0)


for name in perf.TESTS:
    setattr(Transfers, f"test_{name}", lambda self, test=name: self.run_test(test, SIZES, "--verify"))


class Variations(Transfers):
    """What depends on the driver, and not on the port."""

    def test_many_qps(self):
        for test in perf.TESTS:
            for more in (["--qps", 3, "--verify"], ["--qps", 200]):
                with self.subTest(test, more=more):
                    self.run_test(test, [8, 70001, 64], *more)

    def test_chosen_depths(self):
        for test in perf.TESTS[-3:]:
            for depth in (1, 7, 1000):
                with self.subTest(test, depth=depth):
                    self.run_test(test, [5000, 8], "--verify", "--qps", 2, "--depth", depth)

    def test_long_messages(self):
        for test in ("write_lat", "read_bw"):
            with self.subTest(test):
                self.run_test(test, [(20 << 20) + 1], "--verify")

    def test_ipv6(self):
        with self.link() as link:
            self.run_test("send_bw", SIZES, "--verify", address=link.server.ipv6)


class Shm(Variations, unittest.TestCase):
    def link(self):
        return contextlib.nullcontext(launch.Shm())


class Memif(Variations, unittest.TestCase):
    def link(self):
        return contextlib.nullcontext(launch.memif())


class AfPacket(Transfers, unittest.TestCase):
    def link(self):
        return network.veth("af_packet")


class AfXdp(Transfers, unittest.TestCase):
    def link(self):
        return network.veth("af_xdp")
