"""PyTorch's transforms over each op that the device treats specially, against the CPU."""

import copy
import io

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from harness import ON_GPU

pytestmark = pytest.mark.filterwarnings("ignore")


class Apply(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x) if self.layer is None else self.function(self.layer, x)


def first(layer):
    return Apply(lambda own, x: tree_leaves(own(x))[0], layer)


def attention(**options):
    return Apply(lambda x: functional.scaled_dot_product_attention(x, x * 2, x, **options))


# A maker of the module, and the shape of its input.
CASES = {
    "conv1d": (lambda: nn.Conv1d(2, 3, 2), (2, 2, 4)),
    "conv2d": (lambda: nn.Conv2d(2, 2, 2, groups=2), (1, 2, 3, 3)),
    "conv3d": (lambda: nn.Conv3d(1, 2, 2, padding="same"), (1, 1, 2, 2, 2)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 1, 2), (1, 2, 2, 2)),
    "attention": (attention, (1, 2, 3, 8)),
    "causal": (lambda: attention(is_causal=True), (1, 2, 3, 8)),
    "multi-head": (
        lambda: Apply(
            lambda own, x: own(x, x, x, need_weights=False)[0],
            nn.MultiheadAttention(4, 2, batch_first=True),
        ),
        (2, 3, 4),
    ),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True), (2, 3, 4)),
    "lstm": (lambda: first(nn.LSTM(3, 2, 2)), (3, 2, 3)),
    "gru": (lambda: first(nn.GRU(3, 2, bidirectional=True)), (3, 2, 3)),
    "rnn": (lambda: first(nn.RNN(3, 2)), (3, 2, 3)),
    "lstm cell": (lambda: first(nn.LSTMCell(3, 2)), (2, 3)),
    "gru cell": (lambda: nn.GRUCell(3, 2), (2, 3)),
    "batch norm": (lambda: nn.BatchNorm1d(3, track_running_stats=False), (4, 3)),
    "frozen batch norm": (lambda: nn.BatchNorm1d(3).eval(), (4, 3)),
    "instance norm": (lambda: nn.InstanceNorm1d(2, affine=True), (2, 2, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 3)),
    "layer norm": (lambda: nn.LayerNorm(4), (2, 4)),
    "rms norm": (lambda: nn.RMSNorm(4), (2, 4)),
    "log sigmoid": (nn.LogSigmoid, (2, 3)),
    "indexing": (lambda: Apply(lambda x: x[[1, 0, 1]].clone().t_()), (2, 3)),
    "copy": (lambda: Apply(lambda x: x.double().cpu().to(x)), (2, 3)),
}


def loss_of(module):
    return lambda x: module(x).sin().sum()


def gradients(run, module, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(run(x).sin().sum(), [x, *module.parameters()])


def traced(module, x):
    with torch.no_grad():
        graph = torch.jit.trace(module, x * 0 + 1, check_trace=False)
    torch.jit.save(graph, io.BytesIO())
    return graph(x), gradients(graph, graph, x)


def with_hooks(hooks):
    def run(module, x):
        with hooks():
            return gradients(module, module, x)

    return run


def with_tangent(module, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))))


def per_sample_gradients(module, x):
    def loss(weights, sample):
        return func.functional_call(module, weights, sample).sin().sum()

    weights = {name: each.detach() for name, each in module.named_parameters()}
    return func.vmap(func.grad(loss, (0, 1)), (None, 0))(weights, torch.stack([x, x.cos()]))


TRANSFORMS = {
    "trace": traced,
    "export": lambda module, x: torch.export.export(module, (x * 0,)).module()(x),
    "decompose": lambda module, x: (
        torch.export.export(module, (x * 0,)).run_decompositions().module()(x)
    ),
    "make_fx": lambda module, x: make_fx(func.grad(loss_of(module)))(x * 0 + 1)(x),
    "grad": lambda module, x: func.grad(loss_of(module))(x),
    "vmap": lambda module, x: func.vmap(module)(torch.stack([x, x.cos()])),
    "per-sample": per_sample_gradients,
    "jacrev": lambda module, x: func.jacrev(module)(x),
    "jvp": lambda module, x: func.jvp(module, (x,), (x.cos(),)),
    "forward AD": with_tangent,
    "functionalize": lambda module, x: func.functionalize(module)(x),
    "batched backward": lambda module, x: torch.autograd.functional.jacobian(
        module, x, vectorize=True
    ),
    "save on CPU": with_hooks(torch.autograd.graph.save_on_cpu),
    "cloning hooks": with_hooks(
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each)
    ),
    "checkpoint": lambda module, x: gradients(
        lambda y: checkpoint(module, y, use_reentrant=False), module, x
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_transform_gives_what_it_gives_on_the_cpu(device, case):
    make, shape = CASES[case]
    torch.manual_seed(0)
    module, x = make(), torch.randn(shape)
    failures, compared = [], 0
    for name, transform in TRANSFORMS.items():
        try:
            expected = transform(copy.deepcopy(module), x)
        except Exception:
            continue  # PyTorch has no rule for this one.
        compared += 1
        try:
            actual = transform(copy.deepcopy(module).to(device), x.to(device))
            tolerance = 1e-2 if ON_GPU else 1e-4
            torch.testing.assert_close(
                actual, expected, check_device=False, rtol=tolerance, atol=tolerance
            )
        except Exception as error:
            failures.append(f"{name}: {' '.join(repr(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert compared >= 8


@pytest.mark.parametrize("function", [torch.tril, torch.triu])
@pytest.mark.parametrize("same", [True, False])
def test_a_triangle_of_strided_batches_can_go_into_its_input_or_another(device, function, same):
    values = torch.arange(1.0, 73).view(2, 4, 3, 3)
    x = values.to(device, memory_format=torch.channels_last)
    out = x if same else torch.empty_like(x)
    assert torch.equal(function(x, out=out).cpu(), values * function(torch.ones(3, 3)))


def test_an_encoder_runs_under_autocast_and_on_a_padded_batch(device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=False)
    encoder = nn.TransformerEncoder(layer, 2, mask_check=False).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)[~padding]
        encoder.to(device)
        for is_on, tolerance in ((False, 1e-4), (True, 0.05)):
            with torch.autocast("remote", torch.bfloat16, is_on):
                actual = encoder(x.to(device), src_key_padding_mask=padding.to(device))
            torch.testing.assert_close(actual.cpu()[~padding], expected, rtol=0, atol=tolerance)
