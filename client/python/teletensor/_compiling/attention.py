"""Keeps attention whole in a traced graph, so that the server can give it a fused kernel.

The device's own attention has the server keep an autograd graph, which a trace can't follow. These
ops keep only a log-sum-exp. With dropout, or a mask that needs a gradient, it is plain ops.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from teletensor._compiling import composites

_Three = tuple[Tensor, Tensor, Tensor]


def _results(query: Tensor, *_others: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return torch.empty_like(query), query.new_empty(query.shape[:3], dtype=wide)


def _gradients(_grad: Tensor, *inputs: Any) -> Any:
    """Fused kernels put the heads inside the positions."""
    return tuple(x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in inputs[:3])


def _filled(places: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> Any:
    return tuple(place.copy_(value) for place, value in zip(places, values, strict=True))


@torch.library.custom_op("teletensor::traced_attention", mutates_args=())
def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    results = composites.attention(query, key, value, bias, causal, scale)
    return _filled(_results(query), results)  # type: ignore[no-any-return]


@torch.library.custom_op("teletensor::traced_attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    totals: Tensor,
    causal: bool,
    scale: float,
) -> _Three:
    inputs = (grad, query, key, value)
    results = composites.attention_backward(*inputs, bias, output, totals, causal, scale)
    return _filled(_gradients(*inputs), results)  # type: ignore[no-any-return]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.numbers = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _of_totals: Tensor) -> Any:
    return *_attention_backward(grad, *ctx.saved_tensors, *ctx.numbers), None, None, None


def _is_compiled_for_server(query: Tensor) -> bool:
    """An export must have only PyTorch's ops, and torch.func can't differentiate ours."""
    return (
        query.device.type == "remote"
        and torch.compiler.is_compiling()
        and not torch.compiler.is_exporting()
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and (torch.backends.cuda.flash_sdp_enabled() or not torch.backends.cuda.math_sdp_enabled())
    )


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    tensors = (query, key, value)
    if any(x.dim() != 4 or x.dtype != query.dtype or x.device != query.device for x in tensors):
        return False
    conditions = [
        *(each.size(0) == query.size(0) for each in tensors),
        *(each.size(3) == query.size(3) for each in tensors),
        *(key.size(axis) == value.size(axis) for axis in (1, 2)),
        key.numel() != 0,
    ]
    if mask is not None:
        if mask.requires_grad or mask.dtype not in (torch.bool, query.dtype):
            return False
        scores = (*query.shape[:3], key.size(2))
        conditions.append(mask.dim() in (2, 4) and mask.device == query.device)
        pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
        conditions += [guard_or_false(size == 1) or size == whole for size, whole in pairs]
    return (
        query.is_floating_point()
        and all(map(guard_or_false, conditions))
        and guard_or_false(
            query.size(1) % key.size(1) == 0 if grouped else query.size(1) == key.size(1)
        )
    )


def _traced(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not (
        _is_compiled_for_server(query)
        and dropout_p == 0
        and not (is_causal and attn_mask is not None)
        and _fits(query, key, value, attn_mask, enable_gqa)
    ):
        inputs = (query, key, value, attn_mask, dropout_p, is_causal)
        return torch.ops.aten.scaled_dot_product_attention.default._op_dk(
            torch._C.DispatchKey.CompositeImplicitAutograd,
            *inputs,
            scale=scale,
            enable_gqa=enable_gqa,
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
    scale = float(int(query.size(3)) ** -0.5 if scale is None else scale)
    return _attention(query, key, value, attn_mask, is_causal, scale)[0]


def register() -> None:
    """Only a trace looks at an op's kernels in Python, so this costs other calls nothing."""
    _attention.register_fake(_results)
    _attention_backward.register_fake(_gradients)
    _attention.register_autograd(_differentiate, setup_context=_save)
    op = torch.ops.aten.scaled_dot_product_attention.default
    op.py_impl(torch._C.DispatchKey.AutogradPrivateUse1)(_traced)
