"""Jagged tensors, beside their rows as dense tensors on the CPU."""

import pytest
import torch
from torch.nn import functional

LENGTHS = (3, 1, 5)


def rows_of(*shape):
    torch.manual_seed(0)
    return [torch.randn(length, *shape, requires_grad=True) for length in LENGTHS]


def check(device, rows, on_jagged, on_row):
    """The results and the gradients."""
    jagged = torch.nested.as_nested_tensor([row.to(device) for row in rows], layout=torch.jagged)
    outcomes = []
    for results in (on_jagged(jagged).unbind(), [on_row(row) for row in rows]):
        results = [each.cpu() for each in results]
        loss = sum(each.sin().sum() for each in results)
        outcomes.append([results, torch.autograd.grad(loss, rows)])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_layers(device):
    weight = torch.randn(6, 4)

    def layers(x):
        return functional.linear(functional.layer_norm(x, (4,)), weight.to(x.device)).relu() * 2

    check(device, rows_of(4), layers, layers)


@pytest.mark.parametrize("name", ["sum", "mean", "amax"])
def test_reductions_over_the_ragged_dimension(device, name):
    """PyTorch has no gradients for the first two, on any device."""
    reduce, rows = getattr(torch, name), [row.detach() for row in rows_of(4)]
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged, device=device)
    torch.testing.assert_close(list(reduce(jagged, 1).cpu()), [reduce(row, 0) for row in rows])


def test_padding(device):
    check(
        *(device, rows_of(2), lambda x: x.to_padded_tensor(7.0)),
        lambda row: functional.pad(row, (0, 0, 0, max(LENGTHS) - len(row)), value=7.0),
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(device, is_causal):
    def attend(x):
        heads = x.transpose(-3, -2)
        result = functional.scaled_dot_product_attention(
            heads, heads * 2, heads + 1, is_causal=is_causal
        )
        return result.transpose(-3, -2)

    check(device, rows_of(2, 8), attend, attend)


def test_it_moves_both_ways(device):
    rows = [row.detach() for row in rows_of(2)]
    moved = torch.nested.nested_tensor(rows, layout=torch.jagged).to(device)
    assert moved.device == device
    torch.testing.assert_close(list((moved + 1).cpu().unbind()), [row + 1 for row in rows])
