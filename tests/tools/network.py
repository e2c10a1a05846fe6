"""Network namespaces joined by veth pairs. They are nameless, and go when the process that made them does."""

import contextlib
import functools
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import unittest

import launch

IFACE = "rpdk0"
TOOL_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def works(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


@functools.cache
def privileged():
    """Whether we are root of the machine itself, with the right to make namespaces."""
    maps_every_user = pathlib.Path("/proc/self/uid_map").read_text().split()[2] == str(2**32 - 1)
    return maps_every_user and works("unshare", "--net", "true")


class Namespace:
    def __init__(self, holder):
        self.pid = holder.pid
        user = () if privileged() else ("--user", "--preserve-credentials")
        self.enter = ("nsenter", "--target", str(self.pid), *user, "--net")

    def run(self, *command):
        with launch.Process([*self.enter, *command], env=os.environ | {"PATH": TOOL_PATH}) as process:
            return process.await_exit().out

    def clear(self):
        """Kills what still runs in it, such as the children of a program that failed."""
        own = os.readlink(f"/proc/{self.pid}/ns/net")
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == own:
                    os.kill(int(pid), signal.SIGKILL)

    def join(self, iface, other, other_iface):
        self.run("ip", "link", "add", iface, "type", "veth", "peer", "name", other_iface, "netns", other.pid)
        for namespace, name in (self, iface), (other, other_iface):
            namespace.run("ip", "link", "set", name, "addrgenmode", "none")  # Keeps the kernel quiet.
            namespace.run("ip", "link", "set", name, "up")

    def bridge(self, iface, others):
        """Gives each of `others` an interface of that name, on one switch."""
        self.run("ip", "link", "add", iface, "up", "type", "bridge", "mcast_snooping", 0)
        for number, other in enumerate(others):
            self.join(f"{iface}p{number}", other, iface)
            self.run("ip", "link", "set", f"{iface}p{number}", "master", iface)

    def add_address(self, iface, ipv4):
        self.run("ip", "address", "add", f"{ipv4}/24", "dev", iface)
        self.run("ip", "link", "set", "lo", "up")  # It carries what a host sends to its own addresses.

    def received_bytes(self, iface):
        [link] = json.loads(self.run("ip", "-json", "-statistics", "link", "show", iface))
        return link["stats64"]["rx"]["bytes"]


@contextlib.contextmanager
def namespaces(count):
    """Without privileges they share one user namespace, in which we are root."""
    first = () if privileged() else ("--user", "--map-root-user")
    if not works("unshare", *first, "--net", "true"):
        raise unittest.SkipTest("network namespaces need root here, since user namespaces are not permitted")
    with contextlib.ExitStack() as stack:
        made = []
        for _ in range(count):
            unshare = (*made[0].enter, "unshare") if made else ("unshare", *first)
            holder = launch.Process([*unshare, "--net", "sh", "-c", "echo made; read -r _"], stdin=subprocess.PIPE)
            made.append(Namespace(stack.enter_context(holder).await_text("made")))
            stack.callback(made[-1].clear)
        yield made


def require_af_xdp():
    if not privileged():
        raise unittest.SkipTest("AF_XDP needs root, to load its BPF program")
    try:
        socket.socket(44, socket.SOCK_RAW).close()  # AF_XDP
    except OSError as error:
        raise unittest.SkipTest(f"the kernel gives no AF_XDP socket: {error}")


def link_between(server, client, pmd="af_packet"):
    port = f"net_{pmd}0,iface={IFACE}"
    return launch.Link(port, port, server_enter=server.enter, client_enter=client.enter)


@contextlib.contextmanager
def veth(pmd="af_packet"):
    if pmd == "af_xdp":
        require_af_xdp()
    with namespaces(2) as (server, client):
        server.join(IFACE, client, IFACE)
        yield link_between(server, client, pmd)


@contextlib.contextmanager
def relayed(*relay_arguments):
    """Yields a link with relay.py in the middle of it, and that relay."""
    with namespaces(3) as (server, middle, client):
        middle.join("left", server, IFACE)
        middle.join("right", client, IFACE)
        script = pathlib.Path(__file__).with_name("relay.py")
        with launch.Process([*middle.enter, sys.executable, "-B", script, "left", "right", *relay_arguments]) as relay:
            yield link_between(server, client), relay.await_text("relaying")
