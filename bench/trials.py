"""One side of a benchmark, in a process of its own: `trials.py WORKLOAD LINK_OR_DEVICE`.

It sets the workload up, then runs one trial for each line of input and answers with a line of JSON.
With a local device it is the native baseline, and never imports teletensor.
"""

import contextlib
import dataclasses
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import workloads

TRANSFER_BYTES = 1 << 30
TRAIN_STEPS = 2
READS = 2000


class Meter:
    """Measures named stretches of a trial, each until the device has finished it."""

    def __init__(self, link: str | None) -> None:
        self.figures: dict[str, Any] = {}
        self.device = torch.device("cpu")
        self.teletensor: Any = None
        if link is not None:
            import teletensor

            self.teletensor = teletensor
            self.device = teletensor.connect(link)

    def finish(self) -> None:
        if self.teletensor:
            self.teletensor.remote.synchronize(self.device)
        elif self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @contextlib.contextmanager
    def measure(self, name: str) -> Iterator[None]:
        self.finish()
        before = self.teletensor.stats(self.device) if self.teletensor else None
        start = time.perf_counter()
        yield
        # The wait below is the meter's, so it counts in time and bytes but not in round trips.
        waits = self.teletensor.stats(self.device) - before if before else None
        self.finish()
        self.figures[name] = {"seconds": time.perf_counter() - start}
        if waits:
            cost = dataclasses.asdict(self.teletensor.stats(self.device) - before)
            self.figures[name] |= cost | {"round_trips": waits.round_trips}


Trial = Callable[[], object]
"""Returns a result, which must be the same on both sides."""


def chain(meter: Meter) -> Trial:
    start = torch.linspace(0, 9, 16).view(4, 4).to(meter.device)

    def trial() -> object:
        with meter.measure("chain"):
            end = workloads.chain(start)
        return end.flatten().tolist()

    return trial


def train(meter: Meter) -> Trial:
    model = workloads.small_gpt(width=384, layers=6).to(meter.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        batch = torch.randint(0, 512, (4, 128)).to(meter.device)
        return workloads.train_step(model, optimizer, batch)

    def trial() -> object:
        with meter.measure("steps"):
            for _ in range(TRAIN_STEPS):
                step()
        with meter.measure("step and loss"):
            loss = step().item()
        return [loss]

    return trial


def generate(meter: Meter) -> Trial:
    import transformers

    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    # distilgpt2's shape with random weights: the same work, and no download.
    model = workloads.small_gpt(width=768, layers=6, words=50257, head_width=64, positions=1024)
    lengths = iter(range(16, 1024, workloads.TOKENS))
    meter.figures["readbacks"] = workloads.count_readbacks(
        lambda: workloads.generate(model, torch.arange(8)[None], workloads.TOKENS)
    )
    model.to(meter.device)

    def trial() -> object:
        # Each prompt is longer than any text so far, so every token brings new shapes.
        prompt = torch.arange(next(lengths))[None]
        with meter.measure("generate"):
            tokens = workloads.generate(model, prompt, workloads.TOKENS)
        return tokens[0].tolist()

    return trial


def item(meter: Meter) -> Trial:
    value = torch.ones((), device=meter.device)

    def trial() -> object:
        with meter.measure("item"):
            total = sum(value.item() for _ in range(READS))
        return [total]

    return trial


def memory_bytes(pid: int | str, field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def transfer(meter: Meter) -> Trial:
    """As in the raw TLS baseline, both ends of a copy exist and have been touched."""
    source = torch.arange(TRANSFER_BYTES // 8)
    target = torch.zeros_like(source)
    remote = torch.zeros_like(source, device=meter.device)
    meter.finish()
    processes = {"client": "self", "server": input()}
    resting = {side: memory_bytes(pid, "VmRSS") for side, pid in processes.items()}

    def trial() -> object:
        source.add_(1)
        with meter.measure("upload"):
            remote.copy_(source)
        with meter.measure("download"):
            target.copy_(remote)
        # The peak since the process began, so nothing that a first transfer sets up is missed.
        meter.figures["extra_bytes"] = {
            side: memory_bytes(pid, "VmHWM") - resting[side] for side, pid in processes.items()
        }
        return [torch.equal(source, target)]

    return trial


def main() -> None:
    name, where = sys.argv[1:]
    torch.set_num_threads(1)
    remote = where.startswith("teletensor://")
    meter = Meter(where if remote else None)
    if not remote:
        meter.device = torch.device(where)
    print("connected", flush=True)
    trial = {f.__name__: f for f in (chain, train, generate, item, transfer)}[name](meter)
    for _ in sys.stdin:
        result = trial()
        assert remote or "teletensor" not in sys.modules
        print(json.dumps({**meter.figures, "result": result}), flush=True)


if __name__ == "__main__":
    main()
