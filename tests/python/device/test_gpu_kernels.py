"""The ops that PyTorch has only for CUDA. A CPU server runs them too, so a program moves freely.

Each is compared with the ordinary ops that it stands for, on the CPU.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import workloads
from harness import cost_of


def expect_close(found, expected, **tolerances):
    torch.testing.assert_close([each.cpu() for each in found], list(expected), **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("affine", [True, False])
def test_rms_norm_is_one_op_each_way(device, dtype, affine):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 3, 4, 5, dtype=dtype)
    weights = [torch.randn(4, 5, dtype=dtype)] * affine

    def run(*leaves):
        output = functional.rms_norm(leaves[0], (4, 5), *leaves[1:])
        return output, *torch.autograd.grad(output, leaves, grads[output.device.type])

    grads = {"cpu": grad, "remote": grad.to(device)}
    moved = [each.to(device).requires_grad_() for each in (x, *weights)]
    expected = run(*(each.requires_grad_() for each in (x, *weights)))
    expect_close(run(*moved), expected, **({"rtol": 0.03, "atol": 0.03} if x.itemsize == 2 else {}))
    assert cost_of(device, lambda: run(*moved)).ops == 2


def test_the_parts_of_sync_batch_norm_make_the_batch_norm_of_all_ranks(device):
    torch.manual_seed(0)
    whole = nn.BatchNorm2d(3)
    nn.init.normal_(whole.weight)
    norm = copy.deepcopy(whole).to(device)
    x, grad = torch.randn(7, 3, 2, 2, requires_grad=True), torch.randn(7, 3, 2, 2)
    output = whole(x)
    output.backward(grad)
    parts, grads = (each.detach().to(device).split([2, 5]) for each in (x, grad))
    counts = torch.tensor([8, 20], dtype=torch.int32).to(device)
    found = []

    @torch.no_grad()
    def run():
        stats = zip(*(torch.batch_norm_stats(part, norm.eps) for part in parts), strict=True)
        running = (norm.running_mean, norm.running_var, norm.momentum, norm.eps)
        stats = torch.batch_norm_gather_stats_with_counts(
            parts[0], *map(torch.stack, stats), *running, counts.float()
        )
        outputs = [torch.batch_norm_elemt(p, norm.weight, norm.bias, *stats, 1e-5) for p in parts]
        pairs = [(*pair, *stats, norm.weight) for pair in zip(grads, parts, strict=True)]
        reduced = [torch.batch_norm_backward_reduce(*pair, True, True, True) for pair in pairs]
        sums = list(map(torch.add, *reduced))
        inputs = [torch.batch_norm_backward_elemt(*pair, *sums[:2], counts) for pair in pairs]
        found.extend([torch.cat(outputs), torch.cat(inputs), *sums[2:], *running[:2]])

    assert cost_of(device, run).round_trips == 0
    gradients = [x.grad, whole.weight.grad, whole.bias.grad]
    expect_close(found, [output, *gradients, whole.running_mean, whole.running_var])


def test_a_product_of_halves_comes_out_in_floats(device):
    torch.manual_seed(0)
    a, b = torch.randn(2, 1, 8, 8, dtype=torch.bfloat16)
    x, y, exact = a.to(device), b.to(device), a.float() @ b.float()
    wide = {"out_dtype": torch.float32}
    found = [
        torch.mm(x[0], y[0], **wide),
        torch.bmm(x, y, **wide),
        torch.addmm(x[0].float(), x[0], y[0], **wide, alpha=2),
        torch.baddbmm(x.float(), x, y, **wide, beta=3),
    ]
    expect_close(found, [exact[0], exact, a[0] + 2 * exact[0], 3 * a.float() + exact])


def test_resnet_takes_one_round_trip_at_each_new_size(device):
    torch.manual_seed(0)
    model = workloads.small_resnet().eval()
    moved = copy.deepcopy(model).to(device)
    for size in (40, 57, 64):
        image, found = torch.randn(1, 3, size, size + 3), []
        with torch.no_grad():
            cost = cost_of(device, lambda: found.append(moved(image.to(device))[0].cpu()))  # noqa: B023
            expect_close(found, model(image)[:1], rtol=1e-2, atol=1e-3)
        assert cost.round_trips == 1


def test_training_waits_for_no_shape(device):
    layers = [nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4), nn.LogSigmoid()]
    model = nn.Sequential(*layers).to(device)
    bags = [nn.EmbeddingBag(9, 4, mode=mode).to(device) for mode in ("sum", "mean", "max")]

    def train_at_new_sizes():
        for size in (3, 5, 11):
            model(torch.ones(size, 4, size, device=device)).sum().backward()
            for bag in bags:
                bag(torch.ones(size, size, dtype=torch.long, device=device)).sum().backward()

    assert cost_of(device, train_at_new_sizes).round_trips == 0
