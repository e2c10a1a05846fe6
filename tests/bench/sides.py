"""What the benchmark compares. Each side runs a server and a client on two CPUs, and gives rpdk-perf's JSON keys."""

import dataclasses
import os
import socket
import typing

import launch

PERF, BARE_PORT, VERBS_PERF, LINE_PROBE = PROGRAMS = (
    "apps/rpdk-perf", "tests/bench/rpdk-bare-port", "tests/bench/rpdk-verbs-perf", "tests/bench/rpdk-line-probe")


def line_crossing(build):
    with launch.Process([build / LINE_PROBE, launch.SERVER_CPU, launch.CLIENT_CPU]) as probe:
        return float(probe.await_exit().out)


@dataclasses.dataclass
class Native:
    link: typing.Callable
    test: str
    size: int
    heap: bool = False

    def run(self, build, seconds):
        memory = ["--heap"] if self.heap else []
        arguments = ["--test", self.test, "--size", self.size, "--seconds", seconds, *memory]
        return self.link().measure(build / PERF, arguments, server_arguments=memory)[0]


@dataclasses.dataclass
class Verbs:
    """Each end's progress thread shares its one CPU."""

    link: typing.Callable
    test: str
    size: int

    def run(self, build, seconds):
        link = self.link()

        def start(role, end):
            devices = ["--vdev", end.port, *end.device_arguments("")]
            eal = devices if isinstance(end, launch.ShmEnd) else ["--no-pci", "--no-telemetry", *devices]
            return launch.Process(["taskset", "-c", end.cpu, build / VERBS_PERF, role, link.server.ipv4, self.test,
                                   self.size, seconds], env=os.environ | {"RPDK_EAL_ARGS": " ".join(eal)})

        with start("server", link.server) as server:
            server.await_text("listening")
            with start("client", link.client) as client:
                return client.await_exit().results[0]


@dataclasses.dataclass
class BarePort:
    server_role: str
    client_role: str
    frame_bytes: int

    def run(self, build, seconds):
        link = launch.memif()
        with link.server.start(build / BARE_PORT, [self.server_role, self.frame_bytes, seconds]) as server:
            server.await_text("listening")
            with link.client.start(build / BARE_PORT, [self.client_role, self.frame_bytes, seconds]) as client:
                return (client.await_exit().results + server.await_exit().results)[0]


@dataclasses.dataclass
class Ucx:
    """Tagged messages over UCX's own shared-memory transports. It runs for a count, so `per_second` guesses one."""

    test: str
    size: int
    per_second: int

    def run(self, _build, seconds):
        with socket.create_server(("127.0.0.1", 0)) as vacant:
            port = vacant.getsockname()[1]
        count = max(int(self.per_second * seconds), 100)

        def start(cpu, *arguments):
            return launch.Process(["stdbuf", "-oL", "ucx_perftest", "-c", cpu, "-p", port, *arguments],
                                  env=os.environ | {"UCX_TLS": "sm", "LD_LIBRARY_PATH": ""})  # Not RPDK's verbs.

        with start(launch.SERVER_CPU) as server:
            server.await_text("Waiting")
            with start(launch.CLIENT_CPU, "127.0.0.1", "-f", "-t", self.test, "-s", self.size, "-n", count,
                       "-w", count // 4) as client:
                _, median_one_way, *_, per_second = map(float, client.await_exit().out.splitlines()[-1].split())
            server.await_exit()
        return {"rtt_p50_us": 2 * median_one_way, "mmsg_per_s": per_second / 1e6,
                "gbit_per_s": per_second * self.size * 8 / 1e9}
