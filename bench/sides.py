"""Starts the processes that a benchmark compares, each behind the same kind of link."""

import contextlib
import dataclasses
import json
import math
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import teletensor
from slow_link import SlowLink

# The GPU check sets this to "cuda:0", for the servers and the native baseline.
DEVICES = os.environ.get("TELETENSOR_TEST_DEVICES", "cpu:1")
NATIVE = "cpu" if DEVICES.startswith("cpu") else DEVICES
# The Python of an environment that has rgpu, if there is one.
RGPU_PYTHON = os.environ.get("TELETENSOR_BENCH_RGPU")
HERE = Path(__file__).parent

Figures = dict[str, Any]
Round = dict[str, Figures]  # By side.


@dataclasses.dataclass(frozen=True)
class Link:
    name: str
    rtt_ms: float = 0
    mbit: float = math.inf


LOOPBACK = Link("loopback")
LAB = Link("1 ms", 1, 1000)
HOME = Link("40 ms", 40, 100)
LONG_AND_FAST = Link("40 ms, 1 Gbit/s", 40, 1000)


@dataclasses.dataclass
class Bench:
    build: Path
    rounds: int

    def raw_tls(self, *arguments: int) -> Figures:
        command = [str(word) for word in (self.build / "bench/tls-limit", *arguments)]
        return dict(json.loads(subprocess.run(command, check=True, capture_output=True).stdout))


def memory_bytes(pid: int, field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def rerouted(link: str, port_for: Callable[[int], int]) -> str:
    return re.sub(r"(\d+)#", lambda port: f"{port_for(int(port[1]))}#", link)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Side:
    """A process that says when it is ready, and then runs a trial for each line of input."""

    def __init__(
        self, stack: contextlib.ExitStack, *command: object, env: dict[str, str] | None = None
    ) -> None:
        pipe = subprocess.PIPE
        self._name = " ".join(map(str, command[1:3]))
        process = subprocess.Popen(
            list(map(str, command)), stdin=pipe, stdout=pipe, text=True, env=env
        )
        stack.enter_context(process)
        assert process.stdin is not None
        assert process.stdout is not None
        self.pid = process.pid
        self._input, self._output = process.stdin, process.stdout
        self._next_line()

    def trial(self) -> Figures:
        print(file=self._input, flush=True)
        return dict(json.loads(self._next_line()))

    def _next_line(self) -> str:
        return self._output.readline() or sys.exit(f"bench: {self._name} crashed")


class Arena(contextlib.ExitStack):
    """The sides of one workload on one link. All have one compute thread."""

    def __init__(self, workload: str, link: Link = LOOPBACK, size: int = 0) -> None:
        super().__init__()
        self._workload = (workload, size)
        self._link = link
        self._relays: list[SlowLink] = []
        self._resting: dict[str, tuple[int, int]] = {}
        self.trials: dict[str, Callable[[], Figures]] = {}

    def add_teletensor(self) -> None:
        # Each round sends the same bytes, which a cache would keep off the wire.
        server = self.enter_context(teletensor.local_server(DEVICES, threads=1, cache="off"))
        side = self._start("teletensor", sys.executable, rerouted(server.link, self._port_for))
        command = ["teletensor", "status", "--json", f"--state={server.state}"]
        status = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        for name, pid in (("client", side.pid), ("server", status["sessions"][0]["pid"])):
            self._resting[name] = (pid, memory_bytes(pid, "VmRSS"))

    def add_native(self) -> None:
        self._start("native", sys.executable, NATIVE)

    def add_rgpu(self) -> None:
        """Does nothing where there is no rgpu."""
        if not RGPU_PYTHON:
            return
        port = _free_port()
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": "", "RGPU_MAX_FRAME": str(2**31)}
        command = [RGPU_PYTHON, "-m", "rgpu.server", f"--device={NATIVE}", f"--port={port}"]
        server = self.enter_context(
            subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        )
        self.callback(server.kill)
        assert server.stderr is not None
        if not any("serving" in line for line in server.stderr):
            sys.exit("bench: rgpu's server did not start")
        env["RGPU_OPSERVER"] = f"127.0.0.1:{self._port_for(port)}"
        self._start("rgpu", RGPU_PYTHON, "rgpu", env)

    def add_rpc(self) -> None:
        command = (sys.executable, HERE / "rpc_peer.py", *self._workload, _free_port())
        self.trials["rpc"] = Side(self, *command).trial

    def run(self, rounds: int) -> list[Round]:
        """The sides take turns, after a round to warm up. Their results must be right."""
        for relay in self._relays:
            relay.set_speed(self._link.rtt_ms, self._link.mbit)
        found = [{name: trial() for name, trial in self.trials.items()} for _ in range(rounds + 1)]
        for one in found:
            results = {name: side["result"] for name, side in one.items() if "result" in side}
            for name, result in results.items():
                expected = one[name].get("expected") or results["native"]
                both = zip(result, expected, strict=True)
                if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in both):
                    sys.exit(f"bench: {self._workload[0]} on {name} gave {result}, not {expected}")
        return found[1:]

    def extra_bytes(self) -> dict[str, int]:
        """For each end of teletensor, its peak so far above what it held when it was ready."""
        return {end: memory_bytes(pid, "VmHWM") - was for end, (pid, was) in self._resting.items()}

    def _start(self, name: str, python: str, where: str, env: dict[str, str] | None = None) -> Side:
        side = Side(self, python, HERE / "trials.py", *self._workload, where, env=env)
        self.trials[name] = side.trial
        return side

    def _port_for(self, port: int) -> int:
        """A relay stays fast until the rounds begin, so that models arrive quickly."""
        if self._link == LOOPBACK:
            return port
        self._relays.append(SlowLink(port))
        return self._relays[-1].port
