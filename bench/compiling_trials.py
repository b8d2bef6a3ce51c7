"""The trials of compiling.py. Nothing here imports teletensor, so the other sides share them."""

import time
from typing import Any

import numpy as np
import torch

import workloads
from trials import Meter, Trial

CHAIN_ELEMENTS = 1 << 24


def _compiled(meter: Meter, function: Any) -> Any:
    """Only rgpu needs to be asked for by name."""
    if meter.device.type == "rgpu":
        return torch.compile(function, backend="rgpu", dynamic=False)
    return torch.compile(function)


def _training(meter: Meter) -> Any:
    """A function that takes one step of the launch-bound model, and returns its loss."""
    model = workloads.small_gpt(width=32, layers=12).to(meter.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    compiled = _compiled(meter, model)
    batches = np.random.default_rng(0)

    def step() -> torch.Tensor:
        batch = torch.from_numpy(batches.integers(0, 512, (2, 8))).to(meter.device)
        return workloads.train_step(compiled, optimizer, batch).detach()

    return step


def train(meter: Meter, steps: int) -> Trial:
    step = _training(meter)
    step()

    def trial() -> object:
        with meter.measure("all"):
            losses = [step() for _ in range(steps)]
            return [losses[-1].item()]

    return trial


def first_step(meter: Meter, _size: int) -> Trial:
    """From the call of `torch.compile` to the first loss. It is for one trial in a process."""

    def trial() -> object:
        step = _training(meter)
        meter.finish()
        start = time.perf_counter()
        loss = step().item()
        meter.figures["all"] = {"seconds": time.perf_counter() - start}
        return [loss]

    return trial


def _elementwise(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    for _ in range(3):
        x = ((x + y) * 0.5).relu() - 0.25 * y
    return x


def chain(meter: Meter, calls: int) -> Trial:
    """Fifteen ops on 64 MiB, which fused are one pass over memory."""
    start = torch.linspace(0, 9, CHAIN_ELEMENTS).to(meter.device)
    other = torch.linspace(1, 2, CHAIN_ELEMENTS).to(meter.device)
    compiled = _compiled(meter, _elementwise)
    compiled(start, other)

    def trial() -> object:
        x = start
        with meter.measure("all"):
            for _ in range(calls):
                x = compiled(x, other)
            return x[:: CHAIN_ELEMENTS // 8].cpu().tolist()

    return trial
