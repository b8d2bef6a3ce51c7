"""How a server stands up to many sessions, idle sockets and ops."""

import contextlib
import socket
import subprocess
import time

import psutil
import torch

import teletensor
from slow_link import SlowLink


def _port_of(link: str) -> int:
    return int(link.partition("#")[0].rpartition(":")[2])


def _new_session(link: str) -> torch.device:
    """A relay makes the link another one, which gets a session of its own."""
    port = _port_of(link)
    return teletensor.connect(link.replace(f":{port}#", f":{SlowLink(port).port}#"))


def seconds_to_serve(server: teletensor.LocalServer, sessions: int, sockets: int) -> float:
    """From `connect` to a first result, while each of the other sessions computes."""
    others = [torch.eye(256, device=_new_session(server.link)) for _ in range(sessions)]
    with contextlib.ExitStack() as stack:
        for _ in range(sockets):
            stack.enter_context(socket.create_connection(("127.0.0.1", _port_of(server.link))))
        for x in others:
            for _ in range(2000):
                x.mm(x)
        start = time.perf_counter()
        total = torch.arange(4.0, device=_new_session(server.link)).sum().item()
        seconds = time.perf_counter() - start
    assert total == 6
    _end_sessions(server)
    return seconds


def _end_sessions(server: teletensor.LocalServer) -> None:
    subprocess.run(["teletensor", "kick", "all", f"--state={server.state}"], check=True)


def _use_of(process: psutil.Process) -> tuple[float, int]:
    time.sleep(1)
    return process.memory_info().rss / (1 << 20), process.num_fds()


def growth_over_sessions(server: teletensor.LocalServer, count: int) -> tuple[float, int]:
    """Of the supervisor's MiB and descriptors, after ten to warm up."""
    supervisor = psutil.Process(server.pid)
    uses = []
    for sessions in (10, count):
        for _ in range(sessions):
            assert torch.rand(1 << 15).to(teletensor.connect(server.link)).sum().item() > 0
            _end_sessions(server)
        uses.append(_use_of(supervisor))
    return uses[1][0] - uses[0][0], uses[1][1] - uses[0][1]


def growth_over_ops(server: teletensor.LocalServer, count: int) -> tuple[float, int]:
    """Of a worker's MiB and descriptors, after a tenth as many to warm up."""
    (worker,) = psutil.Process(server.pid).children()
    x = torch.zeros(16, device=teletensor.connect(server.link))
    uses = []
    for ops in (count // 10, count):
        for step in range(ops):
            x = x + 1
            if step % 1000 == 0:
                x.cpu()
        uses.append(_use_of(worker))
    assert x[0].item() == count + count // 10
    return uses[1][0] - uses[0][0], uses[1][1] - uses[0][1]
