"""Runs distilgpt2 on a remote device: moves it across, generates text, and fine-tunes it.

Uses the server in $TELETENSOR_SERVER, or else starts one on this machine.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import teletensor
from teletensor import remote

MODEL = "distilbert/distilgpt2"
PROMPT = "The best thing about a laptop is"
LESSON = PROMPT + " that it can borrow the GPU of another machine, and keep its own fans quiet."
STEPS = 8


class Ledger:
    """What each phase cost."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rows: list[tuple[str, float, teletensor.Stats]] = []

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        before, start = teletensor.stats(self.device), time.perf_counter()
        yield
        self.rows.append(
            (name, time.perf_counter() - start, teletensor.stats(self.device) - before)
        )

    def show(self) -> None:
        print(
            f"\n{'What crossed the wire':<22} seconds     ops  round trips   bytes sent  received"
        )
        for name, seconds, cost in self.rows:
            print(
                f"{name:<22} {seconds:7.2f} {cost.ops:7,} {cost.round_trips:12,} "
                f"{cost.bytes_sent:12,} {cost.bytes_received:9,}"
            )


def move(model: Any, device: torch.device) -> None:
    total = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    start = teletensor.stats(device).bytes_sent
    arrived = threading.Event()

    def show_progress() -> None:
        with tqdm(desc="Moving the model", total=total, unit="B", unit_scale=True) as bar:
            done = False
            while not done:
                done = arrived.wait(0.1)
                bar.update(min(teletensor.stats(device).bytes_sent - start, total) - bar.n)

    progress = threading.Thread(target=show_progress)
    progress.start()
    try:
        model.to(device)
        remote.synchronize(device)
    finally:
        arrived.set()
        progress.join()


def generate(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    tokens = model.eval().generate(
        **prompt, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    return str(tokenizer.decode(tokens[0].cpu()))


def fine_tune(model: Any, tokenizer: Any) -> None:
    batch = tokenizer(LESSON, return_tensors="pt").input_ids.to(model.device)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    for step in range(1, STEPS + 1):
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"  step {step}: loss {loss.item():.3f}")


def demonstrate(device: torch.device) -> None:
    print(f"{device} is {remote.get_device_name(device)}. Loading {MODEL}.")
    logging.set_verbosity_error()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    torch.manual_seed(0)
    ledger = Ledger(device)
    with ledger.phase("move the model"):
        move(model, device)
    with ledger.phase("generate 16 tokens"):
        print(f"\nBefore: {generate(model, tokenizer)!r}\n")
    with ledger.phase(f"train {STEPS} steps"):
        fine_tune(model, tokenizer)
    with ledger.phase("generate again"):
        print(f"\nAfter:  {generate(model, tokenizer)!r}")
    ledger.show()


def main() -> None:
    with contextlib.ExitStack() as stack:
        link = os.environ.get("TELETENSOR_SERVER", "").strip()
        if not link:
            print("TELETENSOR_SERVER is not set, so the server runs on this machine.")
            link = stack.enter_context(teletensor.local_server("auto")).link
        demonstrate(teletensor.connect(link))


if __name__ == "__main__":
    try:
        main()
    except (teletensor.Error, OSError) as error:
        sys.exit(f"demo: {error}")
