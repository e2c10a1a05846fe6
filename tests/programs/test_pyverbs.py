"""rdma-core's own Python suite, as Debian ships it."""

import dataclasses
import gzip
import json
import pathlib
import shutil

import hosts
import installation
import launch

HERE = pathlib.Path(__file__).parent
RUNNER = installation.share(HERE / "pyverbs_runner.py")
PACKAGE, SUITE = "python3-pyverbs", "usr/share/doc/rdma-core/tests"

MUST_PASS = {line for line in (HERE / "pyverbs-must-pass.txt").read_text().splitlines() if not line.startswith("#")}
NEED_ETHERNET = {"test_addr.AHTest.test_create_ah_roce"}
NEED_TWO_PROCESSES = {test for test in MUST_PASS if test.startswith("test_rdmacm.")}

# These skip themselves, and always will.
NEED_THE_KERNEL = {
    "test_shared_pd.SharedPDTestCase.test_imported_rc_ex_rdma_write":
        "it imports a context, a PD and an MR through the kernel's command descriptor",
}


def output_of(*command, **popen):
    with launch.Process(command, **popen) as process:
        return process.await_exit().out


def find_suite():
    """Minimal images leave out /usr/share/doc, so it may have to come from the package itself."""
    if pathlib.Path("/", SUITE, "__init__.py").exists():
        return pathlib.Path("/", SUITE)
    version = output_of("dpkg-query", "--show", "--showformat=${Version}", PACKAGE)
    output_of("apt-get", "download", f"{PACKAGE}={version}", cwd=installation.FOLDER)
    [package] = installation.FOLDER.glob("*.deb")
    output_of("dpkg-deb", "--extract", package, installation.FOLDER / PACKAGE)
    return installation.FOLDER / PACKAGE / SUITE


SOURCE = find_suite()


class Suite:
    def unpack(self, host):
        folder = shutil.copytree(SOURCE, host.home / "tests")
        for packed in folder.glob("*.gz"):
            packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        return folder

    def expect_passes(self, host, tests, *patterns):
        with host.start("/usr/bin/python3", "-B", RUNNER, "--dev", self.device, *patterns) as runner:
            log = str(runner.await_exit(timeout=2 * launch.PATIENCE))
        results = json.loads((host.home / "results.json").read_text())
        print("#", self.id(), {outcome: len(names) for outcome, names in results.items()})
        self.assertEqual(list(results["failed"]), [], "\n".join([*results["failed"].values(), log]))
        self.assertEqual({test: results["skipped"].get(test, "absent") for test in tests - set(results["passed"])}, {})
        if not patterns:
            self.assertLessEqual(NEED_THE_KERNEL.keys(), results["skipped"].keys())


class Shm(Suite, hosts.Shm):
    def test_the_whole_suite(self):
        # The one change: it looks for the device's network interface among the kernel's.
        interfaces = self.server.home / "net"
        (interfaces / hosts.CONTROL_IFACE).mkdir(parents=True)
        base = self.unpack(self.server) / "base.py"
        base.write_text(base.read_text().replace("/sys/class/infiniband/{}/device/net", str(interfaces)))
        self.expect_passes(self.server, MUST_PASS - NEED_ETHERNET)

    def test_address_handles_on_an_ethernet_link(self):
        host = dataclasses.replace(self.server, eal=("--vdev", f"{self.device},link=ethernet"))
        self.unpack(host)
        self.expect_passes(host, NEED_ETHERNET, "tests.test_addr.*")


class Roce(Suite, hosts.Roce):
    def test_the_whole_suite(self):
        """A port belongs to one process. The tests that need two find no interface, and skip themselves."""
        self.unpack(self.server)
        self.expect_passes(self.server, MUST_PASS - NEED_TWO_PROCESSES)
