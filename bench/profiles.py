"""A training step under `torch.profiler`: its cost, and its ranking of ops beside native's."""

import collections
import contextlib
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import teletensor
import workloads
from rows import Row, compared
from sides import DEVICES, NATIVE, Bench

STEPS = 10
DEAREST = 5
OURS = ProfilerActivity.CPU, ProfilerActivity.PrivateUse1
THEIRS = ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (NATIVE != "cpu")
Training = Callable[[], None]
Inputs = dict[str, torch.Tensor]


def _keep_freed_memory() -> None:
    """The profiler's records break up the heap, and native ops would be timed with page faults."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
    ctypes.CDLL(None).mallopt(trim_threshold, (2 << 30) - 1)
    touched = [torch.ones(4 << 20) for _ in range(112)]
    del touched


def _gpt(width: int = 256) -> tuple[Any, Inputs]:
    tokens = torch.randint(512, workloads.BATCH_SHAPE)
    return workloads.small_gpt(width, layers=4), {"input_ids": tokens, "labels": tokens}


def _resnet() -> tuple[Any, Inputs]:
    import transformers

    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], layer_type="basic"
    )
    inputs = {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.randint(2, (4,))}
    return transformers.ResNetForImageClassification(config), inputs


def _llama() -> tuple[Any, Inputs]:
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=4, **sizes)
    return transformers.LlamaForCausalLM(config), _gpt()[1]


def _training(device: torch.device | str, model: Any, inputs: Inputs) -> Training:
    optimizer = torch.optim.AdamW(model.to(device).parameters(), foreach=True)
    inputs = {name: each.to(device) for name, each in inputs.items()}

    def train() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            loss.item()

    train()
    return train


def _step_ms(train: Training, *activities: ProfilerActivity) -> float:
    with profile(activities=activities) if activities else contextlib.nullcontext():
        start = time.perf_counter()
        train()
        return (time.perf_counter() - start) / STEPS * 1e3


def _op_of(name: str) -> str:
    """Each kind of device has a name of its own for the kernel of attention."""
    return re.sub(r"aten::_scaled_dot_product_.*?(_backward)?$", r"attention\1", name)


def _ms_by_op(profiler: profile, names: set[str], *, on_cpu: bool) -> dict[str, float]:
    """In the outermost of the named ops, since a kernel on the CPU calls other ops."""
    totals: dict[str, float] = collections.defaultdict(float)
    due = [event for event in profiler.events() if event.cpu_parent is None]
    while due:
        event = due.pop()
        if (op := _op_of(event.name)) in names:
            totals[op] += (
                (event.cpu_time_total if on_cpu else event.device_time_total) / STEPS / 1e3
            )
        else:
            due += event.cpu_children
    return totals


def _ranking(bench: Bench, label: str, train: Training, native: Training) -> Iterator[Row]:
    times: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    for _ in range(bench.rounds):
        with profile(activities=OURS) as ours:
            train()
        with profile(activities=THEIRS) as theirs:
            native()
        names = {_op_of(event.name) for event in ours.events() if event.kernels}
        expected = _ms_by_op(theirs, names, on_cpu=NATIVE == "cpu")
        for op, milliseconds in _ms_by_op(ours, names, on_cpu=False).items():
            times[op].append((milliseconds, expected[op]))

    def ranked(side: int) -> list[str]:
        return sorted(times, key=lambda op: -statistics.median(pair[side] for pair in times[op]))

    for op in ranked(1)[: DEAREST + 2]:
        yield compared(f"{label}: {op}", "ms", times[op])
    shared = {*ranked(0)[:DEAREST]} & {*ranked(1)[:DEAREST]}
    yield Row(
        f"{label}: of its five dearest ops, those among native's", "", len(shared), target="== 5"
    )


def profile_steps(bench: Bench) -> Iterator[Row]:
    torch.set_num_threads(1)
    _keep_freed_memory()
    with teletensor.local_server(DEVICES, threads=1) as server:
        device = teletensor.connect(server.link)
        for width in (64, 256):
            train = _training(device, *_gpt(width))
            pairs = [(_step_ms(train, *OURS), _step_ms(train)) for _ in range(bench.rounds)]
            yield compared(f"GPT {width} wide, a step: profiled to plain", "ms", pairs, "< 1.1")
        for label, make in (("GPT", _gpt), ("Llama", _llama), ("ResNet-18", _resnet)):
            yield from _ranking(
                bench, label, _training(device, *make()), _training(NATIVE, *make())
            )
