"""Recurrent networks, which a server runs whole, and their cells."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map_only

from harness import cost_of

NETWORKS = {
    "lstm": functools.partial(nn.LSTM, 4, 6, 2),
    "lstm with a projection": functools.partial(nn.LSTM, 4, 6, 2, proj_size=3, bidirectional=True),
    "gru": functools.partial(nn.GRU, 4, 6, 3, bidirectional=True, batch_first=True),
    "tanh": functools.partial(nn.RNN, 4, 6, 2, bias=False),
    "relu": functools.partial(nn.RNN, 4, 6, nonlinearity="relu"),
}
CELLS = {
    "lstm cell": functools.partial(nn.LSTMCell, 4, 6),
    "gru cell": functools.partial(nn.GRUCell, 4, 6),
    "lstm cell without biases": functools.partial(nn.LSTMCell, 4, 6, bias=False),
    "gru cell without biases": functools.partial(nn.GRUCell, 4, 6, bias=False),
}
MODULES = NETWORKS | CELLS


def floats(tree):
    return [t for t in tree_leaves(tree) if torch.is_tensor(t) and t.is_floating_point()]


def loss_of(outputs):
    return sum(each.sin().sum() for each in floats(outputs))


def expect_as_on_the_cpu(device, name, compute, dtype=torch.float64):
    torch.manual_seed(0)
    module = MODULES[name](dtype=dtype)
    x = torch.randn((5, 4) if name in CELLS else (5, 5, 4), dtype=dtype)
    expected, found = (
        compute(copy.deepcopy(module).to(place), x.to(place, copy=True).requires_grad_())
        for place in ("cpu", device)
    )
    assert floats(expected)
    found = tree_map_only(torch.Tensor, torch.Tensor.cpu, floats(found))
    torch.testing.assert_close(found, floats(expected), rtol=1e-3, atol=1e-4)


def with_gradients(outputs, module, x, **options):
    return outputs, torch.autograd.grad(loss_of(outputs), [x, *module.parameters()], **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_outputs_and_gradients_through_a_carried_state(device, name, dtype):
    def compute(module, x):
        first = module(x)
        return with_gradients(module(x, first if name in CELLS else first[1]), module, x)

    expect_as_on_the_cpu(device, name, compute, dtype)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_packed_sequence(device, name):
    def compute(module, x):
        packed = pack_padded_sequence(x, [2, 5, 1, 3, 3], enforce_sorted=False)
        return with_gradients(module(packed), module, x)

    expect_as_on_the_cpu(device, name, compute)


@pytest.mark.parametrize("name", MODULES)
def test_some_outputs_unused_some_weights_frozen_and_the_graph_kept(device, name):
    def compute(module, x):
        first, *others = module.parameters()
        first.requires_grad_(False)
        loss = floats(module(x.detach()))[-1].sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with torch.inference_mode():
            return module.eval()(x[0]), [each.grad for each in others]

    expect_as_on_the_cpu(device, name, compute)


@pytest.mark.parametrize("name", MODULES)
def test_a_gradient_of_a_gradient(device, name):
    def compute(module, x):
        return with_gradients(with_gradients(module(x), module, x, create_graph=True), module, x)

    expect_as_on_the_cpu(device, name, compute)


@pytest.mark.filterwarnings("ignore:.*(performance drop|torch.jit.script)")
@pytest.mark.parametrize("name", ["lstm", "gru", "lstm cell", "gru cell"])
def test_torch_func(device, name):
    def compute(module, x):
        def loss(x):
            return loss_of(module(x))

        return torch.func.grad(loss)(x), torch.func.jvp(loss, (x,), (x.detach().cos(),))

    expect_as_on_the_cpu(device, name, compute)


def test_dropout_falls_between_layers_and_follows_the_seed(device):
    network = nn.LSTM(4, 6, 2, dropout=0.5).to(device)
    x = torch.ones(5, 3, 4, device=device)

    def run(seed):
        torch.manual_seed(seed)
        output, (hidden, _) = network(x)
        return output.cpu(), hidden[0].cpu()

    assert torch.equal(run(0)[0], run(0)[0])
    assert not torch.equal(run(0)[0], run(1)[0])
    assert torch.equal(run(0)[1], run(1)[1])
    assert run(0)[0].ne(0).all()

    def all_dropped(module, x):
        module.dropout = 1.0
        return with_gradients(module(x), module, x)

    expect_as_on_the_cpu(device, "gru", all_dropped)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error(device):
    network = nn.GRU(4, 6).to(device)
    loss = network(torch.ones(5, 3, 4, device=device))[0].sum()
    with torch.no_grad():
        network.weight_hh_l0.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_hundred_steps_forward_and_back_are_a_few_ops_and_no_wait(device):
    network = nn.LSTM(8, 8, 2).to(device)
    x = torch.ones(100, 2, 8, device=device)
    cost = cost_of(device, lambda: network(x)[0].sum().backward())
    assert cost.ops < 10
    assert cost.round_trips == 0
