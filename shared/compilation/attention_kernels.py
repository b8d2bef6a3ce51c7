"""Runs the attention of composites.py with the device's fused kernels, where one suits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import composites
from .composites import for_each_head, summed_over_groups

aten: Any = torch.ops.aten

# The memory-efficient kernel wants rows of these lengths.
_TOTALS_MULTIPLE = 32
_BIAS_MULTIPLE = 16


def _choose(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool) -> str:
    if query.size(3) != value.size(3) or query.numel() == 0 or key.numel() == 0:
        return "plain"
    if query.is_cpu:
        return "cpu"
    if torch.version.hip:  # Its fused kernels differ by GPU, and save other things for backward.
        return "plain"
    has_rows = all(each.stride(3) == 1 for each in (query, key, value))
    if not has_rows or query.size(3) % 8 != 0 or query.dtype == torch.float64:
        return "plain"
    is_recent = torch.cuda.get_device_capability(query.device) >= (8, 0)
    # Flash attention puts a causal mask's corner elsewhere unless the scores are square.
    is_simple = bias is None and (not causal or query.size(2) == key.size(2))
    if is_recent and is_simple and query.dtype != torch.float32 and query.size(3) <= 192:
        return "flash"
    return "efficient" if is_recent or query.dtype != torch.bfloat16 else "plain"


def _aligned(bias: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    if bias is None:
        return None
    length = key.size(2)
    rows = functional.pad(bias.expand(*bias.shape[:-1], length), (0, -length % _BIAS_MULTIPLE))
    return rows[..., :length].expand(*query.shape[:3], length)


def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    kernel = _choose(query, key, value, bias, causal)
    if kernel == "plain":
        return composites.attention(query, key, value, bias, causal, scale)
    if kernel == "cpu":
        results = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=bias, scale=scale
        )
    elif kernel == "flash":
        results = aten._scaled_dot_product_flash_attention(
            query, key, value, 0.0, causal, scale=scale
        )
    else:
        heads = (query, for_each_head(query, key), for_each_head(query, value))
        results = aten._scaled_dot_product_efficient_attention(
            *heads, _aligned(bias, query, key), True, 0.0, causal, scale=scale
        )
    return results[0], results[1][..., : query.size(2)]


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
) -> tuple[Tensor, ...]:
    kernel = _choose(query, key, value, bias, causal)
    if kernel == "plain":
        return composites.attention_backward(
            grad, query, key, value, bias, output, totals, causal, scale
        )
    if kernel == "cpu":
        return tuple(
            aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad, query, key, value, output, totals, 0.0, causal, attn_mask=bias, scale=scale
            )
        )
    # Without dropout the kernels don't read their random state.
    if kernel == "flash":
        state = [query.new_empty(size, dtype=torch.uint64) for size in ([2], [])]
        lengths = (None, None, query.size(2), key.size(2))
        return tuple(
            aten._scaled_dot_product_flash_attention_backward(
                *(grad, query, key, value, output, totals.contiguous(), *lengths),
                *(0.0, causal, *state),
                scale=scale,
            )
        )
    state = [torch.zeros((), dtype=torch.int64, device="cpu")] * 2
    totals = functional.pad(totals, (0, -query.size(2) % _TOTALS_MULTIPLE), value=torch.inf)
    grads = aten._scaled_dot_product_efficient_attention_backward(
        *(grad, query, for_each_head(query, key), for_each_head(query, value)),
        *(_aligned(bias, query, key), output, totals.contiguous(), *state),
        *(0.0, [True, True, True, False], causal),
        scale=scale,
    )
    return grads[0], summed_over_groups(grads[1], key), summed_over_groups(grads[2], value)


STAND_INS: dict[str, Callable[..., Any]] = {
    "teletensor::traced_attention": attention,
    "teletensor::traced_attention_backward": attention_backward,
}
