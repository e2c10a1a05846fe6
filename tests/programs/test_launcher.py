"""rpdk-run itself, its installation, and the path redirector."""

import os
import pathlib
import sys
import tempfile
import unittest

import installation
import launch
from installation import RUN

OWN_FAILURE, CANNOT_EXECUTE, NOT_FOUND = 125, 126, 127
[REDIRECTOR] = installation.ROOT.rglob("librpdk-redirector.so")
VERBS = REDIRECTOR.parent


def run(*command, status=0, **variables):
    """Returns its standard output and error."""
    with launch.Process(command, env={"PATH": os.defpath} | variables) as process:
        return process.await_exit(status).out, process.err


def environment(*launcher, **variables):
    return dict(entry.split("=", 1) for entry in run(*launcher, "env", "-0", **variables)[0].split("\0") if entry)


class CommandLine(unittest.TestCase):
    def test_help_and_version(self):
        self.assertIn("Usage: rpdk-run [EAL_ARGS --] PROGRAM", run(RUN, "--help")[0])
        self.assertRegex(run(RUN, "--version")[0], r"rpdk-run \d")

    def test_the_program_keeps_its_arguments_and_its_status(self):
        for eal in [], ["--"], ["-l", "0", "--"]:
            with self.subTest(eal):
                self.assertEqual(run(RUN, *eal, "printf", "<%s>", "--", "a b", "", "--help")[0], "<--><a b><><--help>")
                run(RUN, *eal, "sh", "-c", "exit 42", status=42)

    def test_failures_give_cause_and_remedy(self):
        for arguments, status, cause in (
            ([], OWN_FAILURE, "no program"),
            (["--vdev", "rdma_shm0", "--"], OWN_FAILURE, "no program"),
            (["--vdev", "rdma_shm0", "true"], OWN_FAILURE, "'--'"),
            (["no-such-program"], NOT_FOUND, "no-such-program"),
            ([""], NOT_FOUND, "cannot run"),
            (["/etc/passwd"], CANNOT_EXECUTE, "Permission denied"),
        ):
            with self.subTest(arguments):
                _, error = run(RUN, *arguments, status=status)
                self.assertRegex(error, r"\Arpdk-run: .+; .+\n\Z")
                self.assertIn(cause, error)

    def test_eal_arguments_reach_the_shim_intact(self):
        name = 'my "own" \\shm'
        self.assertIn(f"hca_id:\t{name}\n", run(RUN, "--vdev", f"rdma_shm0,name={name}", "--", "ibv_devinfo")[0])

    def test_a_wrong_device_argument_is_explained(self):
        with launch.Process([RUN, "--vdev", "rdma_shm0,colour=blue", "--", "ibv_devinfo"]) as process:
            self.assertRegex(process.await_failure().err, "RPDK: .*colour.*; .+")


class Environment(unittest.TestCase):
    def test_it_sets_three_variables(self):
        self.assertEqual(environment(RUN), {"PATH": os.defpath, "RPDK_EAL_ARGS": "--vdev rdma_shm0",
                                            "LD_LIBRARY_PATH": str(VERBS), "LD_PRELOAD": str(REDIRECTOR)})

    def test_it_keeps_what_was_there(self):
        found = environment(RUN, LD_LIBRARY_PATH="/a:/b", LD_PRELOAD="libm.so.6", RPDK_EAL_ARGS="--vdev rdma_shm7")
        self.assertEqual(found, {"PATH": os.defpath, "RPDK_EAL_ARGS": "--vdev rdma_shm7",
                                 "LD_LIBRARY_PATH": f"{VERBS}:/a:/b", "LD_PRELOAD": f"libm.so.6:{REDIRECTOR}"})

    def test_nesting_adds_nothing(self):
        first, second = ([RUN, "--vdev", device, "--"] for device in ("rdma_shm1", "rdma_shm2"))
        for before in {}, {"LD_LIBRARY_PATH": "/a", "LD_PRELOAD": "libm.so.6"}:
            self.assertEqual(environment(*first, RUN, **before), environment(*first, **before))
            self.assertEqual(environment(*first, *second, **before), environment(*second, **before))


class Places(unittest.TestCase):
    def copy_to(self, name):
        folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), name)
        run("cp", "--archive", installation.ROOT, folder)  # Another case's fork could hold our own copy open, and busy.
        return folder

    def expect_a_device(self, launcher):
        output, errors = run(launcher, "ucx_info", "-d")
        self.assertIn("Device: rdma_shm0:1", output)
        self.assertEqual(errors, "")

    def test_the_libraries_are_installed_only_in_the_private_folder(self):
        self.assertEqual(VERBS.parts[-2:], ("rpdk", "verbs"))
        for library in "libibverbs", "librdmacm":
            self.assertEqual(set(installation.ROOT.rglob(f"{library}*")),
                             {VERBS / f"{library}.so", VERBS / f"{library}.so.1"})

    def test_the_build_tree(self):
        self.expect_a_device(installation.BUILD / "apps/run/rpdk-run")

    def test_a_link_to_an_installation_moved_to_a_path_with_spaces(self):
        root = self.copy_to("my programs")
        (root / "link").symlink_to(RUN.relative_to(installation.ROOT))
        self.expect_a_device(root / "link")

    def test_a_path_that_the_loader_cannot_search_is_refused(self):
        launcher = self.copy_to("a:b") / RUN.relative_to(installation.ROOT)
        self.assertRegex(run(launcher, "true", status=OWN_FAILURE)[1], "a:b.*; move RPDK")

    def test_a_missing_library_is_named(self):
        root = self.copy_to("broken")
        next(root.rglob("librdmacm.so.1")).unlink()
        _, error = run(root / RUN.relative_to(installation.ROOT), "true", status=OWN_FAILURE)
        self.assertIn("librdmacm.so.1: No such file", error)


class Redirector(unittest.TestCase):
    DEVICES = ["--no-pci", "--vdev", "rdma_shm0,name=near", "--vdev", "net_null0,no-rx=1",
               "--vdev", "rdma_roce0,port=net_null0,ip=192.0.2.1/24,name=far"]
    READER = """
import ctypes, os, stat, sys
if sys.argv[1]:
    ctypes.CDLL(sys.argv[1])
for path in sys.argv[2:]:
    try:
        print(stat.filemode(os.stat(path).st_mode) if path.startswith("/dev") else open(path).read().strip())
    except FileNotFoundError:
        print("absent")
"""

    def expect(self, answers, library="libibverbs.so.1"):
        paths = [os.path.join("/sys/class/infiniband", path) for path in answers]
        output, _ = run(RUN, *self.DEVICES, "--", sys.executable, "-c", self.READER, library, *paths)
        self.assertEqual(dict(zip(answers, output.splitlines())), answers)

    def test_it_shows_what_the_devices_have(self):
        self.expect({
            "/dev/infiniband/uverbs0": "crw-rw-rw-",
            "/dev/infiniband/uverbs1": "crw-rw-rw-",
            "near/device/numa_node": "-1",
            "near/ports/1/gid_attrs/types/0": "IB/RoCE v1",
            "far/ports/1/gid_attrs/types/0": "RoCE v2",
            "far/ports/1/gid_attrs/types/2": "IB/RoCE v1",
        })

    def test_it_invents_nothing(self):
        self.expect(dict.fromkeys([
            "/dev/infiniband/uverbs999", "other/ports/1/gid_attrs/types/0", "far/ports/2/gid_attrs/types/0",
            "far/ports/1/gid_attrs/types/4", "far/ports/1/gid_attrs/types/0x", "far/ports/1/gid_attrs/ndevs/0",
        ], "absent"))

    def test_it_is_idle_unless_the_shim_is_loaded(self):
        self.expect({"near/device/numa_node": "absent"}, library="")

    def test_other_files_are_as_they_were(self):
        file = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "new")
        script = "import os, sys; os.write(os.open(sys.argv[1], os.O_CREAT | os.O_WRONLY, 0o640), b'text')"
        run(RUN, sys.executable, "-c", script, file)
        self.assertEqual((file.read_text(), file.stat().st_mode & 0o777), ("text", 0o640))

    def test_it_loads_no_library_but_itself(self):
        def mapped(*launcher):
            return {word for word in run(*launcher, "cat", "/proc/self/maps")[0].split() if word.startswith("/")}

        self.assertEqual(mapped(RUN) - mapped(), {str(REDIRECTOR)})
