"""Runs the benchmarks, each interleaved with its baseline, and prints medians and targets."""

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import caching
import compiling
import crowding
import graphs
import loading
import pacing
import profiles
import ranks
import storing
import teletensor
import webgpu
from against_peers import chain, connect, generate, item, launches, scale, train, transfer
from rows import HEADING, Row, compared
from sides import DEVICES, RGPU_PYTHON, Bench, Figures, rerouted
from slow_link import SlowLink


def collectives(bench: Bench) -> Iterator[Row]:
    """All-reduce among servers, beside Gloo's among the ranks themselves and beside raw TLS."""
    sizes = {"4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
    for count in (2, 4):
        with ranks.Group(count, DEVICES) as group:
            for label, size in sizes.items():
                name = f"all-reduce, {count} servers, {label}"
                to_gloo, to_tls = [], []
                for _ in range(bench.rounds + 1):
                    ours = group.seconds("teletensor", size) * 1e3
                    to_gloo.append((ours, group.seconds("gloo", size) * 1e3))
                    if label == "64 MiB":
                        # The ring's bytes, on its links at once or on one, whichever is faster.
                        moved = 2 * (count - 1) * size
                        ways = [bench.raw_tls(links, moved // links) for links in (count, 1)]
                        to_tls.append((ours, min(way["seconds"] for way in ways) * 1e3))
                target = "<= 0.5" if label == "4 KiB" else None
                yield compared(f"{name}, to Gloo", "ms", to_gloo[1:], target)
                if to_tls:
                    yield compared(f"{name}, to raw TLS", "ms", to_tls[1:], "<= 1.2")


def cpu(bench: Bench) -> Iterator[Row]:
    """The C++ library's cpu backend beside ATen, on one thread and on all."""
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        label = f"{threads} thread{'s' * (threads > 1)}"
        command = [str(bench.build / "bench/cpu-bench"), str(threads)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        ratios: dict[str, list[float]] = {}
        for line in map(json.loads, output.splitlines()):
            unit, factor = ("ms", 1e3) if line["seconds"][0][1] > 5e-4 else ("us", 1e6)
            pairs = [(ours * factor, theirs * factor) for ours, theirs in line["seconds"]]
            row = compared(f"{label}: {line['group']}, {line['name']}", unit, pairs, "<= 1.2")
            ratios.setdefault(line["group"], []).append(row.ratio or math.nan)
            yield row
        # Each kind of work counts once, however many shapes it has.
        mean = statistics.geometric_mean(map(statistics.geometric_mean, ratios.values()))
        yield Row(f"{label}: geometric mean of the ratios", "", mean, target="<= 1")


def sharding(bench: Bench) -> Iterator[Row]:
    """A sharded model's memory, and the cpu backend's packed products beside its float ones."""

    def rows(*arguments: str) -> Iterator[Row]:
        command = [str(bench.build / "bench/sharding-bench"), *arguments]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        for line in map(json.loads, output.splitlines()):
            yield compared(line["name"], line["unit"], line["pairs"], line["target"] or None)

    with teletensor.local_server(DEVICES, threads=1) as server:
        yield from rows(server.link)
    if (bench.build / "shared/backends/cpu/libteletensor-cpu.so").exists():
        yield from rows()
        yield from rows("--avx2")


def cache(bench: Bench) -> Iterator[Row]:
    """The demo's model, moved to a server with and without its weights in the cache."""
    weights = caching.weights_file()
    weights_bytes = weights.stat().st_size

    def runs(
        *, slow: bool = False, seeded: bool = False, count: int = 1, **config: str
    ) -> list[Figures]:
        with teletensor.local_server(DEVICES, **config) as server:
            if seeded:
                command = ["teletensor", "cache", "add", str(weights), f"--state={server.state}"]
                subprocess.run(command, check=True, capture_output=True)
            link = rerouted(server.link, lambda port: SlowLink(port, 1, 100).port if slow else port)
            return [caching.run(link) for _ in range(count)]

    first, second = runs(slow=True, count=2)
    (seeded,) = runs(slow=True, seeded=True)
    for name, run in (("second run", second), ("first run after `cache add`", seeded)):
        yield Row(
            f"{name}: share of the weights sent", "", run["sent"] / weights_bytes, target="< 0.01"
        )
        yield compared(
            f"{name}: ready at 100 Mbit/s", "s", [(run["ready"], first["ready"])], "<= 0.1"
        )
    pairs = [(runs()[0], runs(cache="off")[0]) for _ in range(bench.rounds)]
    for key, name, target in (("ready", "model ready", "<= 1.25"), ("trained", "and one step", "")):
        yield compared(
            f"first run on loopback: {name}", "s", [(a[key], b[key]) for a, b in pairs], target
        )

    def demo(**config: str) -> float:
        with teletensor.local_server(DEVICES, **config) as server:
            return caching.seconds_for_demo(server.link)

    demos = [(demo(), demo(cache="off")) for _ in range(bench.rounds)]
    yield compared("first run on loopback: the whole demo", "s", demos, "<= 1.25")
    if len({run["loss"] for run in (first, second, seeded, *pairs[0])}) != 1:
        sys.exit("bench: the cache changed a result")


def crowd(_bench: Bench) -> Iterator[Row]:
    """A server with many sessions and idle sockets, and one that has been busy for long."""
    with teletensor.local_server(DEVICES, threads=1) as server:
        seconds = crowding.seconds_to_serve(server, sessions=16, sockets=500)
        yield Row("first result, among 16 sessions and 500 sockets", "s", seconds, target="<= 2")
        for name, (memory, descriptors) in {
            "supervisor after 200 sessions": crowding.growth_over_sessions(server, 200),
            "worker after a million ops": crowding.growth_over_ops(server, 1_000_000),
        }.items():
            yield Row(f"{name}: more memory", "MiB", memory, target="< 4")
            yield Row(f"{name}: more descriptors", "", descriptors, target="== 0")


def load(_bench: Bench) -> Iterator[Row]:
    """The client's memory for `from_pretrained(device_map=...)`, beside the largest tensor."""
    with teletensor.local_server(DEVICES, cache="off") as server:
        for dtype in ("float32", "bfloat16"):
            runs = [loading.run(server.link, dtype) for _ in range(3)]
            pairs = [(run["extra"] / 2**20, run["largest"] / 2**20) for run in runs]
            yield compared(f"GPT-2 as {dtype}: to its largest tensor", "MiB", pairs, "<= 1.5")


NEED_TRANSFORMERS = ("train", "generate", "launches", "graphs", "compiled", "waits", "profile")
BENCHMARKS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    benchmark.__name__: benchmark
    for benchmark in (
        chain,
        train,
        generate,
        launches,
        graphs.graphs,
        compiling.compiled,
        pacing.waits,
        item,
        transfer,
        connect,
        scale,
        collectives,
        cpu,
        webgpu.wgpu,
        sharding,
        cache,
        storing.store,
        crowd,
        load,
    )
} | {"profile": profiles.profile_steps}


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("name", nargs="?", choices=BENCHMARKS)
    parser.add_argument("--json", action="store_true", help="print JSON, and the table to stderr")
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 26), metavar="1-25")
    options = parser.parse_args()
    table = sys.stderr if options.json else sys.stdout
    print(HEADING, file=table)
    if not RGPU_PYTHON and options.name in (None, "chain", "train", "generate", "item", "transfer"):
        print("rgpu: not compared, since TELETENSOR_BENCH_RGPU names no Python", file=table)
    rows = []
    for name in [options.name] if options.name else BENCHMARKS:
        if name in ("cache", "store", "load") and not caching.can_run():
            print(f"{name}: not run, since models can't be downloaded", file=table)
            continue
        if name in NEED_TRANSFORMERS and importlib.util.find_spec("transformers") is None:
            print(f"{name}: not run, since this Python lacks transformers", file=table)
            continue
        if name in ("cpu", "wgpu") and not (options.build / f"bench/{name}-bench").exists():
            print(f"{name}: not run, since this build lacks the {name} backend", file=table)
            continue
        for row in BENCHMARKS[name](Bench(options.build, options.rounds)):
            print(row, file=table, flush=True)
            rows.append(row)
    if options.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    return int(options.check and any(row.met is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
