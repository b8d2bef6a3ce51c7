"""`torch.compile` on a server, beside the same on this machine and rgpu's.

rgpu 0.1.1 raises an error when it compiles the training step, so it has only the chain.
"""

import math
import statistics
import sys
from collections.abc import Iterator

import teletensor
from rows import Row, compared
from sides import (
    DEVICES,
    HOME,
    LOOPBACK,
    Arena,
    Bench,
    Link,
    Round,
    rerouted,
)

_TRIALS = "compiling_trials"


class _CompilingArena(Arena):
    def add_session(self, server: teletensor.LocalServer) -> None:
        """The benchmark has one server, so that each graph is compiled once."""
        self._start("teletensor", sys.executable, rerouted(server.link, self._port_for))


def _times(name: str, unit: str, rounds: list[Round], scale: float, target: str) -> Iterator[Row]:
    for peer in sorted(rounds[0].keys() - {"teletensor"}):
        pairs = [
            (one["teletensor"]["all"]["seconds"] * scale, one[peer]["all"]["seconds"] * scale)
            for one in rounds
        ]
        yield compared(f"{name}, to {peer}", unit, pairs, target if peer == "native" else None)


def _steady(
    bench: Bench, server: teletensor.LocalServer, name: str, trial: str, link: Link, count: int
) -> Iterator[Row]:
    with _CompilingArena(f"{_TRIALS}.{trial}", link, count) as arena:
        arena.add_session(server)
        arena.add_native()
        if trial == "chain":
            arena.add_rgpu()
        rounds = arena.run(bench.rounds)
    yield from _times(f"{name}, {link.name}", "ms", rounds, 1e3 / count, "<= 1.1")
    if link == LOOPBACK:
        ops = statistics.median(one["teletensor"]["all"]["ops"] for one in rounds)
        yield Row(f"{name}: ops", "", ops / count)


def _second_runs(bench: Bench, server: teletensor.LocalServer) -> Iterator[Row]:
    """Each round starts every side anew. The rows before it have filled their caches."""
    rounds: list[Round] = []
    for _ in range(min(bench.rounds, 3)):
        with _CompilingArena(f"{_TRIALS}.first_step") as arena:
            arena.add_session(server)
            arena.add_native()
            rounds.append({name: trial() for name, trial in arena.trials.items()})
        losses = {name: side["result"][0] for name, side in rounds[-1].items()}
        if not all(math.isclose(x, losses["native"], rel_tol=1e-3) for x in losses.values()):
            sys.exit(f"bench: the first compiled step gave {losses}")
    yield from _times("a second run's compile and first step", "s", rounds, 1, "<= 1")


def compiled(bench: Bench) -> Iterator[Row]:
    with teletensor.local_server(DEVICES, threads=1) as server:
        for link in (LOOPBACK, HOME):
            yield from _steady(bench, server, "compiled 12-layer training step", "train", link, 50)
        yield from _steady(bench, server, "compiled elementwise chain", "chain", LOOPBACK, 10)
        yield from _second_runs(bench, server)
