"""The ops that a graph may have besides PyTorch's, each written in those.

One of a model's two passes may be compiled and the other not, so each op means the same everywhere.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LOW_32_BITS = 2**32 - 1


def for_each_head(query: Tensor, tensor: Tensor) -> Tensor:
    """Repeats the heads of keys or values that several of the queries' share."""
    groups = query.size(1) // tensor.size(1)
    return tensor if groups == 1 else tensor.repeat_interleave(groups, 1)


def summed_over_groups(grad: Tensor, tensor: Tensor) -> Tensor:
    return (
        grad if grad.size(1) == tensor.size(1) else grad.unflatten(1, (tensor.size(1), -1)).sum(2)
    )


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = (query * scale) @ key.mT
    if bias is not None:
        scores = scores + bias
    if causal:
        is_seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill(~is_seen, -math.inf)
    return scores


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [each.to(torch.promote_types(each.dtype, torch.float32)) for each in tensors]


def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Also gives each row's log-sum-exp, which is 0 for a row that sees nothing."""
    queries, keys, values = _widened(query, for_each_head(query, key), for_each_head(query, value))
    scores = _scores(queries, keys, bias, causal, scale)
    totals = scores.logsumexp(-1)
    totals = totals.masked_fill(totals == -math.inf, 0)
    return ((scores - totals.unsqueeze(-1)).exp() @ values).to(query.dtype), totals


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    totals: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = _widened(query, for_each_head(query, key), for_each_head(query, value))
    grad, output = _widened(grad, output)
    weights = (_scores(queries, keys, bias, causal, scale) - totals.unsqueeze(-1)).exp()
    of_scores = weights * (grad @ values.mT - (grad * output).sum(-1, keepdim=True)) * scale
    return (
        (of_scores @ keys).to(query.dtype),
        summed_over_groups(of_scores.mT @ queries, key).to(key.dtype),
        summed_over_groups(weights.mT @ grad, value).to(value.dtype),
    )


def _mixed(bits: Tensor) -> Tensor:
    """Permutes the numbers of 32 bits. No product overflows 64."""
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = ((bits ^ (bits >> shift)) * factor) & _LOW_32_BITS
    return bits ^ (bits >> 15)


def _random_bits(size: Sequence[int], seed: Tensor, draw: int) -> Tensor:
    places = torch.arange(math.prod(size), device=seed.device).view(size)
    bits = _mixed((places ^ seed) & _LOW_32_BITS)
    return _mixed((bits + (seed >> 32) + (places >> 32) + draw) & _LOW_32_BITS)


def repeatable_random(size: Sequence[int], seed: Tensor, mode: str) -> Tensor:
    """Stands in for Inductor's own where a backward pass draws a forward pass's numbers again.

    Inductor's follow from their seed only in compiled code.
    """
    uniform = (_random_bits(size, seed, 0) >> 8).to(torch.float32) * 2.0**-24
    return uniform if mode == "rand" else (2 * uniform - (1 - 2.0**-24)).erfinv() * math.sqrt(2)


def repeatable_randint(low: int, high: int, size: Sequence[int], seed: Tensor) -> Tensor:
    bits = ((_random_bits(size, seed, 0) >> 1) << 32) | _random_bits(size, seed, 1)
    return bits % (high - low) + low


COMPOSITES: dict[str, Callable[..., Any]] = {
    "teletensor::traced_attention": attention,
    "teletensor::traced_attention_backward": attention_backward,
    "teletensor::repeatable_random": repeatable_random,
    "teletensor::repeatable_randint": repeatable_randint,
}
