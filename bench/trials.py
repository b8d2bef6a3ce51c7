"""One side of a benchmark, in a process of its own: `trials.py WORKLOAD SIZE WHERE`.

WORKLOAD is a function of this file, or MODULE.FUNCTION. WHERE is a link, "rgpu", or a local device,
with which it never imports teletensor. It sets the workload up, then runs one trial for each line
of input and answers with a line of JSON.
"""

import contextlib
import dataclasses
import importlib
import itertools
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import workloads


class Meter:
    """Measures named stretches of a trial, each of which ends by waiting for the device."""

    def __init__(self, where: str) -> None:
        self.figures: dict[str, Any] = {}
        self.teletensor: Any = None
        if where.startswith("teletensor://"):
            self.teletensor = importlib.import_module("teletensor")
            self.device: torch.device = self.teletensor.connect(where)
            return
        if where == "rgpu":
            importlib.import_module("rgpu")
            logging.getLogger("rgpu").setLevel(logging.ERROR)  # It warns of each large upload.
        self.device = torch.device(where)

    def finish(self) -> None:
        getattr(torch, self.device.type).synchronize(self.device)

    @contextlib.contextmanager
    def measure(self, name: str) -> Iterator[None]:
        self.finish()
        before = self.teletensor.stats(self.device) if self.teletensor else None
        start = time.perf_counter()
        yield
        self.figures[name] = {"seconds": time.perf_counter() - start}
        if before:
            self.figures[name] |= dataclasses.asdict(self.teletensor.stats(self.device) - before)

    @contextlib.contextmanager
    def measure_client(self) -> Iterator[None]:
        """This thread's time in the device, less its waits, and the others' processor time."""
        if not self.teletensor:
            yield
            return
        extension = self.teletensor._C
        extension.set_stopwatch(True)
        inside, others = extension.stopwatch_ns(), time.process_time() - time.thread_time()
        yield
        extension.set_stopwatch(False)
        self.figures["client"] = {
            "the program's thread": (extension.stopwatch_ns() - inside) / 1e9,
            "the connection's thread": time.process_time() - time.thread_time() - others,
        }


Trial = Callable[[], object]
"""Returns a result, which must be the figure "expected", or else the native side's."""


def chain(meter: Meter, ops: int) -> Trial:
    start = torch.linspace(0, 9, 16).view(4, 4).to(meter.device)
    workloads.chain(start, 4)

    def trial() -> object:
        with meter.measure("all"):
            end = workloads.chain(start, ops).cpu()
        return end.flatten().tolist()

    return trial


def train(meter: Meter, steps: int) -> Trial:
    return _train(meter, steps, workloads.small_gpt(width=384, layers=6), workloads.BATCH_SHAPE)


def train_narrow(meter: Meter, steps: int) -> Trial:
    return _train(meter, steps, workloads.small_gpt(width=32, layers=12), (2, 8))


def _train(meter: Meter, steps: int, model: Any, batch_shape: tuple[int, int]) -> Trial:
    """It keeps each step's loss, as a script does for its log, and reads only the last."""
    model.to(meter.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = np.random.default_rng(0)
    losses = []

    def step() -> None:
        batch = torch.from_numpy(batches.integers(0, 512, batch_shape)).to(meter.device)
        losses.append(workloads.train_step(model, optimizer, batch).detach())

    def trial() -> object:
        with meter.measure("all"), meter.measure_client():
            for _ in range(steps):
                step()
            loss = losses[-1].item()
        return [loss]

    return trial


def generate(meter: Meter, tokens: int) -> Trial:
    # distilgpt2's shape with random weights: the same work, and no download.
    model = workloads.small_gpt(width=768, layers=6, words=50257, head_width=64, positions=1024)
    return _generate(meter, tokens, model)


def generate_narrow(meter: Meter, tokens: int) -> Trial:
    return _generate(meter, tokens, workloads.small_llama())


def _generate(meter: Meter, tokens: int, model: Any) -> Trial:
    lengths = iter(range(16, 1024 - tokens, tokens))
    model.to(meter.device)

    def trial() -> object:
        # Each prompt is longer than any text so far, so every token brings new shapes.
        prompt = torch.arange(next(lengths))[None] % model.config.vocab_size
        with meter.measure("all"):
            text = workloads.generate(model, prompt, tokens).cpu()
        return text[0].tolist()

    return trial


def classify(meter: Meter, images: int) -> Trial:
    return _classify(meter, images, itertools.repeat((64, 64)))


def classify_any_size(meter: Meter, images: int) -> Trial:
    return _classify(meter, images, itertools.product(range(48, 96), range(48, 80)))


def _classify(meter: Meter, images: int, sizes: Iterator[tuple[int, int]]) -> Trial:
    model = workloads.small_resnet().to(meter.device).eval()

    def trial() -> object:
        batches = [torch.ones(1, 3, *next(sizes)) for _ in range(images)]
        with meter.measure("all"), torch.no_grad():
            scores = [model(each.to(meter.device)).logits.cpu() for each in batches]
        return [each.abs().sum().item() for each in scores]

    return trial


def lstm(meter: Meter, passes: int) -> Trial:
    """Forward and backward through two layers and 100 steps, with a wait after each pass."""
    torch.manual_seed(0)
    network: Any = torch.nn.LSTM(32, 32, 2).to(meter.device)
    sequence = torch.linspace(-1, 1, 100 * 8 * 32).view(100, 8, 32).to(meter.device)

    def one_pass() -> float:
        network.zero_grad()
        network(sequence)[0].sum().backward()
        return float(network.weight_ih_l0.grad.norm())

    def trial() -> object:
        with meter.measure("all"):
            return [one_pass() for _ in range(passes)]

    return trial


def item(meter: Meter, reads: int) -> Trial:
    value = torch.ones((), device=meter.device)  # A float, which only a server can answer for.
    meter.figures["expected"] = [reads]

    def trial() -> object:
        with meter.measure("all"):
            total = sum(value.item() for _ in range(reads))
        return [total]

    return trial


def transfer(meter: Meter, size_bytes: int) -> Trial:
    """As in the raw TLS baseline, both ends of a copy exist and have been touched."""
    source = torch.arange(size_bytes // 8)
    target = torch.zeros_like(source)
    remote = torch.zeros(len(source), dtype=source.dtype, device=meter.device)
    meter.figures["expected"] = [True]

    def trial() -> object:
        source.add_(1)
        with meter.measure("upload"):
            remote.copy_(source)
            meter.finish()
        with meter.measure("download"):
            target.copy_(remote)
        return [torch.equal(source, target)]

    return trial


def tensors(meter: Meter, count: int) -> Trial:
    """Makes that many, holds them all, and frees them."""
    one = torch.ones(16, device=meter.device) + 0
    meter.figures["expected"] = [count]

    def trial() -> object:
        with meter.measure("all"):
            held = [one + number for number in range(count)]
            last = held[-1][0].item()
            del held
            meter.finish()
        return [last]

    return trial


def there_and_back(meter: Meter, size_bytes: int) -> Trial:
    """Unlike `transfer`, it makes the copies that it fills."""
    source = torch.arange(size_bytes // 8)
    meter.figures["expected"] = [True]

    def trial() -> object:
        with meter.measure("all"):
            back = source.to(meter.device).cpu()
        return [torch.equal(source, back)]

    return trial


def main() -> None:
    name, size, where = sys.argv[1:]
    torch.set_num_threads(1)
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    meter = Meter(where)
    module, _, function = name.rpartition(".")
    trial = getattr(importlib.import_module(module or "__main__"), function)(meter, int(size))
    meter.finish()
    print("ready", flush=True)
    for _ in sys.stdin:
        result = trial()
        assert meter.teletensor or "teletensor" not in sys.modules
        print(json.dumps({**meter.figures, "result": result}), flush=True)


if __name__ == "__main__":
    main()
