#!/usr/bin/env python3
"""Tries teletensor on this machine's GPU, beside native PyTorch, within four minutes.

It needs a Python with torch and transformers. It installs the wheel that lies beside it into a
temporary folder, or with none takes the teletensor that is on the PATH. Each step is a process with
a time limit, and runs although an earlier one has failed. The report has each failure's log.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
STEP_SECONDS = 75
# However long a step takes, each later one keeps this much.
KEPT_SECONDS = 8
QUOTA_BYTES = 512 << 20


@dataclasses.dataclass
class Place:
    """What the steps share. They pass things on through files in the folder."""

    folder: Path
    on_gpu: bool

    @property
    def native_device(self) -> str:
        return "cuda:0" if self.on_gpu else "cpu"

    def teletensor(self, *words: str) -> str:
        command = ["teletensor", *words, f"--state={self.folder / 'state'}"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def connect(self, *limits: str) -> Any:
        """Each step has a user of its own."""
        import teletensor

        return teletensor.connect(self.teletensor("invite", f"step-{os.getpid()}", *limits))


def require(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(what)


# The workloads. Each runs on a native device and on a remote one. It returns its results on the
# CPU, and the seconds that it takes once it is warm.

Outcome = tuple[dict[str, Any], float]


def median_seconds(work: Callable[[], object]) -> float:
    """`work` must end by reading a result."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def make_gpt2(on_gpu: bool) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {} if on_gpu else {"n_embd": 96, "n_layer": 4, "vocab_size": 2048}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **dropouts)
    return transformers.GPT2LMHeadModel(config)


def generation(device: Any, on_gpu: bool) -> Outcome:
    """The time is for one token."""
    import torch

    tokens = 32
    model = make_gpt2(on_gpu).to(device).eval()
    prompt = torch.arange(1, 17)[None].to(device)

    def generate() -> Any:
        mask = torch.ones_like(prompt)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(prompt, attention_mask=mask, pad_token_id=0, **lengths).cpu()

    with torch.no_grad():
        results = {"logits": model(prompt).logits.cpu(), "tokens": generate()}
    return results, median_seconds(generate) / tokens


def train(model: Any, find_loss: Callable[[], Any]) -> Outcome:
    """The time is for one step, in a loop that reads every fifth loss."""
    import torch

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)

    def five_steps() -> Any:
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            loss = find_loss()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).cpu()

    losses = five_steps()
    require(losses[-1] < losses[0], f"the loss has not fallen: {losses}")
    return {"losses": losses}, median_seconds(five_steps) / 5


def training(device: Any, on_gpu: bool) -> Outcome:
    import torch

    model = make_gpt2(on_gpu).to(device, torch.bfloat16)
    batch = torch.randint(0, 2048, (8, 512) if on_gpu else (2, 32)).to(device)
    return train(model, lambda: model(batch, labels=batch).loss)


def cnn(device: Any, on_gpu: bool) -> Outcome:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> Any:
        return nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1), nn.GroupNorm(4, outputs), nn.SiLU()),
        )

    torch.manual_seed(0)
    width, size = (64, 128) if on_gpu else (8, 32)
    model: Any = nn.Sequential(
        *(block(3, width), nn.MaxPool2d(2), block(width, 2 * width), block(2 * width, 4 * width)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10)),
    )
    model.to(device, memory_format=torch.channels_last)
    images = torch.randn(32, 3, size, size).to(device, memory_format=torch.channels_last)
    labels = torch.randint(0, 10, (32,)).to(device)
    with torch.no_grad():
        evaluated = model.eval()(images).cpu()
    results, seconds = train(model, lambda: nn.functional.cross_entropy(model(images), labels))
    return results | {"logits": evaluated}, seconds


def replayed(device: Any, step: Callable[[], Any]) -> Callable[[], Any]:
    """It runs the step once. On a server it then captures it, and elsewhere it stays eager."""
    import torch

    step()
    if torch.device(device).type != "remote":
        return step
    with vars(torch)["remote"].graph() as graph:
        result = step()
    return lambda: graph.replay() or result


def graph_step(device: Any, on_gpu: bool) -> Outcome:
    """A whole training step as a graph, beside native PyTorch's eager one."""
    import torch

    model = make_gpt2(on_gpu).to(device).train()
    batch = torch.randint(0, 2048, (2, 32)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, capturable=device != "cpu")

    def eager_step() -> Any:
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = replayed(device, eager_step)

    def four_steps() -> Any:
        return torch.stack([step().clone() for _ in range(4)]).cpu()

    return {"losses": four_steps()}, median_seconds(four_steps) / 4


def graph_token(device: Any, on_gpu: bool) -> Outcome:
    """Decoding as a graph that feeds itself, beside native PyTorch's eager loop."""
    import torch
    import transformers

    tokens = 32
    model = make_gpt2(on_gpu).to(device).eval().requires_grad_(False)
    cache: Any = transformers.StaticCache(model.config, tokens)
    places = torch.arange(tokens, device=device)
    position, token = torch.zeros(2, 1, 1, dtype=torch.long, device=device)

    def eager_step() -> Any:
        mask = (places <= position)[None, None]
        logits = model(token, attention_mask=mask, position_ids=position, past_key_values=cache)[0]
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    step = replayed(device, eager_step)

    def decode() -> Any:
        cache.reset()
        position.zero_()
        token.fill_(1)
        return torch.stack([step()[..., :64].clone() for _ in range(tokens)]).cpu()

    return {"logits": decode()}, median_seconds(decode) / tokens


def kernels(device: Any, on_gpu: bool) -> Outcome:
    """The ops that have other outputs on a GPU, or that need a library which is opened late."""
    import torch
    from torch import nn
    from torch.nn import functional
    from torch.utils._pytree import tree_leaves

    torch.manual_seed(0)
    half = torch.bfloat16
    rows = torch.randn(6, 16)
    bags = (torch.tensor([1, 2, 4, 5, 4, 3]), torch.tensor([0, 2, 2]))
    images = torch.randn(4, 8, 5, 5)
    cases: dict[str, tuple[Any, ...]] = {
        "lstm": (nn.LSTM(16, 8, 2, bidirectional=True), torch.randn(20, 3, 16)),
        "gru": (nn.GRU(16, 8, batch_first=True), torch.randn(3, 20, 16)),
        "lstm cell": (nn.LSTMCell(16, 8), rows),
        "gru cell": (nn.GRUCell(16, 8), rows),
        "rms norm": (nn.RMSNorm(16, dtype=half), rows.to(half)),
        "layer norm": (nn.LayerNorm(16, dtype=half), rows.to(half)),
        "batch norm": (nn.BatchNorm2d(8), images.to(half)),
        "frozen batch norm": (nn.BatchNorm2d(8).eval(), images),
        "instance norm": (nn.InstanceNorm2d(8, affine=True), images),
        "group norm": (nn.GroupNorm(2, 8, dtype=half), images.to(half)),
        "logsigmoid": (functional.logsigmoid, rows),
        **{f"{mode} bag": (nn.EmbeddingBag(6, 4, mode=mode), *bags) for mode in ("sum", "max")},
        "attention": (
            lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
            torch.randn(2, 4, 128, 64, dtype=half),
        ),
        "compiled at run time": (lambda x: x.sigmoid().erfinv().lgamma().prod(1), rows),
        "linear algebra": (lambda x: torch.linalg.cholesky(x @ x.T), rows),
        "fft": (lambda x: torch.fft.rfft(x).abs(), rows),
    }
    results = {}
    for name, (function, *inputs) in cases.items():
        print(name, flush=True)
        inputs = [each.to(device, copy=True) for each in inputs]
        leaves = [each.requires_grad_() for each in inputs if each.is_floating_point()]
        leaves += function.to(device).parameters() if isinstance(function, nn.Module) else []
        outputs = tree_leaves(function(*inputs))
        grads = torch.autograd.grad(sum(each.float().sin().sum() for each in outputs), leaves)
        results[name] = [each.detach().cpu() for each in (*outputs, *grads)]
    return results, 0


# With each, how far its two runs may be apart.
WORKLOADS: dict[Callable[[Any, bool], Outcome], float] = {
    generation: 1e-3,
    training: 3e-2,
    cnn: 2e-2,
    graph_step: 1e-2,
    graph_token: 1e-3,
    kernels: 3e-2,
}


# The steps. Each returns a line for the report, or raises.


def install(place: Place) -> str:
    wheels = sorted(HERE.glob("teletensor-*.whl"))
    if not wheels:
        return f"no wheel lies here, so this tries {shutil.which('teletensor')}"
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, f"--target={place.folder / 'packages'}", wheels[-1]], check=True)
    return wheels[-1].name


def doctor(place: Place) -> str:
    findings = subprocess.run(
        ["teletensor", "doctor", devices_flag(place), f"--state={place.folder / 'state'}"],
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    print(findings.stdout)
    require(findings.returncode == 0, "doctor has found a fault")
    require("seccomp" in findings.stdout, "the sandbox is off")
    return "\n".join(findings.stdout.splitlines())


def devices_flag(place: Place) -> str:
    return "--devices=cuda:all" if place.on_gpu else "--devices=cpu:2"


def serve(place: Place) -> str:
    """The runner has started the server, and this waits for its link."""
    while "link follows" not in (log := (place.folder / "server.log").read_text()):
        require(not re.search("^teletensor: ", log, re.MULTILINE), "the server has not started")
        time.sleep(0.1)
    import torch

    start = time.perf_counter()
    require(torch.ones(3, device=place.connect()).sum().item() == 3, "1 + 1 + 1 is not 3")
    return f"a first result in {time.perf_counter() - start:.2f} s, with torch {torch.__version__}"


def native(place: Place) -> str:
    """It never imports teletensor."""
    import torch

    for workload in WORKLOADS:
        outcome = workload(place.native_device, place.on_gpu)
        torch.save(outcome, place.folder / f"{workload.__name__}.pt")
    return f"on {torch.cuda.get_device_name() if place.on_gpu else 'the CPU'}"


def beside_native(workload: Callable[[Any, bool], Outcome]) -> Callable[[Place], str]:
    def step(place: Place) -> str:
        import torch

        import teletensor

        device = place.connect()
        results, seconds = workload(device, place.on_gpu)
        print(f"{seconds * 1e3:.2f} ms, and {teletensor.stats(device)}")
        reference = place.folder / f"{workload.__name__}.pt"
        require(reference.exists(), "it has run, but native PyTorch has left no result to compare")
        expected, native_seconds = torch.load(reference)
        tolerance = WORKLOADS[workload]
        torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)
        if not seconds:
            return f"{len(results)} equal native's"
        return (
            f"equals native's; {seconds * 1e3:.2f} ms beside its {native_seconds * 1e3:.2f} ms, "
            f"which is {seconds / native_seconds:.2f} times that"
        )

    return step


def one_rank(place: Place) -> str:
    import torch
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    place.connect()
    device = torch.device("remote", rank % torch.accelerator.device_count())
    torch.accelerator.set_device_index(device)
    store = f"file://{place.folder / 'store'}"
    dist.init_process_group("teletensor", init_method=store, rank=rank, world_size=2)
    own = torch.full((1 << 20,), rank + 1.0, device=device)
    both = own.new_empty(2 << 20)
    dist.all_gather_into_tensor(both, own)
    require(both[:: 1 << 20].tolist() == [1, 2], "the all-gather is wrong")
    dist.reduce_scatter_tensor(own, both)
    require(own.eq(2 * (rank + 1)).all(), "the reduce-scatter is wrong")
    layer = torch.nn.Linear(4, 1, bias=False).to(device)
    parallel = torch.nn.parallel.DistributedDataParallel(layer)
    parallel(torch.full((1, 4), rank + 1.0, device=device)).sum().backward()
    require(layer.weight.grad.tolist() == [[1.5] * 4], "the gradients' mean is wrong")  # type: ignore[union-attr]
    dist.destroy_process_group()
    return ""


def ranks(place: Place) -> str:
    children = [
        subprocess.Popen(command_for("one_rank", place), env=os.environ | {"RANK": str(rank)})
        for rank in range(2)
    ]
    require([child.wait() for child in children] == [0, 0], "a rank has failed")
    return "all-gather, reduce-scatter and DDP's gradients are right"


def raises(kind: type[Exception], work: Callable[[], Any]) -> None:
    import torch

    try:
        work()
        torch.accelerator.synchronize()
    except kind as error:
        print(f"as it should: {error}")
    else:
        raise AssertionError(f"there was no {kind.__name__}")


def memory(place: Place) -> str:
    import torch

    from teletensor import remote

    device = place.connect(f"--memory={QUOTA_BYTES}B")
    kept = torch.arange(8.0, device=device)
    raises(torch.OutOfMemoryError, lambda: torch.ones(QUOTA_BYTES, device=device))
    if place.on_gpu:
        # Its result is small, but its kernel first makes the whole of its input.
        vast = kept[:1].expand(QUOTA_BYTES)
        raises(torch.OutOfMemoryError, vast.median)
    large = torch.ones(QUOTA_BYTES // 8, device=device)
    held = remote.memory_reserved()
    require(held >= large.nbytes, f"only {held} bytes are reserved")
    require(remote.mem_get_info()[0] <= QUOTA_BYTES - large.nbytes, "too much counts as free")
    del large
    require(remote.mem_get_info()[0] > QUOTA_BYTES * 0.9, "freed memory counts as used")
    remote.empty_cache()
    left = remote.memory_reserved()
    require(left < held / 2, f"{left} bytes are still reserved")
    require(kept.sum().item() == 28, "an older tensor has changed")
    unlimited = place.connect("--memory=none")
    raises(torch.OutOfMemoryError, lambda: torch.empty(1 << 48, device=unlimited)[:1].cpu())
    require(torch.ones(2, device=unlimited).sum().item() == 2, "the session can't go on")
    return f"it is an error, and empty_cache takes {held >> 20} MiB to {left >> 20}"


def require_lead(place: Place, device: Any, work: Callable[[], object]) -> None:
    """The worker must get through `work` while the GPU is still busy with what came before."""
    import torch

    import teletensor

    matrix = torch.eye(8192, device=device)
    seconds = median_seconds(lambda: (matrix @ matrix)[0, 0].item())
    work()  # A kernel's first launch may wait for the GPU.
    # It is one op, since a program is held back from queueing seconds of them.
    batch = matrix.expand(int(4 / seconds) + 1, -1, -1)
    matrix.addbmm(batch, batch)
    work()
    done = torch.accelerator.current_stream().record_event()
    sent = teletensor.stats(device).ops

    def ops_run() -> int:
        sessions = json.loads(place.teletensor("status", "--json"))["sessions"]
        return max(int(each["ops"]) for each in sessions if each["user"] == f"step-{os.getpid()}")

    while ops_run() < sent and not done.query():
        time.sleep(0.1)
    require(not done.query(), "the worker has waited for the GPU to check its indices")


def index(place: Place) -> str:
    import torch
    from torch.nn import functional

    device = place.connect()
    model = torch.nn.Sequential(torch.nn.Embedding(10, 8), torch.nn.Linear(8, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    good, bad = torch.tensor([[1, 2, 3], [1, 10, 3]]).to(device)

    def step(tokens: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        return loss

    first = step(good, good).item()
    before = [each.detach().cpu() for each in model.parameters()]
    target = torch.zeros(10, device=device)
    raises(IndexError, lambda: step(bad, good))
    raises(IndexError, lambda: step(good, bad))
    raises(IndexError, lambda: target[bad])
    raises(IndexError, lambda: target.index_put_((bad,), target[:3] + 1))
    raises(RuntimeError, lambda: target.gather(0, bad))
    raises(RuntimeError, lambda: target.scatter_(0, bad, 1.0))
    raises(RuntimeError, lambda: (target - 1).multinomial(2, replacement=True))
    require(not target.any(), "a failed op has changed its target")
    torch.testing.assert_close([each.cpu() for each in model.parameters()], before, rtol=0, atol=0)
    require(step(good, good).item() < first, "training does not go on")
    if not place.on_gpu:
        return "each is an ordinary error, and the model stays"

    def use_indices() -> None:
        target.clone().scatter_(0, good + 1, 1.0)[good + 2]
        functional.cross_entropy(model(good + 3), good + 4)

    require_lead(place, device, use_indices)
    return "each is an ordinary error, the model stays, and the worker keeps its lead"


def programs(place: Place) -> str:
    """From its second replay on, a GPU runs a program as CUDA graphs with single ops between."""
    import torch

    from teletensor import remote

    device = place.connect()
    table, place_in_it = torch.ones(6, 64, device=device), torch.zeros(1, device=device).long()

    def step() -> Any:
        row = table[place_in_it]
        for _ in range(4):
            row = torch.dropout((row @ table.T @ table).sin() + 1, 0.2, train=True).tanh()
        table.lerp_(row, 0.1)
        return place_in_it.add_(1)

    def six_steps(run: Callable[[], Any]) -> Any:
        torch.manual_seed(0)
        table.fill_(0.1)
        place_in_it.zero_()
        for _ in range(6):
            run()
        return table.cpu()

    expected = six_steps(step)
    with remote.graph() as graph:
        step()
    torch.testing.assert_close(six_steps(graph.replay), expected)
    raises(IndexError, lambda: graph.replay(times=3))
    torch.testing.assert_close(table.cpu(), expected)
    remote.empty_cache()
    torch.testing.assert_close(six_steps(graph.replay), expected)
    return "replays draw the numbers of their ops, and a bad index in one changes nothing"


def paced(place: Place) -> str:
    """`generate` runs past the end of its text, and must give what the stock loop gives."""
    import torch
    import transformers

    import teletensor
    from teletensor import remote
    from teletensor._pacing import switch

    device = place.connect()
    model = make_gpt2(place.on_gpu).to(device).eval()
    prompt = torch.arange(1, 17)[None].to(device)

    def generate(end: int, *, is_paced: bool) -> tuple[Any, Any]:
        switch.turn(on=is_paced)
        torch.manual_seed(1)
        before = teletensor.stats(device)
        # A second surplus step fails, since it embeds padding that the model lacks.
        ends = {"eos_token_id": end, "pad_token_id": 1 << 20, "max_new_tokens": 48}
        wanted = {"return_dict_in_generate": True, "output_scores": True}
        mask = torch.ones_like(prompt)
        result = model.generate(prompt, attention_mask=mask, do_sample=True, **ends, **wanted)
        cache = [(layer.keys, layer.values) for layer in result.past_key_values.layers]
        seen = (result.sequences, result.scores, cache, remote.get_rng_state(device))
        return teletensor.to_cpu(seen), teletensor.stats(device) - before

    end = int(generate(0, is_paced=False)[0][0][0, -16])
    expected, stock = generate(end, is_paced=False)
    for _ in range(3):
        actual, cost = generate(end, is_paced=True)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    if not switch.knows("transformers"):
        return f"transformers {transformers.__version__} is not paced, and its stock loop runs"
    return f"equals the stock loop's, with {cost.round_trips} waits for its {stock.round_trips}"


def own_gpu(place: Place) -> str:
    import torch

    remote = torch.ones(3, device=place.connect(), requires_grad=True)
    local = torch.ones(3, device=place.native_device, requires_grad=True)
    for leaf in (local, remote):
        (grad,) = torch.autograd.grad((leaf * leaf + leaf).sum(), leaf)
        require(grad.tolist() == [3, 3, 3], f"the gradient on {leaf.device} is {grad}")
    return f"a backward pass runs on {local.device} beside one on {remote.device}"


def conformance(place: Place) -> str:
    """A fifth of the C++ library's cases, in the process itself and through a server."""
    program = place.folder / "packages/teletensor/bin/conformance-tests"
    if not program.exists():
        program = Path(str(shutil.which("teletensor"))).parents[1] / "tests/conformance-tests"
    import torch

    packages = Path(torch.__file__).parents[1]
    folders = [packages / "torch/lib", *packages.glob("nvidia/*/lib")]
    libraries = ":".join([*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")])
    report = place.folder / "conformance.json"
    tests = "*_on_Cuda:*_on_RemoteCuda" if place.on_gpu else "*_on_Host:*_on_Remote"
    subprocess.run(
        [program, "--gtest_brief=1", f"--gtest_filter={tests}", f"--gtest_output=json:{report}"],
        env=os.environ
        | {"LD_LIBRARY_PATH": libraries, "GTEST_TOTAL_SHARDS": "5", "GTEST_SHARD_INDEX": "0"},
        check=True,
    )
    suites = json.loads(report.read_text())["testsuites"]
    outcomes = [test["result"] for suite in suites for test in suite["testsuite"]]
    require(outcomes.count("COMPLETED") >= 50, f"only these have run: {outcomes}")
    return f"{outcomes.count('COMPLETED')} cases equal ATen's"


STEPS: dict[str, Callable[[Place], str]] = {
    **{step.__name__: step for step in (install, doctor, serve, native)},
    **{workload.__name__: beside_native(workload) for workload in WORKLOADS},
    **{
        step.__name__: step
        for step in (ranks, memory, index, programs, paced, own_gpu, conformance)
    },
}


# The runner.


def command_for(step: str, place: Place) -> list[str]:
    flags = [f"--step={step}", f"--folder={place.folder}", *([] if place.on_gpu else ["--cpu"])]
    return [sys.executable, "-u", "-X", "faulthandler", __file__, *flags]


@contextlib.contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """It ends with all that it has started."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_step(name: str, place: Place, limit: float) -> tuple[bool, str, str]:
    """Whether it has passed, its line, and its log."""
    log = place.folder / f"{name}.log"
    with running(command_for(name, place), log) as process:
        try:
            status = process.wait(limit)
            line = f"it has ended with status {status}"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)  # Python then says where it is.
            time.sleep(0.3)
            status, line = 1, f"it has run out of its {limit:.0f} s"
    if status == 0:
        line = (place.folder / f"{name}.line").read_text()
    return status == 0, line, log.read_text(errors="replace")


def run_all(names: list[str], place: Place, seconds: float, report: Path) -> bool:
    started = time.monotonic()
    lines: list[str] = []
    logs: list[str] = []

    def tell(line: str) -> None:
        print(line, flush=True)
        lines.append(line)
        report.write_text("\n".join([*lines, *logs, ""]))

    packages = place.folder / "packages"
    for variable, folder in (("PATH", packages / "bin"), ("PYTHONPATH", packages)):
        os.environ[variable] = ":".join(filter(None, [str(folder), os.environ.get(variable)]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    server_log = place.folder / "server.log"
    failed = 0
    with contextlib.ExitStack() as servers:
        for position, name in enumerate(names):
            begun = time.monotonic()
            if name == "serve":
                flags = f"--listen=127.0.0.1:0 --cache=off {devices_flag(place)}"
                script = f'exec teletensor serve {flags} --state="$0" > /dev/null'
                command = ["sh", "-c", script, str(place.folder / "state")]
                servers.enter_context(running(command, server_log))
            left = started + seconds - begun - KEPT_SECONDS * (len(names) - position - 1)
            passed, line, log = run_step(name, place, max(min(STEP_SECONDS, left - 1), 1))
            if not passed:
                failed += 1
                logs.append(f"\n==== {name} ====\n{log}")
            head = f"{'ok' if passed else 'FAILED':7} {name:12} {time.monotonic() - begun:5.1f} s  "
            tell(head + line.replace("\n", "\n" + " " * len(head)))
    if failed and server_log.exists():
        logs.append(f"\n==== the server ====\n{server_log.read_text(errors='replace')}")
    tell(f"{len(names) - failed} passed, {failed} failed, in {time.monotonic() - started:.0f} s")
    print(f"The report is in {report}")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"only these of {', '.join(STEPS)}"
    )
    parser.add_argument("--cpu", action="store_true", help="use the CPU in place of a GPU")
    parser.add_argument("--report", type=Path, default=Path("report.txt"), help="[%(default)s]")
    parser.add_argument("--seconds", type=float, default=240, help="for all steps [%(default)s]")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step = (STEPS | {"one_rank": one_rank})[options.step]
        line = step(Place(options.folder, not options.cpu))
        (options.folder / f"{options.step}.line").write_text(line)
        return 0
    chosen = set(options.steps or STEPS)
    if unknown := chosen - STEPS.keys():
        parser.error(f"there is no step {min(unknown)!r}; there are {', '.join(STEPS)}")
    chosen |= {"install", "serve"} | (
        {"native"} if chosen & {w.__name__ for w in WORKLOADS} else set()
    )
    with tempfile.TemporaryDirectory(prefix="teletensor-smoke-") as folder:
        # A worker that takes a uid of its own must still reach the installed libraries.
        Path(folder).chmod(0o755)
        names = [name for name in STEPS if name in chosen]
        place = Place(Path(folder), not options.cpu)
        return 0 if run_all(names, place, options.seconds, options.report.resolve()) else 1


if __name__ == "__main__":
    sys.exit(main())
