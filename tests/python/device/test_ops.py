"""Ops give what PyTorch gives on the CPU."""

import io
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import teletensor
from harness import ON_GPU, cost_of

NAN = float("nan")


def to_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), tree)


def grid(*shape, device):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape).to(device)


def update_transposed_view(d):
    base = grid(3, 4, device=d)
    base.t().addcdiv_(grid(4, 3, device=d), torch.full((4, 3), 2.0, device=d), value=-0.1)
    return base


def backward_through_empty(d):
    x = torch.zeros(2, 0, device=d, requires_grad=True)
    (x * 2).sum().backward()
    return x.grad


def assign_through_mask(d):
    x = grid(4, 4, device=d)
    x[x > 0] = 7
    x[torch.tensor([0, 2]), 1] = torch.tensor([5.0, 6.0], device=d)
    return x


def out_in_part_of_a_base(d):
    base = torch.zeros(3, 4, device=d)
    torch.mm(grid(4, 2, device=d), grid(2, 2, device=d), out=base[1:].t())
    return base


def grow_in_place(d):
    return torch.arange(4.0, device=d).resize_(3, 4)[0]


PROGRAMS = {
    "cat_with_empty": lambda d: torch.cat([grid(2, 3, device=d), torch.zeros(2, 0, device=d)], 1),
    "broadcast_empty": lambda d: torch.zeros(2, 0, device=d) + torch.zeros(2, 1, device=d),
    "upload_empty": lambda d: torch.zeros(0, 3).to(d),
    "backward_through_empty": backward_through_empty,
    "sum_of_transpose": lambda d: torch.tensor([[1, 2, 3], [4, 5, 6]], device=d).t().sum(1),
    "max_of_nan": lambda d: torch.tensor([1, NAN, 3], device=d).max(),
    "argmax_of_nan": lambda d: torch.tensor([1, NAN, 3], device=d).argmax(),
    "relu_of_nan": lambda d: torch.tensor([NAN], device=d).relu(),
    "clamp_of_nan": lambda d: torch.tensor([NAN], device=d).clamp(0, 1),
    "update_transposed_view": update_transposed_view,
    "assign_through_mask": assign_through_mask,
    "nonzero": lambda d: (grid(3, 5, device=d) > 0).nonzero(),
    "mask_index": lambda d: grid(3, 5, device=d)[grid(3, 5, device=d) > 0.3],
    "unique": lambda d: torch.tensor([3, 1, 3, 2], device=d).unique(return_counts=True),
    "equal": lambda d: torch.equal(grid(3, device=d), grid(3, device=d)),
    "out_resized": lambda d: torch.add(grid(2, 3, device=d), 1, out=torch.empty(0, device=d)),
    "out_of_data_dependent_size": lambda d: torch.nonzero(
        grid(5, device=d), out=torch.empty(0, dtype=torch.long, device=d)
    ),
    "out_in_part_of_a_base": out_in_part_of_a_base,
    "grow_in_place": grow_in_place,
    "aranges_that_differ_in_value": lambda d: [torch.arange(0, n, 0.5, device=d) for n in (2, 3)],
    "wrapped_number_promotion": lambda d: grid(3, device=d).half() * 2.5,
    "cpu_scalar_tensor": lambda d: grid(3, device=d) * torch.tensor(2.0, dtype=torch.float64),
    "conjugate": lambda d: (
        torch.tensor([1 + 2j], device=d).conj(),
        (1j * grid(2, device=d))[1].conj().item(),
    ),
    "channels_last_convolution": lambda d: F.conv2d(
        grid(2, 3, 8, 8, device=d).contiguous(memory_format=torch.channels_last),
        grid(4, 3, 3, 3, device=d),
    ),
    "bfloat16_layer_norm": lambda d: F.layer_norm(grid(2, 8, device=d).bfloat16(), (8,)),
    "batch_norm_in_eval": lambda d: torch.nn.BatchNorm1d(3).to(d).eval()(grid(4, 3, device=d)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_the_cpu(device, name):
    expected = PROGRAMS[name]("cpu")
    for _ in range(2):  # The second run takes its plans from the cache.
        assert_close(to_cpu(PROGRAMS[name](device)), expected, equal_nan=True)


def test_ops_run_on_the_server_and_views_do_not(device):
    x = grid(4, 4, device=device)
    assert cost_of(device, lambda: x.t()[1:].unsqueeze(0).expand(2, 3, 4).detach()).ops == 0
    for action in (lambda: x @ x, lambda: F.layer_norm(x, (4,)), lambda: x.clone()):
        cost = cost_of(device, action)
        assert (cost.ops, cost.round_trips) == (1, 0)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, weight: F.layer_norm(x.half()[:0], (3,), weight, weight),
        lambda x, weight: F.binary_cross_entropy(x, weight.expand(2, 3), x.detach().double()),
    ],
)
def test_gradients_of_mixed_dtypes_are_the_kernels(device, program):
    def run(where):
        leaves = [
            torch.full(shape, 0.25, device=where).requires_grad_() for shape in ((2, 3), (3,))
        ]
        result = program(*leaves)
        return result, torch.autograd.grad(result.sum(), leaves)

    assert_close(run(device), run("cpu"), check_device=False)


def test_the_default_dtype_is_the_clients(device):
    numbers = torch.arange(3, device=device)
    torch.set_default_dtype(torch.float64)
    try:
        assert_close((numbers / 3).cpu(), torch.arange(3) / 3, rtol=0, atol=1e-15)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (numbers / 3).cpu().dtype == torch.float32


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x @ x,
        lambda x: x + x.t(),
        lambda x: x.sum(5),
        lambda x: torch.cat([x, x.t()]),
        lambda x: x.long().add_(0.5),
        lambda x: F.layer_norm(x, (7,)),
        lambda x: F.conv2d(x[None, None], x[None, None].repeat(1, 2, 1, 1)),
        lambda x: x.topk(9),
    ],
)
def test_shape_errors_raise_at_the_call_with_pytorchs_type(device, mistake):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        mistake(grid(2, 3, device="cpu"))
    with pytest.raises(expected.type):
        mistake(grid(2, 3, device=device))


def test_mixing_devices_is_refused(device):
    x = grid(3, device=device)
    for mistake in (lambda: x + x.cpu(), lambda: x.index_select(0, torch.tensor([0]))):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()


def test_tied_weights_stay_one_parameter(device):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = weight = model[0].weight
    model.to(device)
    assert model[0].weight is model[1].weight is weight
    assert weight.device == device
    assert model.cpu()[1].weight is weight


def test_tensors_cross_threads(device):
    made = [torch.full((8,), float(i), device=device) for i in range(4)]
    sums = {}

    def use(i):
        x = made[i]
        made[i] = None
        for _ in range(300):
            x = x + 1
        sums[i] = x.sum().item()

    threads = [threading.Thread(target=use, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {i: 8 * (i + 300) for i in range(4)}


def test_backward_on_a_thread_that_has_run_no_op(device):
    x = torch.ones(3, device=device, requires_grad=True)
    thread = threading.Thread(target=(x * 3).backward, args=(torch.ones(3, device=device),))
    thread.start()
    thread.join()
    assert x.grad.tolist() == [3, 3, 3]


def test_seeds_repeat_and_draws_differ(device):
    def draw():
        return torch.randn(10_000, device=device).cpu()

    torch.manual_seed(1)
    first, state, second = draw(), torch.remote.get_rng_state(device), draw()
    assert not torch.equal(first, second)
    assert abs(first.mean()) < 0.05
    assert abs(first.std() - 1) < 0.05
    torch.remote.set_rng_state(state, device)
    assert torch.equal(draw(), second)
    torch.manual_seed(1)
    assert torch.equal(draw(), first)
    own = torch.Generator(device).manual_seed(1)
    assert torch.equal(torch.randn(10_000, device=device, generator=own).cpu(), first)


def test_checkpointing_replays_dropout(device):
    def block(x):
        return F.scaled_dot_product_attention(x, x, F.dropout(x, 0.5), dropout_p=0.3)

    def gradient(run):
        torch.manual_seed(3)
        x = grid(2, 2, 8, 8, device=device).requires_grad_()
        run(x).square().sum().backward()
        return x.grad.cpu()

    def offloaded(x):
        with torch.autograd.graph.save_on_cpu():
            return block(x)

    plain = gradient(block)
    assert_close(gradient(lambda x: checkpoint(block, x, use_reentrant=False)), plain)
    assert_close(gradient(lambda x: checkpoint(block, x, use_reentrant=True)), plain)
    assert_close(gradient(offloaded), plain)


@pytest.mark.parametrize("form", ["plain", "causal", "mask", "bias", "grouped"])
def test_attention_is_one_op_each_way(device, form):
    def attend(d):
        torch.manual_seed(0)
        heads = 2 if form == "grouped" else 4
        inputs = [torch.randn(2, 6, h, 8).to(d).transpose(1, 2) for h in (4, heads, heads)]
        inputs += [torch.randn(6, 6).to(d)] if form == "bias" else []
        for tensor in inputs:
            tensor.requires_grad_()
        mask = [torch.ones(6, 6, dtype=torch.bool, device=d).triu()] if form == "mask" else []
        return inputs, lambda: F.scaled_dot_product_attention(
            *inputs, *mask, is_causal=form == "causal", enable_gqa=form == "grouped"
        )

    def results(d):
        inputs, run = attend(d)
        upstream = grid(2, 4, 6, 8, device=d)
        return run(), [torch.autograd.grad(run(), some, upstream) for some in (inputs, inputs[2])]

    assert_close(to_cpu(results(device)), results("cpu"), atol=1e-4, rtol=1e-4)
    if form != "mask":  # PyTorch first turns a mask into a bias.
        inputs, run = attend(device)
        ones = torch.ones(2, 4, 6, 8, device=device)
        assert cost_of(device, lambda: torch.autograd.grad(run(), inputs, ones)).ops == 2


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("foreach", [False, True])
def test_optimizers_match_the_cpu(device, optimizer, foreach):
    def train(d):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        steps = optimizer(model.to(d).parameters(), lr=0.01, foreach=foreach)
        for _ in range(5):
            steps.zero_grad()
            model(grid(6, 4, device=d)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            steps.step()
        return model.state_dict()

    assert_close(to_cpu(train(device)), train("cpu"))


def test_more_shapes_than_the_tables_hold(device):
    """A server holds 4,096 signatures, and the shape cache 16,384 plans at most."""
    ones = torch.ones(20_000, dtype=torch.int64, device=device)
    total = torch.zeros((), dtype=torch.int64, device=device)
    lengths = list(range(1, 20_001)) + random.Random(0).sample(range(1, 20_001), 500)
    cost = cost_of(device, lambda: [total.add_(ones[:n].sum(0)) for n in lengths])
    assert cost.round_trips == 0
    assert total.item() == sum(lengths)


@pytest.mark.parametrize("shape", [(), (3, 3), (7, 200), (50, 50, 50), (2000,)])
def test_printing_takes_one_round_trip(device, shape):
    local = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    remote = local.to(device)
    before = teletensor.stats(device)
    text = repr(remote)
    cost = teletensor.stats(device) - before
    assert "".join(text.split()) == "".join(f"{repr(local)[:-1]}, device='{device}')".split())
    assert cost.round_trips == 1
    assert cost.bytes_received < 4000


def test_memory_allocated_counts_storages(device):
    before = torch.remote.memory_allocated(device)
    x = torch.empty(1000, device=device)
    view, result = x[10:], x.double()
    assert torch.remote.memory_allocated(device) - before == 12_000
    del x, view, result
    assert torch.remote.memory_allocated(device) == before


def test_save_and_load(device):
    file = io.BytesIO()
    torch.save(grid(3, 4, device=device)[1:], file)
    file.seek(0)
    loaded = torch.load(file)
    assert loaded.device == device
    assert_close(loaded.cpu(), grid(3, 4, device="cpu")[1:])


def test_the_server_heeds_the_programs_wish_for_determinism(device):
    def put(x):
        return x.put_(torch.tensor([0, 0]).to(x.device), x[1:].clone()).cpu()

    x = torch.arange(3.0)
    torch.use_deterministic_algorithms(True)
    try:
        for place in ("cpu", device):
            with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
                put(x.to(place, copy=True))
    finally:
        torch.use_deterministic_algorithms(False)
    assert put(x.to(device))[0] in (1, 2)


def test_the_server_runs_only_the_attention_kernels_that_the_program_allows(device):
    # No fused kernel has float64 on a GPU, and the CPU has no cuDNN.
    x = torch.rand(1, 2, 8, 8, dtype=torch.float64)
    attend = torch.nn.functional.scaled_dot_product_attention
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        for place in ("cpu", device):
            with pytest.raises(RuntimeError, match=r"No (viable backend|available kernel)"):
                attend(*[x.to(place)] * 3).cpu()
    torch.testing.assert_close(attend(*[x.to(device)] * 3).cpu(), attend(x, x, x))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
@pytest.mark.parametrize("number", [0.1, 3, 2**40 + 1])
def test_foreach_arithmetic_with_a_number_rounds_as_pytorch_does(device, name, number):
    torch.manual_seed(0)
    update = getattr(torch, f"_foreach_{name}_")
    for dtype in (torch.float32, torch.float64):
        own = [torch.randn(()), torch.randn(5, 3, dtype=dtype).T]
        there = [each.to(device) for each in own]
        update(own, number)
        update(there, number)
        # A GPU multiplies by the reciprocal.
        tolerance = 1e-6 if ON_GPU else 0
        torch.testing.assert_close([each.cpu() for each in there], own, rtol=tolerance, atol=0)
