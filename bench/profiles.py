"""A training step under `torch.profiler`: its cost, and its ranking of ops beside native's."""

import collections
import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

import torch
from torch.profiler import ProfilerActivity, profile

import teletensor
import workloads
from rows import Row, compared
from sides import DEVICES, NATIVE, Bench

STEPS = 10
DEAREST = 5


def _training(device: torch.device | str, width: int) -> Callable[[], None]:
    model = workloads.small_gpt(width, layers=4).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    batch = torch.randint(512, workloads.BATCH_SHAPE).to(device)

    def train() -> None:
        for _ in range(STEPS):
            workloads.train_step(model, optimizer, batch).item()

    train()
    return train


def _seconds(train: Callable[[], None], *activities: ProfilerActivity) -> float:
    with profile(activities=activities) if activities else contextlib.nullcontext():
        start = time.perf_counter()
        train()
        return time.perf_counter() - start


def _op_of(name: str) -> str:
    """Each kind of device has a name of its own for the kernel of attention."""
    return re.sub(r"aten::_scaled_dot_product_.*?(_backward)?$", r"attention\1", name)


def _dearest(profiler: profile, names: set[str], *, on_cpu: bool) -> list[str]:
    """By the time in the outermost of the named ops, since a kernel on the CPU calls other ops."""
    totals: dict[str, float] = collections.defaultdict(float)
    due = [event for event in profiler.events() if event.cpu_parent is None]
    while due:
        event = due.pop()
        if (op := _op_of(event.name)) in names:
            totals[op] += event.cpu_time_total if on_cpu else event.device_time_total
        else:
            due += event.cpu_children
    return sorted(totals, key=totals.__getitem__, reverse=True)[:DEAREST]


def profile_steps(bench: Bench) -> Iterator[Row]:
    torch.set_num_threads(1)
    both = ProfilerActivity.CPU, ProfilerActivity.PrivateUse1
    native = _training(NATIVE, 256)
    with profile(
        activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (NATIVE != "cpu")]
    ) as theirs:
        native()
    with teletensor.local_server(DEVICES, threads=1) as server:
        device = teletensor.connect(server.link)
        for width in (64, 256):
            train = _training(device, width)
            pairs = [
                (_seconds(train, *both) / STEPS * 1e3, _seconds(train) / STEPS * 1e3)
                for _ in range(bench.rounds)
            ]
            yield compared(f"GPT {width} wide, a step: profiled to plain", "ms", pairs, "< 1.1")
        with profile(activities=both) as ours:
            train()
    names = {_op_of(event.name) for event in ours.events() if event.kernels}
    found = _dearest(ours, names, on_cpu=False)
    expected = _dearest(theirs, names, on_cpu=NATIVE == "cpu")
    print(f"ours: {found}\nnative: {expected}", file=sys.stderr)
    yield Row(
        "its five dearest ops that are among native's",
        "",
        len({*found} & {*expected}),
        target="== 5",
    )
