"""`flex_attention` on a remote device.

Its fused kernel is generated from the program's own functions, and a server runs no such code. So
PyTorch's plain ops for it run instead. They make every score, and are therefore given the queries a
block at a time, which keeps the memory in proportion to the length.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A block has about this many scores, each of which takes some tens of bytes on the way.
BLOCK_SCORES = 1 << 25
_FEWEST_QUERIES = 16
_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def _reference() -> Any:
    return importlib.import_module("torch._higher_order_ops.flex_attention")


def blocks_of(query: Tensor, key: Tensor) -> list[slice]:
    batch, heads, length = query.shape[:3]
    if batch * heads * length * key.shape[2] <= BLOCK_SCORES:
        return [slice(0, None)]
    step = max(BLOCK_SCORES // (batch * heads * key.shape[2]), _FEWEST_QUERIES)
    return [slice(start, start + step) for start in range(0, length, step)]


def _shifted(function: Any, position: int, block: slice) -> Callable[..., Any] | None:
    """Its argument at that position is a query's index, which now counts from the block's start."""
    if function is None:
        return None
    return lambda *args: function(
        *args[:position], args[position] + block.start, *args[position + 1 :]
    )


def forward(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: tuple[Any, ...], *others: Any
) -> tuple[Tensor, ...]:
    parts = [
        _reference().math_attention(
            *(query[:, :, block], key, value, _shifted(score_mod, 3, block)),
            *((*mask[:-1], _shifted(mask[-1], 2, block)), *others),
        )
        for block in blocks_of(query, key)
    ]
    out, *statistics = (torch.cat(each, 2) for each in zip(*parts, strict=True))
    return _reference()._permute_strides(out, query.stride()), *statistics


def _marked(captured: tuple[Any, ...], joint: Any) -> tuple[Any, ...]:
    """The plain ops give a gradient only with `requires_grad`, which a compiler clears."""
    gradients = joint.graph.output_node().args[0][5:]
    return tuple(
        each.detach().requires_grad_(gradient is not None) if isinstance(each, Tensor) else each
        for each, gradient in zip(captured, gradients, strict=True)
    )


def backward(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> tuple[Any, ...]:
    by_query, (score_mod, joint, mask, *others) = arguments[:4], arguments[4:]
    if len(others) > 2:
        others[2] = _marked(others[2], joint)
    for_queries, sums = [], None
    for block in blocks_of(query, key):
        for_query, for_key, for_value, for_captured = _reference().sdpa_dense_backward(
            *(query[:, :, block], key, value),
            *(None if each is None else each[:, :, block] for each in by_query),
            *(_shifted(score_mod, 3, block), _shifted(joint, 3, block)),
            *((*mask[:-1], _shifted(mask[-1], 2, block)), *others),
        )
        for_queries.append(for_query)
        terms = [for_key, for_value, *for_captured]
        sums = terms if sums is None else list(map(_add_widely, sums, terms))
    assert sums is not None
    totals = [
        total if total is None else total.to(term.dtype)
        for total, term in zip(sums, terms, strict=True)
    ]
    for_query = _reference()._permute_strides(torch.cat(for_queries, 2), query.stride())
    return for_query, totals[0], totals[1], tuple(totals[2:])


def _add_widely(total: Tensor | None, term: Tensor) -> Tensor | None:
    return (
        None if total is None else total.to(torch.promote_types(term.dtype, torch.float32)) + term
    )


def _under_autocast(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    dtype = torch.get_autocast_dtype("remote")
    tensors = [x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        return _reference().flex_attention(*tensors, *others)


def _without_autocast(*arguments: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        return _reference().flex_attention_backward(*arguments)


def patch(module: Any) -> None:
    validate = module._validate_device

    def validate_any_device(query: Tensor, *others: Any) -> None:
        if query.device.type != "remote":
            validate(query, *others)

    module._validate_device = validate_any_device
    ops = _reference()
    ops.flex_attention.py_impl(torch._C.DispatchKey.PrivateUse1)(forward)
    ops.flex_attention_backward.py_impl(torch._C.DispatchKey.PrivateUse1)(backward)
    if _AUTOCAST not in ops.flex_attention.py_kernels:  # Newer versions have their own.
        ops.flex_attention.py_impl(_AUTOCAST)(_under_autocast)
        ops.flex_attention_backward.py_impl(_AUTOCAST)(_without_autocast)
