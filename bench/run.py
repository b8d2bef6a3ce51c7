"""Runs the benchmarks, each interleaved with its baseline, and prints medians and targets."""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import math
import operator
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import caching
import crowding
import loading
import ranks
import teletensor
import trials
import workloads
from slow_link import SlowLink

# The GPU check sets this to "cuda:0", for both the server and the native baseline.
DEVICES = os.environ.get("TELETENSOR_TEST_DEVICES", "cpu:1")
NATIVE = "cpu" if DEVICES.startswith("cpu") else DEVICES
ROUNDS = 7
COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, "==": operator.eq}

Figures = dict[str, Any]
Pair = tuple[Figures, Figures]  # Ours and the baseline's, from one round.


@dataclasses.dataclass
class Row:
    name: str
    unit: str
    teletensor: float
    baseline: float | None = None
    ratio: float | None = None
    ratio_range: tuple[float, float] | None = None
    target: str | None = None  # On the ratio if there is one, as in "<= 3".
    met: bool | None = None

    def __post_init__(self) -> None:
        if self.target:
            comparison, bound = self.target.split()
            judged = self.teletensor if self.ratio is None else self.ratio
            self.met = COMPARISONS[comparison](judged, float(bound))


def compared(
    name: str, unit: str, pairs: list[tuple[float, float]], target: str | None = None
) -> Row:
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = [a / b for a, b in pairs]
    return Row(
        name, unit, ours, theirs, statistics.median(ratios), (min(ratios), max(ratios)), target
    )


class Side:
    """A `trials.py` process."""

    def __init__(self, stack: contextlib.ExitStack, workload: str, where: str) -> None:
        command = [sys.executable, trials.__file__, workload, where]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        stack.enter_context(process)
        assert process.stdin is not None
        assert process.stdout is not None
        self._input, self._output = process.stdin, process.stdout
        self._output.readline()

    def say(self, line: object) -> None:
        print(line, file=self._input, flush=True)

    def trial(self) -> Figures:
        self.say("")
        return dict(json.loads(self._output.readline() or sys.exit("bench: a trial crashed")))


class Bench:
    def __init__(self, build: Path) -> None:
        self.build = build

    def rounds(self, workload: str, *, raw_tls: bool = False, rtt_ms: float = 0) -> list[Pair]:
        """Alternates between teletensor and the baseline. The first round only warms up."""
        with contextlib.ExitStack() as stack:
            # Each round sends the same bytes, which a cache would keep off the wire.
            server = stack.enter_context(teletensor.local_server(DEVICES, threads=1, cache="off"))
            ours = Side(stack, workload, through_slow_link(server.link, rtt_ms))
            if workload == "transfer":
                ours.say(worker_pid(server))
            baseline = self.raw_tls if raw_tls else Side(stack, workload, NATIVE).trial
            pairs = [(ours.trial(), baseline()) for _ in range(ROUNDS + 1)]
        for mine, theirs in pairs:
            expected = theirs.get("result", [trials.READS if workload == "item" else True])
            both = zip(mine["result"], expected, strict=True)
            if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in both):
                sys.exit(f"bench: {workload} gave {mine['result']}, not {expected}")
        return pairs[1:]

    def raw_tls(self, *arguments: int) -> Figures:
        command = [str(word) for word in (self.build / "bench/tls-limit", *arguments)]
        output = subprocess.run(command, check=True, capture_output=True)
        return dict(json.loads(output.stdout))


def through_slow_link(link: str, rtt_ms: float, mbit: float = 1000) -> str:
    if not rtt_ms:
        return link
    return re.sub(r"(\d+)#", lambda port: f"{SlowLink(int(port[1]), rtt_ms, mbit).port}#", link)


def worker_pid(server: teletensor.LocalServer) -> int:
    command = ["teletensor", "status", "--json", f"--state={server.state}"]
    status = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return int(status["sessions"][0]["pid"])


def times(pairs: list[Pair], part: str, scale: float) -> list[tuple[float, float]]:
    return [(a[part]["seconds"] * scale, b[part]["seconds"] * scale) for a, b in pairs]


def most(pairs: list[Pair], part: str, figure: str) -> float:
    return float(max(ours[part][figure] for ours, _ in pairs))


def chain(bench: Bench) -> Iterator[Row]:
    pairs = bench.rounds("chain")
    yield compared("small op", "us", times(pairs, "chain", 1e6 / workloads.CHAIN_OPS), "<= 3")
    sent = most(pairs, "chain", "bytes_sent") / workloads.CHAIN_OPS
    yield Row("small op, bytes sent", "B", sent, target="<= 40")


def train(bench: Bench) -> Iterator[Row]:
    pairs = bench.rounds("train")
    target = None if NATIVE == "cpu" else "<= 1.3"
    yield compared("training step", "ms", times(pairs, "steps", 1e3 / trials.TRAIN_STEPS), target)
    yield Row("training step, round trips", "", most(pairs, "steps", "round_trips"), target="== 0")
    waits = most(pairs, "step and loss", "round_trips")
    yield Row("the same with loss.item()", "", waits, target="== 1")
    pairs = bench.rounds("train", rtt_ms=40)
    yield compared("step and loss at 40 ms", "ms", times(pairs, "step and loss", 1e3))


def generate(bench: Bench) -> Iterator[Row]:
    tokens = workloads.TOKENS
    pairs = bench.rounds("generate")
    yield compared("generated token", "ms", times(pairs, "generate", 1e3 / tokens))
    waits = [(a["generate"]["round_trips"] / tokens, b["readbacks"] / tokens) for a, b in pairs]
    yield compared("token, round trips to readbacks", "", waits, "<= 1")
    pairs = bench.rounds("generate", rtt_ms=40)
    yield compared("generated token at 40 ms", "ms", times(pairs, "generate", 1e3 / tokens))


def item(bench: Bench) -> Iterator[Row]:
    pairs = bench.rounds("item", raw_tls=True)
    delays = [(a["item"]["seconds"] * 1e6 / trials.READS, b["round_trip_us"]) for a, b in pairs]
    yield compared(".item() to raw TLS", "us", delays)


def transfer(bench: Bench) -> Iterator[Row]:
    pairs = bench.rounds("transfer", raw_tls=True)
    for way in ("upload", "download"):
        rates = [(trials.TRANSFER_BYTES / 1e9 / a[way]["seconds"], b["gb_per_s"]) for a, b in pairs]
        yield compared(f"1 GiB {way} to raw TLS", "GB/s", rates, ">= 0.8")
    for side in ("client", "server"):
        extra = most(pairs, "extra_bytes", side) / 2**20
        yield Row(f"1 GiB transfers, {side}'s extra memory", "MiB", extra, target="< 128")


def collectives(bench: Bench) -> Iterator[Row]:
    """All-reduce among servers, beside Gloo's among the ranks themselves and beside raw TLS."""
    sizes = {"4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
    for count in (2, 4):
        with ranks.Group(count, DEVICES) as group:
            for label, size in sizes.items():
                name = f"all-reduce, {count} servers, {label}"
                to_gloo, to_tls = [], []
                for _ in range(ROUNDS + 1):
                    ours = group.seconds("teletensor", size) * 1e3
                    to_gloo.append((ours, group.seconds("gloo", size) * 1e3))
                    if label == "64 MiB":
                        # The ring's bytes, on its links at once or on one, whichever is faster.
                        moved = 2 * (count - 1) * size
                        ways = [bench.raw_tls(links, moved // links) for links in (count, 1)]
                        to_tls.append((ours, min(way["seconds"] for way in ways) * 1e3))
                target = "< 1" if label == "4 KiB" else None
                yield compared(f"{name}, to Gloo", "ms", to_gloo[1:], target)
                if to_tls:
                    yield compared(f"{name}, to raw TLS", "ms", to_tls[1:], "<= 1.35")


def cpu(bench: Bench) -> Iterator[Row]:
    """The C++ library's cpu backend beside ATen, on one thread and on all."""
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        label = f"{threads} thread{'s' * (threads > 1)}"
        command = [str(bench.build / "bench/cpu-bench"), str(threads)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        ratios: dict[str, list[float]] = {}
        for line in map(json.loads, output.splitlines()):
            unit, scale = ("ms", 1e3) if line["seconds"][0][1] > 5e-4 else ("us", 1e6)
            pairs = [(ours * scale, theirs * scale) for ours, theirs in line["seconds"]]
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


def cache(_bench: Bench) -> Iterator[Row]:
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
            link = through_slow_link(server.link, 1 if slow else 0, mbit=100)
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
    pairs = [(runs()[0], runs(cache="off")[0]) for _ in range(ROUNDS)]
    for key, name, target in (("ready", "model ready", "<= 1.25"), ("trained", "and one step", "")):
        yield compared(
            f"first run on loopback: {name}", "s", [(a[key], b[key]) for a, b in pairs], target
        )

    def demo(**config: str) -> float:
        with teletensor.local_server(DEVICES, **config) as server:
            return caching.seconds_for_demo(server.link)

    demos = [(demo(), demo(cache="off")) for _ in range(ROUNDS)]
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


BENCHMARKS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    benchmark.__name__: benchmark
    for benchmark in (
        chain,
        train,
        generate,
        item,
        transfer,
        collectives,
        cpu,
        sharding,
        cache,
        crowd,
        load,
    )
}
LINE = "{:<50} {:>12} {:>12} {:>19}  {}"


def as_line(row: Row) -> str:
    def amount(value: float | None) -> str:
        return "" if value is None else f"{value:.3g} {row.unit}".strip()

    ratio = (
        f"{row.ratio:.2f} " + "({:.2f}-{:.2f})".format(*row.ratio_range) if row.ratio_range else ""
    )
    verdict = f"{row.target}: {'met' if row.met else 'MISSED'}" if row.target else ""
    return LINE.format(row.name, amount(row.teletensor), amount(row.baseline), ratio, verdict)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("name", nargs="?", choices=BENCHMARKS)
    parser.add_argument("--json", action="store_true", help="print JSON, and the table to stderr")
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    options = parser.parse_args()
    table = sys.stderr if options.json else sys.stdout
    print(LINE.format("", "teletensor", "baseline", "ratio (range)", "target"), file=table)
    rows = []
    for name in [options.name] if options.name else BENCHMARKS:
        if name in ("cache", "load") and not caching.can_run():
            print(f"{name}: not run, since models can't be downloaded", file=table)
            continue
        if name in ("train", "generate") and importlib.util.find_spec("transformers") is None:
            print(f"{name}: not run, since this Python lacks transformers", file=table)
            continue
        if name == "cpu" and not (options.build / "bench/cpu-bench").exists():
            print("cpu: not run, since this build lacks the cpu backend", file=table)
            continue
        for row in BENCHMARKS[name](Bench(options.build)):
            print(as_line(row), file=table, flush=True)
            rows.append(row)
    if options.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    return int(options.check and any(row.met is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
