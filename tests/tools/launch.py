"""Starts the two ends of a DPDK program and the link between them, for the tests and the benchmarks."""

import contextlib
import dataclasses
import json
import os
import subprocess
import tempfile
import time
import uuid

PATIENCE = 60  # Seconds. Nothing that works comes near it.

_allowed = sorted(os.sched_getaffinity(0))
SERVER_CPU, CLIENT_CPU = _allowed[0], _allowed[-1]
ONE_CPU = SERVER_CPU == CLIENT_CPU


class Failed(AssertionError):
    """A process did not do what it should have."""


class Process(contextlib.AbstractContextManager):
    """A child whose output can be read at any time. It does not outlive its `with`."""

    def __init__(self, command, **popen):
        self.command = [str(word) for word in command]
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._out, "stderr": self._err}
        self._child = subprocess.Popen(self.command, **(streams | popen))
        self.pid = self._child.pid

    def __exit__(self, *_):
        self._child.kill()
        self._child.wait()
        for file in filter(None, (self._child.stdin, self._out, self._err)):
            file.close()

    def __str__(self):
        return f"{' '.join(self.command)}\nstatus: {self._child.poll()}\nstdout:\n{self.out}\nstderr:\n{self.err}"

    @staticmethod
    def _read(file):
        return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")

    @property
    def out(self):
        return self._read(self._out)

    @property
    def err(self):
        return self._read(self._err)

    @property
    def results(self):
        """Its standard output, which must be lines of JSON and nothing else."""
        return [json.loads(line) for line in self.out.splitlines()]

    def signal(self, number):
        self._child.send_signal(number)

    def await_text(self, text):
        deadline = time.monotonic() + PATIENCE
        while True:
            over = self._child.poll() is not None or time.monotonic() > deadline
            if text in self.out + self.err:
                return self
            if over:
                raise Failed(f"it never printed {text!r}: {self}")
            time.sleep(0.005)

    def _status_within(self, timeout):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._child.wait(timeout)

    def await_exit(self, status=0, timeout=PATIENCE):
        if self._status_within(timeout) != status:
            raise Failed(f"it should have ended with status {status}: {self}")
        return self

    def await_failure(self, timeout=PATIENCE):
        """For a program that promises no particular status. A crash does not count."""
        if (self._status_within(timeout) or 0) <= 0:
            raise Failed(f"it should have failed: {self}")
        return self


@dataclasses.dataclass
class End:
    """Where one end of a link runs, and on which port."""

    port: str  # The text of a --vdev argument.
    cpu: int
    ipv4: str
    ipv6: str
    mtu: int = 1500
    enter: tuple = ()  # A command that runs another in this end's network namespace.

    def start(self, program, arguments, eal=(), **popen):
        return Process([*self.enter, program, "--lcores", f"0@{self.cpu}", "--in-memory", "--no-pci", "--no-telemetry",
                        "--vdev", self.port, *eal, "--", *arguments], **popen)

    def device_arguments(self, roce):
        device = f"rdma_roce0,port={self.port.split(',')[0]},ip={self.ipv4}/24,ip={self.ipv6}/64,mtu={self.mtu}{roce}"
        return ["--vdev", device]

    def start_perf(self, program, arguments, roce="", **popen):
        """`roce` is more arguments for the device, each after a comma."""
        sharing = ["--share-cpu"] if ONE_CPU else []
        return self.start(program, [*sharing, *arguments], eal=self.device_arguments(roce), **popen)


class ShmEnd(End):
    """Its port is the RDMA device itself."""

    def device_arguments(self, roce):
        return []


class Link:
    def __init__(self, server_port, client_port, mtu=1500, server_enter=(), client_enter=()):
        self.server = End(server_port, SERVER_CPU, "192.0.2.1", "2001:db8::1", mtu, server_enter)
        self.client = End(client_port, CLIENT_CPU, "192.0.2.2", "2001:db8::2", mtu, client_enter)

    @contextlib.contextmanager
    def perf(self, program, arguments, server_arguments=(), address=None, roce="", **client_popen):
        """Yields an rpdk-perf server that listens and its client, both running."""
        with self.server.start_perf(program, ["--server", *server_arguments], roce) as server:
            server.await_text("listening")
            connect = ["--connect", address or self.server.ipv4]
            with self.client.start_perf(program, [*connect, *arguments], roce, **client_popen) as client:
                try:
                    yield server, client
                except Failed as failure:
                    raise Failed(f"{failure}\n--- server: {server}\n--- client: {client}") from None

    def measure(self, program, arguments, **how):
        """Runs rpdk-perf to a clean end, and returns the client's results."""
        with self.perf(program, ["--json", *arguments], **how) as (server, client):
            client.await_exit()
            server.await_exit()
            return client.results


def memif():
    """Its socket is abstract, so it leaves no file behind."""
    shared = f"bsize=4352,socket=/rpdk-{uuid.uuid4().hex},socket-abstract=yes"
    return Link(f"net_memif0,role=server,{shared}", f"net_memif0,role=client,{shared}", mtu=4200)


class Shm(Link):
    """A fabric of its own."""

    def __init__(self):
        device = f"rdma_shm0,fabric={uuid.uuid4().hex[:16]}"
        self.server, self.client = (ShmEnd(device, cpu, "127.0.0.1", "::1") for cpu in (SERVER_CPU, CLIENT_CPU))
