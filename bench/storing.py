"""The store and parking, over a home link. As a script, it is one of the clients."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import teletensor
from caching import MODEL, weights_file
from rows import Row, compared
from sides import DEVICES, HOME, Bench, Figures, rerouted
from slow_link import SlowLink

PROMPT = "The quick brown fox"
HELD_BYTES = 3 << 30


class Meter:
    """A home link to a server, and the bytes that cross it."""

    def __init__(self, link: str) -> None:
        self.link = rerouted(link, self._relay)

    def _relay(self, port: int) -> int:
        self._slow = SlowLink(port, HOME.rtt_ms, HOME.mbit)
        return self._slow.port

    def measure(self, action: Callable[[], Figures]) -> Figures:
        before = self._slow.bytes_up + self._slow.bytes_down
        return action() | {"bytes": self._slow.bytes_up + self._slow.bytes_down - before}


def _client(role: str, *words: object, **variables: str) -> Figures:
    command = [sys.executable, __file__, role, *map(str, words)]
    output = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE)
    return dict(json.loads(output.stdout))


def _timed(action: Callable[[], object]) -> Figures:
    start = time.perf_counter()
    action()
    return {"seconds": time.perf_counter() - start}


def _next_token(model: Any) -> int:
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
    return int(model(**tokens.to(model.device)).logits[0, -1].argmax())


def _first_token(meter: Meter) -> Iterator[Row]:
    import transformers

    with tempfile.TemporaryDirectory() as cache:
        run = meter.measure(lambda: _client("first_token", meter.link, HF_HUB_CACHE=cache))
        fetched = sum(path.stat().st_size for path in Path(cache).glob("*/blobs/*"))
        if list(Path(cache).rglob("*.safetensors")):
            sys.exit("bench: the weights reached the laptop")
    if run["token"] != _next_token(transformers.AutoModelForCausalLM.from_pretrained(MODEL)):
        sys.exit("bench: the model from the hub gives another token")
    size = weights_file().stat().st_size
    yield Row(
        "first token: share of the model on the link", "", run["bytes"] / size, target="< 0.01"
    )
    yield Row("first token: the same for the laptop's own downloads", "", fetched / size)
    yield Row("first token: from `connect`", "s", run["seconds"])


def _trained_state(device: torch.device | str) -> dict[str, Any]:
    import transformers

    model: Any = transformers.AutoModelForCausalLM
    on_cpu = device == "cpu"
    model = (
        model.from_pretrained(MODEL)
        if on_cpu
        else teletensor.from_pretrained(model, MODEL, device=device)
    )
    optimizer, tokens = torch.optim.Adam(model.parameters()), torch.arange(8, device=device)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def _checkpoint(meter: Meter, folder: Path, rounds: int) -> Iterator[Row]:
    import safetensors.torch

    device, path = teletensor.connect(meter.link), folder / "baseline.safetensors"
    state, local = _trained_state(device), _trained_state("cpu")
    flat = {key: each for key, each in local["model"].items() if key != "lm_head.weight"}
    for index, moments in local["optimizer"]["state"].items():
        flat |= {f"{index}.{key}": each for key, each in moments.items()}
    size = sum(each.nbytes for each in flat.values())
    expected = state["model"]["lm_head.weight"].sum().item()

    def save() -> None:
        teletensor.save(state, "checkpoint")
        torch.accelerator.synchronize(device)

    def save_here() -> Figures:
        unflushed = _timed(lambda: safetensors.torch.save_file(flat, path))["seconds"]
        with path.open("rb") as file:
            flush = _timed(lambda: os.fsync(file.fileno()))["seconds"]
        return {"seconds": unflushed + flush, "unflushed": unflushed}

    saves = [(meter.measure(lambda: _timed(save)), save_here()) for _ in range(rounds + 1)][1:]
    loads = [
        (meter.measure(lambda: _client("load", meter.link)), _client("load_here", path))
        for _ in range(rounds)
    ]
    if any(ours["sum"] != expected for ours, _ in loads):
        sys.exit("bench: the checkpoint has changed")
    for name, runs in (("save", saves), ("load", loads)):
        share = max(ours["bytes"] for ours, _ in runs) / size
        yield Row(f"{name} with Adam: share of the bytes on the link", "", share, target="< 0.01")
        pairs = [(ours["seconds"], theirs["seconds"]) for ours, theirs in runs]
        yield compared(f"{name} with Adam: to safetensors on that disk", "s", pairs, "<= 1.5")
    pairs = [(ours["seconds"], theirs["unflushed"]) for ours, theirs in saves]
    yield compared("save with Adam: to safetensors with no fsync", "s", pairs)


def _second_epoch(meter: Meter) -> Iterator[Row]:
    device = teletensor.connect(meter.link)
    images = torch.randint(256, (10_000, 3, 32, 32), dtype=torch.uint8)
    teletensor.save({"images": images, "labels": torch.arange(len(images))}, "images", device)
    loader = teletensor.DataLoader("images", 128, shuffle=True, device=device)

    def epoch() -> Figures:
        return {"sum": torch.stack([batch["images"].sum() for batch in loader]).sum().item()}

    epoch()
    run = meter.measure(epoch)
    if run["sum"] != images.sum().item():
        sys.exit("bench: an epoch has other images")
    share = run["bytes"] / images.nbytes
    yield Row("second epoch: share of the images on the link", "", share, target="< 0.01")


def _write_here(path: Path) -> None:
    piece = os.urandom(1 << 20)
    with path.open("wb") as file:
        for _ in range(HELD_BYTES >> 20):
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def _takeover(server: teletensor.LocalServer, rounds: int) -> Iterator[Row]:
    """One user's client is killed. Another then asks for more memory than is free."""
    invite = ["teletensor", "invite", "other", f"--state={server.state}"]
    device = teletensor.connect(Meter(subprocess.check_output(invite, text=True).strip()).link)

    def take(size_bytes: int) -> None:
        torch.empty(size_bytes, dtype=torch.uint8, device=device)[:8].fill_(1).sum().item()

    pairs = []
    for _ in range(rounds):
        command = [sys.executable, __file__, "hold", server.link]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
            assert holder.stdout is not None
            holder.stdout.readline()
            holder.kill()
        wanted = torch.accelerator.get_memory_info(device)[0] + HELD_BYTES // 2
        ours = _timed(lambda: take(wanted))["seconds"]  # noqa: B023
        listing = subprocess.check_output(["teletensor", "sessions", server.link], text=True)
        (parked,) = (line.split()[0] for line in listing.splitlines() if "parked" in line)
        subprocess.check_output(["teletensor", "sessions", server.link, "--end", parked])
        pairs.append((ours, _timed(lambda: _write_here(server.state / "baseline"))["seconds"]))
        (server.state / "baseline").unlink()
    row = compared("another user's wait for a killed client's 3 GiB", "s", pairs)
    yield row
    extra = row.teletensor - (row.baseline or 0)
    yield Row("that, less the time to write as much", "s", extra, target="<= 5")


def store(bench: Bench) -> Iterator[Row]:
    with teletensor.local_server(DEVICES, park="1h") as server:
        yield from _takeover(server, min(bench.rounds, 3))
        meter = Meter(server.link)
        yield from _first_token(meter)
        yield from _checkpoint(meter, server.state, bench.rounds)
        yield from _second_epoch(meter)
        subprocess.check_output(["teletensor", "kick", "all", f"--state={server.state}"])


def main() -> None:
    role, place = sys.argv[1:]
    kept: dict[str, Any] = {}
    if role == "load_here":
        import safetensors.torch

        # The library only maps the file. Its tensors must be copied before they can be trained.
        tensors = safetensors.torch.load_file
        figures = _timed(lambda: kept.update({k: x.clone() for k, x in tensors(place).items()}))
    elif role == "load":
        device = teletensor.connect(place)
        figures = _timed(lambda: kept.update(teletensor.load("checkpoint", device)))
        figures["sum"] = kept["model"]["lm_head.weight"].sum().item()
    elif role == "first_token":
        from transformers import AutoModelForCausalLM

        start = time.perf_counter()
        model = teletensor.from_pretrained(
            AutoModelForCausalLM, MODEL, device=teletensor.connect(place)
        )
        figures = {"token": _next_token(model), "seconds": time.perf_counter() - start}
    else:
        held = torch.ones(HELD_BYTES, dtype=torch.uint8, device=teletensor.connect(place))
        print(held[0].item(), flush=True)
        time.sleep(600)
        return
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
