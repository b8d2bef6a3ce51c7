"""Real models, unchanged, against the CPU; and what they cost in round trips."""

import copy

import pytest
import torch
from torch.testing import assert_close

import teletensor
from harness import ON_GPU, cost_of
from workloads import generate, small_gpt, train_step

pytestmark = pytest.mark.usefixtures("known_values")
transformers = pytest.importorskip("transformers")  # A GPU machine may have only PyTorch.

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
TEXT = "A laptop can use another machine's GPU as if it were its own, which"


@pytest.fixture(params=[pytest.param("distilgpt2", marks=pytest.mark.pretrained), "small"])
def gpt(request):
    """A model and a prompt. The small one has random weights, for machines that are offline."""
    if request.param == "small":
        return small_gpt(), torch.arange(16)[None]
    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(name, **NO_DROPOUT), prompt


def test_greedy_tokens_equal_the_cpus(device, gpt):
    model, prompt = gpt
    expected = generate(model, prompt, 32)
    before = teletensor.stats(device)
    assert torch.equal(generate(model.to(device), prompt, 32).cpu(), expected)
    assert (teletensor.stats(device) - before).ops > 32 * 50


def test_a_token_of_the_stock_loop_waits_once(shared_server, gpt, monkeypatch):
    monkeypatch.setenv("TELETENSOR_PACING", "0")
    device = teletensor.connect(shared_server.link)
    model, prompt = gpt
    model.to(device)
    assert cost_of(device, lambda: generate(model, prompt, 12)).round_trips == 12


def test_adamw_losses_equal_the_cpus(device):
    def losses(model, batch):
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
        return [train_step(model, optimizer, batch).item() for _ in range(10)]

    model, prompt = small_gpt(), torch.arange(16)[None]
    remote = losses(copy.deepcopy(model).to(device), prompt.to(device))
    assert remote == pytest.approx(losses(model, prompt), abs=1e-3 if ON_GPU else 1e-4)
    assert remote[-1] < remote[0]


def test_a_steady_training_step_waits_only_for_its_loss(device):
    model = small_gpt().to(device).train()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        return train_step(model, optimizer, torch.randint(0, 100, (2, 16)).to(device))

    step()
    assert cost_of(device, step).round_trips == 0
    assert cost_of(device, lambda: step().item()).round_trips == 1


def resnet18():
    config = transformers.ResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10
    )
    inputs = {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.tensor([0, 3, 5, 9])}
    return transformers.ResNetForImageClassification(config), inputs


def bert():
    sizes = {"num_hidden_layers": 2, "vocab_size": 1000}
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    tokens = torch.randint(0, config.vocab_size, (2, 12))
    padding = torch.tensor([[1] * 12, [1] * 8 + [0] * 4])
    inputs = {"input_ids": tokens, "attention_mask": padding, "labels": tokens}
    return transformers.BertForMaskedLM(config), inputs


@pytest.mark.parametrize("build", [resnet18, bert])
@pytest.mark.parametrize("training", [True, False])
def test_forward_and_backward_match_the_cpu(device, build, training):
    def run(model, d):
        output = model.to(d).train(training)(**{k: v.to(d) for k, v in inputs.items()})
        output.loss.backward()
        gradients = {name: p.grad.cpu() for name, p in model.named_parameters()}
        return output.logits.cpu(), gradients, [buffer.cpu() for buffer in model.buffers()]

    torch.manual_seed(0)
    model, inputs = build()
    before = teletensor.stats(device)
    actual = run(copy.deepcopy(model), device)
    assert (teletensor.stats(device) - before).ops > 100
    tolerance = 5e-2 if ON_GPU else 1e-4  # cuDNN convolves in TF32.
    assert_close(actual, run(model, "cpu"), atol=tolerance, rtol=tolerance)
