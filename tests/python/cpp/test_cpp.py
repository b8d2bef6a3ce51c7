"""The C++ library, where the reference is a Python library."""

import os
import re
import signal
import subprocess

import pytest
import torch

from harness import BUILD, ROOT, run_program

PROBE = BUILD / "tests/probe"
PROMPT = [464, 1266, 1517, 546, 257, 13224, 318, 326]


@pytest.fixture(scope="module")
def distilgpt2():
    """The model, and the path of its weights."""
    import huggingface_hub
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    return model, huggingface_hub.hf_hub_download(name, "model.safetensors")


@pytest.fixture(scope="module")
def greedy_tokens(distilgpt2):
    tokens = list(PROMPT)
    with torch.no_grad():
        for _ in range(32):
            logits = distilgpt2[0](torch.tensor([tokens]), logits_to_keep=1).logits
            tokens.append(logits.argmax().item())
    return tokens


@pytest.mark.pretrained
@pytest.mark.parametrize("where", ["remote", "cpu", "libtorch", "wgpu"])
def test_gpt2_gives_the_tokens_of_transformers(distilgpt2, greedy_tokens, shared_server, where):
    _, weights = distilgpt2
    output = run_program(
        BUILD / "examples/gpt2", where, weights, 32, *PROMPT, link=shared_server.link
    )
    tokens, summary = output.splitlines()
    assert PROMPT + [int(token) for token in tokens.split()] == greedy_tokens
    assert summary.endswith(f"and {32 if where == 'remote' else 0} round trips")


@pytest.mark.pretrained
def test_a_captured_gpt2_gives_the_same_logits_from_its_file(distilgpt2, shared_server, tmp_path):
    from safetensors.torch import load_file, save_file

    model, weights = distilgpt2
    tokens = torch.tensor([PROMPT, PROMPT[::-1]])
    save_file({"tokens": tokens}, tmp_path / "tokens")
    run_program(PROBE, "capture", weights, tmp_path, link=shared_server.link)
    (tmp_path / "graph").unlink()
    logits = load_file(tmp_path / "logits")
    assert torch.equal(logits["captured"], logits["direct"])
    torch.testing.assert_close(
        logits["captured"], model(tokens).logits[:, -1], rtol=1e-5, atol=1e-3
    )


def test_safetensors_agree_with_their_own_library(shared_server, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    names = (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    )
    tensors = {name: torch.arange(15).view(3, 5).to(getattr(torch, name)) for name in names.split()}
    tensors |= {
        'é "x"\n': torch.tensor(1.5),
        "none": torch.zeros(0, 4),
        "long": torch.randn(5_000_001),
    }
    safetensors.save_file(tensors, tmp_path / "in", {"note": "naïve"})
    run_program(PROBE, "copy", tmp_path / "in", tmp_path / "out", link=shared_server.link)
    with safetensors.safe_open(tmp_path / "out", "pt") as copy:
        assert copy.metadata() == {"note": "naïve"}
        assert sorted(copy.keys()) == sorted(tensors)
        for name, tensor in tensors.items():
            assert copy.get_tensor(name).dtype == tensor.dtype
            assert torch.equal(copy.get_tensor(name), tensor)


def test_the_trained_classifier_works_in_pytorch(shared_server, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    output = run_program(
        BUILD / "examples/train", "remote", tmp_path / "weights", link=shared_server.link
    )
    assert int(re.search(r"(\d+) of 1000 new points are right, on remote:0", output)[1]) > 950
    sizes = {"first": (2, 64), "second": (64, 64), "last": (64, 3)}
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(*size) for name, size in sizes.items()})
    layers.load_state_dict(safetensors.load_file(tmp_path / "weights"))
    model = torch.nn.Sequential(
        layers.first, torch.nn.GELU(), layers.second, torch.nn.GELU(), layers.last
    )
    arms, radius = torch.arange(30) % 3, torch.linspace(0.2, 1, 30)
    points = torch.view_as_real(torch.polar(radius, arms * 2 * torch.pi / 3 + 5 * radius))
    assert torch.equal(model(points).argmax(1), arms)


@pytest.mark.parametrize("ending", [None, signal.SIGKILL])
def test_a_program_exits_cleanly_with_remote_tensors_alive(server, ending):
    environment = {**os.environ, "TELETENSOR_SERVER": server.link}
    with subprocess.Popen(
        [PROBE, "linger"], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as program:
        assert program.stdout.readline() == b"2\n"
        if ending:
            os.kill(server.pid, ending)
        program.stdin.close()
        assert program.wait(20) == 0


def test_a_tensor_past_4_gib_goes_up_and_down(spare_gibibytes, server):
    if spare_gibibytes < 11:
        pytest.skip("not enough memory")
    assert run_program(PROBE, "round-trip", (4 << 30) + 11, link=server.link) == "same"


def test_the_op_reference_is_current():
    assert run_program(BUILD / "tools/op-reference") == (ROOT / "docs/ops.md").read_text().strip()
