"""The smoke test's steps. Each returns a line for the report, or raises."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_smoke.extras import layouts, vision
from gpu_smoke.place import PACKAGE_ROOT, Place, gpu_kind, require
from gpu_smoke.storing import parking, store
from gpu_smoke.watching import figures, profiler
from gpu_smoke.workloads import WORKLOADS, Outcome, make_gpt2, median_seconds

QUOTA_BYTES = 512 << 20


def install(place: Place) -> str:
    wheels = sorted(PACKAGE_ROOT.parent.glob("teletensor-*.whl"))
    if not wheels:
        return f"no wheel lies here, so this tries {shutil.which('teletensor')}"
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, f"--target={place.folder / 'packages'}", wheels[-1]], check=True)
    return wheels[-1].name


def run_doctor(place: Place, devices_flag: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["teletensor", "doctor", devices_flag, f"--state={place.folder / 'state'}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def doctor(place: Place) -> str:
    findings = run_doctor(place, place.devices_flag)
    print(findings.stdout)
    require(findings.returncode == 0, "doctor has found a fault")
    require("seccomp" in findings.stdout, "the sandbox is off")
    return "\n".join(findings.stdout.splitlines())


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
        subprocess.Popen(place.command_for("one_rank"), env=os.environ | {"RANK": str(rank)})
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
    """From its second replay on, a GPU runs a program as its graphs with single ops between."""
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


def compiled(place: Place) -> str:
    """Without a compiler on this machine, it tries the programs that run in its stead."""
    import torch
    from torch import nn

    device = place.connect()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 50))
    tokens = torch.randint(0, 50, (64,))

    def find_loss(tokens: Any) -> Any:
        return nn.functional.cross_entropy(model(tokens), tokens)

    def outcome(function: Callable[[Any], Any], tokens: Any) -> Any:
        loss = function(tokens)
        return [each.cpu() for each in (loss, *torch.autograd.grad(loss, [*model.parameters()]))]

    expected = outcome(find_loss, tokens)
    model.to(device)
    tokens = tokens.to(device)
    fused = torch.compile(find_loss, fullgraph=True)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        torch.testing.assert_close(outcome(fused, tokens), expected, rtol=1e-3, atol=1e-4)
    raises(IndexError, lambda: fused(tokens + 50))
    torch.testing.assert_close(outcome(fused, tokens), expected, rtol=1e-3, atol=1e-4)
    refusals = [str(each.message) for each in told if "bring no speed" in str(each.message)]
    if not refusals:
        return "Inductor's code gives the CPU's gradients, and a bad index is an ordinary error"
    require(
        "graphs will run uncompiled" in run_doctor(place, place.devices_flag).stdout, refusals[0]
    )
    return f"programs give the CPU's gradients, but {refusals[0]}"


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


def run_conformance(place: Place, tests: str, shards: int) -> str:
    """It runs one in that many of the C++ library's cases."""
    program = place.folder / "packages/teletensor/bin/conformance-tests"
    if not program.exists():
        program = Path(str(shutil.which("teletensor"))).parents[1] / "tests/conformance-tests"
    import torch

    packages = Path(torch.__file__).parents[1]
    folders = [packages / "torch/lib", *packages.glob("nvidia/*/lib")]
    libraries = ":".join([*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")])
    report = place.folder / "conformance.json"
    shard = {"GTEST_TOTAL_SHARDS": str(shards), "GTEST_SHARD_INDEX": "0"}
    subprocess.run(
        [program, "--gtest_brief=1", f"--gtest_filter={tests}", f"--gtest_output=json:{report}"],
        env=os.environ | shard | {"LD_LIBRARY_PATH": libraries},
        check=True,
    )
    suites = json.loads(report.read_text())["testsuites"]
    outcomes = [test["result"] for suite in suites for test in suite["testsuite"]]
    require(outcomes.count("COMPLETED") >= 250 // shards, f"only these have run: {outcomes}")
    return f"{outcomes.count('COMPLETED')} cases equal ATen's"


def conformance(place: Place) -> str:
    """In the process itself, and through a server."""
    name = gpu_kind().title()
    tests = f"*_on_{name}:*_on_Remote{name}" if place.on_gpu else "*_on_Host:*_on_Remote"
    return run_conformance(place, tests, 5)


def wgpu(place: Place) -> str:
    """Many rented machines have CUDA, but no driver for Vulkan."""
    findings = run_doctor(place, "--devices=wgpu:0")
    print(findings.stdout)
    if lack := re.search("(WebGPU finds no adapter|wgpu needs Vulkan's loader).*", findings.stdout):
        return f"nothing has run, since {lack[0]}"
    require(findings.returncode == 0, "doctor has found a fault")
    adapter = re.findall("wgpu:0 is (.*)", findings.stdout)[0]
    return f"{run_conformance(place, '*_on_Wgpu:*_on_RemoteWgpu', 25)}, on {adapter}"


STEPS: dict[str, Callable[[Place], str]] = {
    **{step.__name__: step for step in (install, doctor, serve, native)},
    **{workload.__name__: beside_native(workload) for workload in WORKLOADS},
    **{step.__name__: step for step in (ranks, memory, index, programs, store, parking, paced)},
    **{step.__name__: step for step in (figures, profiler, layouts, vision)},
    **{step.__name__: step for step in (own_gpu, conformance, wgpu, compiled)},
}
