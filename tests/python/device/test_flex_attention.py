"""`flex_attention`, beside attention that is written out on the CPU."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from teletensor._layouts import flex

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
LENGTH = 40


def is_in_window(batch, head, query, key):
    return (query >= key) & (query - key < 9)


def written_out(query, key, value, slopes):
    places = torch.arange(LENGTH)
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    scores = query @ key.mT / 4 + slopes[:, None, None] * (places - places[:, None])
    return (
        scores.masked_fill(~is_in_window(0, 0, places[:, None], places), -torch.inf).softmax(-1)
        @ value
    )


def flexibly(attend, query, key, value, slopes):
    mask = create_block_mask(is_in_window, None, None, LENGTH, LENGTH, device=query.device)

    def add_bias(score, batch, head, query, key):
        return score + slopes[head] * (key - query)

    return attend(query, key, value, add_bias, mask, enable_gqa=True)


def outcome(function, device):
    torch.manual_seed(0)
    shapes = [(2, 4, LENGTH, 16), (2, 2, LENGTH, 16), (2, 2, LENGTH, 16), (4,)]
    leaves = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    result = function(*leaves)
    return [
        each.cpu() for each in (result, *torch.autograd.grad(result.float().sin().sum(), leaves))
    ]


@pytest.mark.parametrize(
    ("is_compiled", "block_scores"), [(False, 1 << 25), (False, 1), (True, 1 << 25)]
)
def test_results_and_gradients(device, monkeypatch, is_compiled, block_scores):
    monkeypatch.setattr(flex, "BLOCK_SCORES", block_scores)
    attend = torch.compile(flex_attention, fullgraph=True) if is_compiled else flex_attention
    actual = outcome(lambda *leaves: flexibly(attend, *leaves), device)
    torch.testing.assert_close(actual, outcome(written_out, "cpu"), rtol=1e-3, atol=1e-3)


def test_autocast_gives_its_dtype(device):
    with torch.autocast("remote", torch.bfloat16):
        result, *_ = outcome(lambda *leaves: flexibly(flex_attention, *leaves), device)
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result.float(), outcome(written_out, "cpu")[0], rtol=0.05, atol=0.05)
