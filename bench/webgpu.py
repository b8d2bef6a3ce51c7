"""The wgpu backend beside tinygrad on the same adapter, and a small op beside a bare dispatch."""

import contextlib
import math
import os
import platform
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from rows import Row, compared
from sides import HERE, Bench, Side

# The folder that has tinygrad and Dawn, if there is one.
TINYGRAD = os.environ.get("TELETENSOR_BENCH_TINYGRAD")

# For each kind of work: the workload, the calls in a trial, and the inputs' shapes.
KINDS: dict[str, list[tuple[str, int, list[list[int]]]]] = {
    "matmul": [
        ("matmul", 3, [[512, 512], [512, 512]]),
        ("linear", 3, [[128, 768], [3072, 768]]),
        ("linear", 10, [[1, 2048], [2048, 2048]]),
    ],
    "softmax": [("softmax", 10, [[12288, 128]]), ("softmax", 5, [[64, 50257]])],
    "layer norm": [("layer_norm", 10, [[2048, 768], [768], [768]])],
    "elementwise": [("add", 10, [[2048, 2048], [2048, 2048]]), ("gelu", 10, [[512, 3072]])],
    "reductions": [(name, 10, [[2048, 2048]]) for name in ("sum", "sum_rows", "sum_columns")],
}


def _alternate(bench: Bench, name: str, ours: Side, theirs: Side) -> list[tuple[float, float]]:
    rounds = [(ours.trial(), theirs.trial()) for _ in range(bench.rounds + 1)]
    for own, other in rounds:
        both = zip(own["result"], other["result"], strict=True)
        if not all(math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-7) for a, b in both):
            sys.exit(f"bench: {name} gave {own['result']}, not {other['result']}")
    return [(own["seconds"], other["seconds"]) for own, other in rounds[1:]]


def _beside_tinygrad(bench: Bench, folder: str) -> Iterator[Row]:
    dawn = Path(folder, f"pydawn/lib/libwebgpu_dawn_{platform.machine()}.so")
    # Dawn must find the same Vulkan loader.
    variables = {"DEV": "WEBGPU", "WEBGPU_PATH": str(dawn), "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    env = os.environ | variables | {"PYTHONPATH": folder}
    means = []
    for workloads in KINDS.values():
        ratios = []
        for workload, calls, shapes in workloads:
            name = f"{workload} of {' and '.join('x'.join(map(str, each)) for each in shapes[:2])}"
            with contextlib.ExitStack() as stack:
                words = (workload, calls, *shapes)
                ours = Side(stack, bench.build / "bench/wgpu-bench", *words)
                theirs = Side(stack, sys.executable, HERE / "tinygrad_peer.py", *words, env=env)
                pairs = [(a * 1e3, b * 1e3) for a, b in _alternate(bench, name, ours, theirs)]
            yield (row := compared(f"{name}, to tinygrad", "ms", pairs))
            ratios.append(row.ratio or math.nan)
        means.append(statistics.geometric_mean(ratios))
    # Each kind of work counts once, however many shapes it has.
    yield Row("geometric mean of the ratios", "", statistics.geometric_mean(means), target="<= 1")


def wgpu(bench: Bench) -> Iterator[Row]:
    if TINYGRAD:
        yield from _beside_tinygrad(bench, TINYGRAD)
    with contextlib.ExitStack() as stack:
        program = bench.build / "bench/wgpu-bench"
        ours, bare = (Side(stack, program, workload, 4096) for workload in ("small_op", "bare"))
        pairs = [(a * 1e6, b * 1e6) for a, b in _alternate(bench, "a small op", ours, bare)]
    yield compared("a small op's time on the host, to a bare dispatch", "us", pairs, "<= 1.5")
