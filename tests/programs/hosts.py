"""The hosts that stock programs run on. Each case has network namespaces of its own, so fixed ports never collide."""

import dataclasses
import os
import pathlib
import re
import tempfile
import unittest

import installation
import launch
import network

CONTROL_IFACE = "control0"
TCP, CM = "[listen]", "[rdma_listen]"  # What announcer.cpp prints.


def ordinary_user():
    """A command that runs another without privileges. In a user namespace we are such a user already, but for them."""
    nobody = ("--reuid=65534", "--regid=65534", "--clear-groups") if network.privileged() else ()
    return ("setpriv", *nobody, "--inh-caps=-all", "--bounding-set=-all")


@dataclasses.dataclass
class Host:
    namespace: network.Namespace
    home: pathlib.Path
    address: str  # The device's, for rdma_cm.
    control_address: str  # The kernel's, for programs that meet over TCP.
    eal: tuple = ()
    user: tuple = ()

    @property
    def launcher(self):
        return [installation.RUN, *self.eal, *(["--"] if self.eal else [])]

    def start_bare(self, *command, **variables):
        environment = {"PATH": network.TOOL_PATH, "HOME": self.home, "TMPDIR": self.home} | variables
        return launch.Process([*self.namespace.enter, *self.user, *command], env=environment, cwd=self.home)

    def start(self, *command, **variables):
        return self.start_bare(*self.launcher, *command, LD_PRELOAD=installation.ANNOUNCER, **variables)

    def run(self, *command, **variables):
        with self.start(*command, **variables) as process:
            return process.await_exit().out


class Case(unittest.TestCase):
    """A subclass gives `device`, `gid_option` and `make_hosts(count)`, whose hosts can all reach each other."""

    def setUp(self):
        self.server, self.client = self.make_hosts(2)

    def make_home(self):
        home = self.enterContext(tempfile.TemporaryDirectory(dir=installation.FOLDER))
        os.chmod(home, 0o1777)
        return pathlib.Path(home)

    def share_addresses_with_the_kernel(self):
        """For programs that take an address of the kernel's to be the device's too."""
        for host in self.server, self.client:
            if host.control_address != host.address:
                host.namespace.add_address(network.IFACE, host.address)
                host.control_address = host.address

    def start(self, host, *command, **variables):
        return self.enterContext(host.start(*command, **variables))

    def finish(self, *processes):
        """Returns the output of each, once all have ended well."""
        try:
            return [process.await_exit().out for process in reversed(processes)][::-1]
        except launch.Failed:
            raise launch.Failed("\n--- ".join(["one of these failed:", *map(str, processes)])) from None

    def pair(self, ready, server_command, client_command, **variables):
        """Starts the client once the server has printed `ready`, and returns the output of both."""
        server = self.start(self.server, *server_command, **variables).await_text(ready)
        return self.finish(server, self.start(self.client, *client_command, **variables))

    def pair_over_tcp(self, *command, **variables):
        """For programs whose client is the server's command and then its address."""
        return self.pair(TCP, command, [*command, self.server.control_address], **variables)


class Shm(Case):
    """One host in every role. It has no EAL arguments, and no privileges."""

    device, gid_option = "rdma_shm0", ()

    def make_hosts(self, count):
        [namespace] = self.enterContext(network.namespaces(1))
        address = "198.51.100.1"
        namespace.join(CONTROL_IFACE, namespace, "peer0")  # libfabric ignores the loopback interface.
        namespace.add_address(CONTROL_IFACE, address)
        return [Host(namespace, self.make_home(), address, address, user=ordinary_user())] * count


class Roce(Case):
    """Hosts on two switches: one for RoCE, where the kernel has no address, and one for TCP."""

    device, gid_option = "rdma_roce0", ("-g", 0)

    def make_hosts(self, count):
        switches, *namespaces = self.enterContext(network.namespaces(1 + count))
        for iface in network.IFACE, CONTROL_IFACE:
            switches.bridge(iface, namespaces)
        return [self.make_host(namespace, number) for number, namespace in enumerate(namespaces, 1)]

    def make_host(self, namespace, number):
        address, control_address = f"192.0.2.{number}", f"198.51.100.{number}"
        namespace.add_address(CONTROL_IFACE, control_address)
        eal = ("--no-pci", "--vdev", f"net_af_packet0,iface={network.IFACE}",
               "--vdev", f"{self.device},port=net_af_packet0,ip={address}/24")
        return Host(namespace, self.make_home(), address, control_address, eal)


def for_each(**variants):
    """Makes the method `check_x` into the cases `test_x_NAME`, each of which passes it the arguments of a variant."""

    class Cases:
        def __init__(self, check):
            self.check = check

        def __set_name__(self, owner, name):
            for variant, arguments in variants.items():
                setattr(owner, f"{name.replace('check', 'test', 1)}_{variant}",
                        lambda case, given=arguments: self.check(case, *given))

    return Cases


def pings(output):
    """The numbers of the messages that `rping -v` has shown."""
    return [int(number) for number in re.findall(r"ping data: rdma-ping-(\d+):", output)]
