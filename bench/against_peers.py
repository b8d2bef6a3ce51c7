"""The PyTorch device beside native PyTorch, rgpu, torch.distributed.rpc and the link's limits."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import teletensor
import workloads
from rows import Row, compared
from sides import (
    DEVICES,
    HERE,
    HOME,
    LAB,
    LONG_AND_FAST,
    LOOPBACK,
    NATIVE,
    Arena,
    Bench,
    Link,
    Round,
)

LINKS = (LOOPBACK, LAB, HOME)
PEER_NAMES = {"rpc": "torch.distributed.rpc"}


def _beside_native_and_rgpu(bench: Bench, workload: str, link: Link, size: int) -> list[Round]:
    with Arena(workload, link, size) as arena:
        arena.add_teletensor()
        arena.add_native()
        arena.add_rgpu()
        return arena.run(bench.rounds)


def time_rows(
    name: str, unit: str, rounds: list[Round], count: int, **targets: str | None
) -> Iterator[Row]:
    """The time for one of `count` things, beside each other side that was timed."""
    scale = {"ms": 1e3, "us": 1e6}[unit] / count
    for peer, figures in rounds[0].items():
        if peer != "teletensor" and "all" in figures:
            pairs = [
                (one["teletensor"]["all"]["seconds"] * scale, one[peer]["all"]["seconds"] * scale)
                for one in rounds
            ]
            label = f"{name}, to {PEER_NAMES.get(peer, peer)}"
            yield compared(label, unit, pairs, targets.get(peer))


def highest(rounds: list[Round], figure: str) -> float:
    return float(max(one["teletensor"]["all"][figure] for one in rounds))


def chain(bench: Bench) -> Iterator[Row]:
    ops = 20_000
    for link in LINKS:
        rounds = _beside_native_and_rgpu(bench, "chain", link, ops)
        targets = {"native": "<= 2", "rgpu": "<= 0.1"} if link == LOOPBACK else {}
        yield from time_rows(f"small op, {link.name}", "us", rounds, ops, **targets)
        yield Row(f"small op, {link.name}: bytes sent", "B", highest(rounds, "bytes_sent") / ops)


def train(bench: Bench) -> Iterator[Row]:
    steps = 10
    targets = {LOOPBACK: "<= 1.1", HOME: "<= 1.15" if NATIVE == "cpu" else None}
    for link in LINKS:
        name = f"training step, {link.name}"
        rounds = _beside_native_and_rgpu(bench, "train", link, steps)
        yield from time_rows(name, "ms", rounds, steps, native=targets.get(link))
        if link == LOOPBACK:
            per_op = 1e6 / highest(rounds, "ops")
            parts = [one["teletensor"]["client"] for one in rounds]
            total = statistics.median(sum(part.values()) for part in parts) * per_op
            yield Row(f"{name}: in the client, for an op", "us", total, target="<= 5")
            for thread in parts[0]:
                own = statistics.median(part[thread] for part in parts) * per_op
                yield Row(f"{name}: on {thread}", "us", own)
            yield Row(f"{name}: ops", "", highest(rounds, "ops") / steps)
            waits = highest(rounds, "round_trips")
            yield Row(f"{name}: round trips in ten", "", waits, target="== 1")
        data = steps * math.prod(workloads.BATCH_SHAPE) * 8
        sent = (highest(rounds, "bytes_sent") - data) / highest(rounds, "ops")
        yield Row(f"{name}: bytes for an op", "B", sent, target="<= 4" if link == HOME else None)


def generate(bench: Bench) -> Iterator[Row]:
    tokens = 32
    for link in LINKS:
        name = f"token, {link.name}"
        rounds = _beside_native_and_rgpu(bench, "generate", link, tokens)
        to_native = "<= 1.15" if NATIVE == "cpu" else "<= 1.1"
        targets = {LOOPBACK: {"native": to_native, "rgpu": "< 1"}, HOME: {"native": "<= 1.2"}}
        yield from time_rows(name, "ms", rounds, tokens, **targets.get(link, {}))
        if link == HOME:
            # The loop is held back while the server is behind, which counts but costs no time.
            yield Row(f"{name}: waits", "", highest(rounds, "round_trips") / tokens)


def launches(bench: Bench) -> Iterator[Row]:
    """Real models' ops at widths so small that launching them is all the work, as on a GPU."""
    on_gpu = None if NATIVE == "cpu" else "<= 1.1"
    # The name, the workload, how many to time, the link, and the targets for time, ops and waits.
    for name, workload, count, link, (time_target, ops_target, waits_target) in (
        ("32-layer Llama, a token", "generate_narrow", 16, LOOPBACK, (on_gpu, None, None)),
        ("12-layer GPT, a training step", "train_narrow", 10, LOOPBACK, (on_gpu, None, None)),
        ("ResNet-18, an image", "classify", 50, LOOPBACK, (None, None, "== 1")),
        ("ResNet-18, a new size", "classify_any_size", 50, LOOPBACK, (None, None, "== 1")),
        ("ResNet-18, a new size, 40 ms", "classify_any_size", 10, HOME, (None, None, "== 1")),
        ("LSTM, forward and backward", "lstm", 50, LOOPBACK, ("<= 1.3", "< 50", None)),
    ):
        with Arena(workload, link, count) as arena:
            arena.add_teletensor()
            arena.add_native()
            rounds = arena.run(bench.rounds)
        yield from time_rows(name, "ms", rounds, count, native=time_target)
        yield Row(f"{name}: ops", "", highest(rounds, "ops") / count, target=ops_target)
        waits = highest(rounds, "round_trips") / count
        yield Row(f"{name}: round trips", "", waits, target=waits_target)


def item(bench: Bench) -> Iterator[Row]:
    for link, reads in ((LOOPBACK, 2000), (LAB, 200), (HOME, 10)):
        name = f".item(), {link.name}"
        with Arena("item", link, reads) as arena:
            arena.add_teletensor()
            arena.add_rgpu()
            if link == LOOPBACK:
                arena.add_rpc()
                arena.trials["raw"] = bench.raw_tls
            rounds = arena.run(bench.rounds)
        yield from time_rows(name, "us", rounds, reads, rpc="<= 0.333")
        ours = [one["teletensor"]["all"]["seconds"] * 1e6 / reads for one in rounds]
        if link == LOOPBACK:
            pairs = [(a, b["raw"]["round_trip_us"]) for a, b in zip(ours, rounds, strict=True)]
            yield compared(f"{name}, to raw TLS", "us", pairs, "<= 4")
        else:
            yield compared(f"{name}, to the link", "us", [(a, link.rtt_ms * 1e3) for a in ours])


def transfer(bench: Bench) -> Iterator[Row]:
    for link, mib in ((LOOPBACK, 1024), (LAB, 256), (LONG_AND_FAST, 256), (HOME, 32)):
        with Arena("transfer", link, mib << 20) as arena:
            arena.add_teletensor()
            if link == LOOPBACK:
                arena.trials["raw"] = bench.raw_tls
                arena.add_rpc()
            arena.add_rgpu()
            rounds = arena.run(bench.rounds)
            extra = arena.extra_bytes()
        for way in ("upload", "download"):
            name = f"{mib} MiB {way}, {link.name}"
            rates = {
                side: [(mib << 20) / 1e9 / one[side][way]["seconds"] for one in rounds]
                for side in rounds[0]
                if side != "raw"
            }
            ours = rates.pop("teletensor")
            if link == LOOPBACK:
                limit = {"raw TLS": [one["raw"]["gb_per_s"] for one in rounds]}
            else:
                limit = {"the link": [link.mbit / 8e3] * len(rounds)}
            targets = {
                "raw TLS": ">= 0.9",
                "the link": ">= 0.85" if link == LONG_AND_FAST else None,
            }
            for peer, theirs in (limit | rates).items():
                pairs = list(zip(ours, theirs, strict=True))
                label = f"{name}, to {PEER_NAMES.get(peer, peer)}"
                yield compared(label, "GB/s", pairs, targets.get(peer))
        if link == LOOPBACK:
            for end, size in extra.items():
                yield Row(
                    f"those transfers: {end}'s extra memory", "MiB", size / 2**20, target="< 128"
                )


def connect(bench: Bench) -> Iterator[Row]:
    with teletensor.local_server(DEVICES, threads=1) as server:
        command = [sys.executable, str(HERE / "first_result.py"), server.link]
        times = []
        for _ in range(bench.rounds):
            time.sleep(2)  # For the server's next spare worker.
            times.append(float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    yield Row("connect to first result", "ms", statistics.median(times) * 1e3, target="<= 100")


def scale(bench: Bench) -> Iterator[Row]:
    """Each size gets new processes, so that their peaks are its own."""

    def cost(workload: str, size: int) -> tuple[float, float]:
        with Arena(workload, LOOPBACK, size) as arena:
            arena.add_teletensor()
            if workload == "chain":
                arena.add_native()
            (one,) = arena.run(1)
            return one["teletensor"]["all"]["seconds"], sum(arena.extra_bytes().values()) / 2**20

    for name, workload, size in (
        ("ops", "chain", 100_000),
        ("tensors", "tensors", 50_000),
        ("bytes", "there_and_back", 100 << 20),
    ):
        costs = [(cost(workload, 10 * size), cost(workload, size)) for _ in range(bench.rounds)]
        for i, (what, unit) in enumerate((("time", "s"), ("memory", "MiB"))):
            pairs = [(large[i], small[i]) for large, small in costs]
            yield compared(f"ten times the {name}: {what}", unit, pairs, "<= 11")
