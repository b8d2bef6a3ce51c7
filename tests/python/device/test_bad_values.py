"""A bad index, target or probability is an ordinary failed op. CUDA's own kernels would assert.

The server checks these values itself on every device, so the checks that guard a GPU run here too.
"""

import pytest
import torch
from torch.nn import functional

from harness import cost_of


def longs(like, *values):
    return torch.tensor(values).to(like.device)


def bag(x, indices, offsets, **options):
    return functional.embedding_bag(longs(x, *indices), x, longs(x, *offsets), **options)


# Each takes a 3 x 4 tensor of numbers between 0 and 1, and a value. A good one comes first.
CASES = {
    "index": (lambda x, i: x[longs(x, 0, i)], -3, 3, -4),
    "index of two axes": (lambda x, i: x[longs(x, 0, 1), longs(x, 0, i)], 3, 4, -5),
    "index after a slice": (lambda x, i: x[:, longs(x, i).int()], 3, 4),
    "index_put_": (lambda x, i: x.index_put_((longs(x, 0, i),), x[1] + 1), 2, 3, 1 << 40),
    "index_put_ that adds": (lambda x, i: x.index_put_((longs(x, 0, i),), x[1] + 1, True), 0, -4),
    "index_select": (lambda x, i: x.index_select(0, longs(x, i)), 2, 3, -1),
    "index_add_": (lambda x, i: x.index_add_(0, longs(x, 0, i), x[:2] + 1), 0, 3, -1),
    "index_copy_": (lambda x, i: x.index_copy_(1, longs(x, 0, i), x[:, :2] + 1), 3, 4, -1),
    "index_fill_": (lambda x, i: x.index_fill_(1, longs(x, 0, i), 5), -4, 4, -5),
    "gather": (lambda x, i: x.gather(1, longs(x, [0, i])), 3, 4, -1),
    "scatter_": (lambda x, i: x.scatter_(1, longs(x, [0, i]), 5), 3, 4, -1),
    "scatter_add_": (lambda x, i: x.scatter_add_(0, longs(x, [0, i]), x + 1), 2, 3),
    "scatter_reduce_": (lambda x, i: x.scatter_reduce_(1, longs(x, [1, i]), x + 1, "amax"), 1, 9),
    "take": (lambda x, i: x.take(longs(x, i)), -12, 12, -13),
    "put_": (lambda x, i: x.put_(longs(x, 0, i), x[0, :2] + 1), 11, 12),
    "one_hot": (lambda x, i: functional.one_hot(longs(x, i), 4), 3, 4, -1),
    "embedding": (lambda x, i: functional.embedding(longs(x, 0, i), x), 2, 3, -1),
    "embedding with a norm": (
        lambda x, i: functional.embedding(longs(x, 0, i), x, None, 0.1),
        2,
        3,
    ),
    "embedding_bag": (lambda x, i: bag(x, [0, 1, i], [0, 2], mode="sum"), 2, 3, -1),
    "embedding_bag's first offset": (lambda x, i: bag(x, [0, 1, 2], [i, 2]), 0, 1),
    "embedding_bag's last offset": (lambda x, i: bag(x, [0, 1, 2], [0, i]), 3, 4),
    "cross_entropy": (lambda x, i: functional.cross_entropy(x, longs(x, 0, 3, i)), -100, 4, -1),
    "nll_loss of images": (
        lambda x, i: functional.nll_loss(x.view(1, 3, 2, 2), longs(x, [[0, 1], [2, i]])),
        *(2, 3),
    ),
    "multi_margin_loss": (lambda x, i: functional.multi_margin_loss(x, longs(x, 0, 1, i)), 3, 4),
    "multilabel_margin_loss": (
        lambda x, i: functional.multilabel_margin_loss(x[0], longs(x, 0, i, -1, 0)),
        *(3, 4),
    ),
    "binary_cross_entropy": (lambda x, i: functional.binary_cross_entropy(x + i, x), 0, 1, -1),
    "max_unpool": (
        lambda x, i: functional.max_unpool2d(x.view(1, 1, 3, 4)[..., :1, :1], longs(x, [[[i]]]), 2),
        *(3, 4),
    ),
    "masked_scatter_": (lambda x, i: x.masked_scatter_(x >= 0, x.new_ones(i)), 12, 11),
    "repeat_interleave": (
        lambda x, i: x.repeat_interleave(longs(x, 1, 2, i), 0, output_size=4),
        *(1, 2, 0),
    ),
    "multinomial": (lambda x, i: (x[0, :1] * i).multinomial(1), 1, 0, -1, torch.nan, torch.inf),
    "multinomial of many": (lambda x, i: (x[:, :1] * i).multinomial(5, True), 1, 0, -1, torch.nan),
    "bernoulli": (lambda x, i: torch.bernoulli(x * 0 + i), 1, 2, -1),
    "poisson": (lambda x, i: torch.poisson(x * i), 0, -1),
    "assertion": (lambda x, i: torch._assert_async(x[0, 0] * i) or x, 1, 0),
}


def table():
    return torch.arange(1, 13.0).view(3, 4) / 13


@pytest.mark.parametrize("name", CASES)
def test_the_cpus_error_is_raised_and_the_target_keeps_its_values(device, name):
    compute, good, *bad_ones = CASES[name]
    for bad in bad_ones:
        with pytest.raises((IndexError, RuntimeError)) as on_cpu:
            compute(table(), bad)
        x = table().to(device)
        result = compute(x, bad)
        with pytest.raises((IndexError, RuntimeError)) as raised:
            result.cpu()
        # The CPU has two kernels for index_add_, and each has its own type of error.
        assert raised.type is on_cpu.type or name == "index_add_"
        if name != "embedding with a norm":
            assert torch.equal(x.cpu(), table())
    torch.testing.assert_close(compute(table().to(device), good).cpu(), compute(table(), good))


@pytest.mark.parametrize("fault", ["token", "label"])
@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}], ids=str)
def test_a_model_comes_through_a_bad_batch_as_if_it_had_been_left_out(device, fault, options):
    def train(place, batches):
        torch.manual_seed(0)
        layers = [torch.nn.Embedding(10, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 10)]
        model = torch.nn.Sequential(*layers).to(place)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
        for tokens, labels in batches:
            optimizer.zero_grad()
            functional.cross_entropy(model(tokens.to(place)), labels.to(place)).backward()
            optimizer.step()
            if tokens is bad or labels is bad:
                with pytest.raises(IndexError, match=r"(?s)10.*skipped"):
                    torch.remote.synchronize(place)
        return [each.detach().cpu() for each in model.parameters()]

    good, bad = torch.tensor([1, 2, 3]), torch.tensor([1, 10, 3])
    spoilt = (bad, good) if fault == "token" else (good, bad)
    found = train(device, [(good, good), spoilt, (good, good)])
    torch.testing.assert_close(found, train("cpu", [(good, good)] * 2), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("position", [0, 62, 63, 64, 199])
def test_a_failure_among_many_checks_spoils_only_what_follows_from_it(device, position):
    x = torch.arange(200.0).to(device)
    indices = torch.arange(200).index_fill(0, torch.tensor(position), 200).to(device)
    picked = [x[index] + 1 for index in indices.split(1)]
    total = torch.zeros(1, device=device)
    for each in picked:
        total += each
    with pytest.raises(IndexError, match="index 200 is out of bounds"):
        torch.remote.synchronize(device)
    with pytest.raises(IndexError, match="earlier error"):
        picked.pop(position).cpu()
    others = [i + 1 for i in range(200) if i != position]
    assert torch.cat(picked).tolist() == others
    assert total.item() == sum(others[:position])


def test_indices_are_checked_again_once_they_have_changed(device):
    x, indices = table().to(device), torch.tensor([0, 2]).to(device)
    assert torch.equal(x[indices].cpu(), table()[[0, 2]])
    with pytest.raises(IndexError, match="size 2"):
        x[:2][indices].cpu()
    for change in (lambda: indices[1:].add_(1), lambda: indices.copy_(torch.tensor([0, 3]))):
        assert x[indices.fill_(2)].sum().item() > 0
        change()
        with pytest.raises(IndexError, match="index 3"):
            x[indices].cpu()


def test_no_check_costs_the_client_a_wait(device):
    x = table().to(device)
    cost = cost_of(
        device, lambda: [compute(x.clone(), good) for compute, good, *_ in CASES.values()]
    )
    assert cost.round_trips == 0
