"""The C++ library's sharded experts on four servers, beside PyTorch on one CPU."""

import contextlib
import itertools
import os
import random
import re
import subprocess
import time

import pytest
import torch

import teletensor
from conftest import DEVICES
from harness import BUILD, run_program

PROBE = BUILD / "tests/experts-probe"
EXPERTS, HIDDEN, INNER, LORA_RANK, ALPHA = 5, 12, 20, 3, 6
SHAPES = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}


@pytest.fixture(scope="module")
def links():
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(teletensor.local_server(DEVICES, threads=1)).link for _ in range(4)
        ]


def token_by_token(weights, x):
    def project(name, expert, row):
        y = weights[f"{name}.weight"][expert] @ row
        if f"{name}.lora_A" in weights:
            low = weights[f"{name}.lora_A"][expert] @ row
            y = y + weights[f"{name}.lora_B"][expert] @ low * (ALPHA / LORA_RANK)
        return y

    shares, chosen = (x @ weights["router"].T).softmax(1).topk(2)
    shares = shares / shares.sum(1, keepdim=True)
    y = torch.zeros_like(x)
    for token, choice in itertools.product(range(len(x)), range(2)):
        expert, row = chosen[token, choice], x[token]
        inner = torch.nn.functional.silu(project("gate", expert, row)) * project("up", expert, row)
        y[token] += shares[token, choice] * project("down", expert, inner)
    return y, chosen


@pytest.mark.parametrize("adapted", [False, True], ids=["dense", "lora"])
@pytest.mark.parametrize(
    ("ownership", "tokens", "unused"),
    [
        pytest.param([0, 2, 5], [9, 20, 5, 14], [], id="uneven"),
        pytest.param([0, 2, 5], [9, 20, 5, 14], [3], id="an expert gets no tokens"),
        pytest.param([0, 2, 5], [9, 20, 5, 14], [0, 1], id="an owner gets no tokens"),
        pytest.param([0, 2, 5], [0, 0, 30, 0], [], id="three ranks have no tokens"),
        pytest.param([0, 0, 5], [9, 20, 5, 14], [], id="an owner has no experts"),
    ],
)
def test_a_2_by_2_layer_matches_pytorch(links, ownership, tokens, unused, adapted, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    torch.manual_seed(0)
    weights = {"router": torch.randn(EXPERTS, HIDDEN) / 3}
    weights["router"][unused, 0] = -50
    for name, (outputs, inputs) in SHAPES.items():
        weights[f"{name}.weight"] = torch.randn(EXPERTS, outputs, inputs) / 4
        if adapted:
            weights[f"{name}.lora_A"] = torch.randn(EXPERTS, LORA_RANK, inputs) / 4
            weights[f"{name}.lora_B"] = torch.randn(EXPERTS, outputs, LORA_RANK) / 4
    x = torch.randn(sum(tokens), HIDDEN)
    x[:, 0] = 1
    given = {f"x{rank}": part.clone() for rank, part in enumerate(x.split(tokens))}
    safetensors.save_file(weights | given | {"ownership": torch.tensor(ownership)}, tmp_path / "in")
    run_program(PROBE, "layer", tmp_path, *links)
    ranks = [safetensors.load_file(tmp_path / str(rank)) for rank in range(4)]

    exact = {name: value.double().requires_grad_() for name, value in weights.items()}
    x = x.double().requires_grad_()
    y, chosen = token_by_token(exact, x)
    assert sorted(set(range(EXPERTS)) - set(chosen.flatten().tolist())) == unused
    y.square().sum().backward()

    def check(name, holders, expected):
        found = torch.cat([rank[name].flatten() for rank in holders])
        # What is left over is the padding of the shards.
        padding = len(found) - expected.numel()
        assert 0 <= padding < len(holders)
        expected = torch.nn.functional.pad(expected.detach().flatten(), (0, padding))
        scale = max([1, *expected.abs().tolist()])
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5 * scale)

    check("y", ranks, y)
    check("x", ranks, x.grad)
    check("router", ranks, exact["router"].grad)
    trained = {name for name in weights if ("lora" if adapted else "weight") in name}
    assert set(ranks[0]) == {"y", "x", "router", *trained}
    for name, owner in itertools.product(trained, range(2)):
        check(name, ranks[owner::2], exact[name].grad[ownership[owner] : ownership[owner + 1]])


def test_the_example_learns_and_resumes(links, tmp_path):
    def losses(*arguments):
        output = run_program(BUILD / "examples/moe_finetune", "--adapters", tmp_path, *arguments)
        return [float(loss) for loss in re.findall(r"loss ([\d.e-]+)", output)]

    first, second = losses(*links), losses()
    assert first[-1] < first[0] / 2
    assert second[-1] < second[0] < first[-1] * 1.1


def test_a_save_that_is_killed_leaves_a_whole_checkpoint(links, tmp_path):
    delays = random.Random(0)
    saved = None
    for _ in range(10):
        with subprocess.Popen(
            [PROBE, "keep-saving", tmp_path / "checkpoint"],
            env={**os.environ, "TELETENSOR_SERVER": links[0]},
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                if saved is not None:
                    lowest, highest = map(int, process.stdout.readline().split())
                    assert lowest == highest
                    assert lowest in (saved, saved + 1)
                assert process.stdout.readline() == "1\n"
                time.sleep(delays.uniform(0, 0.1))
            finally:
                process.kill()
            saved = int([1, *process.stdout.read().split()][-1])
