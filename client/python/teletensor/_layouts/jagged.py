"""What PyTorch's jagged tensors need of a device. They are a subclass over dense tensors."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _only(offsets: list[Tensor]) -> Tensor:
    if len(offsets) != 1:
        raise NotImplementedError("a jagged remote tensor has one ragged dimension")
    return offsets[0]


def _pad(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    bounds = _only(offsets)
    places = bounds[:-1, None] + torch.arange(max_lengths[0], device=values.device)
    filler = values.new_full((1, *values.shape[1:]), _clamped(padding_value, values.dtype))
    return torch.cat([values, filler])[places.masked_fill_(places >= bounds[1:, None], len(values))]


def _clamped(value: float, dtype: torch.dtype) -> float:
    """A reduction pads with the dtype's extreme, which has come here as a float."""
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return value
    return int(max(torch.iinfo(dtype).min, min(value, torch.iinfo(dtype).max)))


def _unpad(padded: Tensor, offsets: list[Tensor], total: int | None = None) -> Tensor:
    bounds = _only(offsets).contiguous()
    count = int(bounds[-1]) if total is None else total
    places = torch.arange(count, dtype=bounds.dtype, device=padded.device)
    rows = torch.searchsorted(bounds, places, right=True) - 1
    return padded[rows, places - bounds[rows]]


def _dummy(_any: Tensor) -> Any:
    return importlib.import_module("torch.nested._internal.nested_tensor")._nt_view_dummy()


def register(library: torch.library.Library) -> None:
    library.impl("_jagged_to_padded_dense_forward", _pad, "PrivateUse1")
    library.impl("_padded_dense_to_jagged_forward", _unpad, "PrivateUse1")
    library.impl("_nested_get_jagged_dummy", _dummy, "PrivateUse1")


def _padded(x: Any) -> Tensor:
    """As batch, heads, length and width."""
    rows = x.transpose(1, 2).contiguous()
    size = (rows.size(0), rows._get_max_seqlen(), *rows.shape[2:])
    padded: Tensor = rows.to_padded_tensor(0.0, size).transpose(1, 2)
    return padded


def _attend_padded(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """One fused op over the padded batch, in place of CUDA's kernels for rows of many lengths."""
    queries, keys, values = map(_padded, (query, key, value))
    lengths = key.offsets().diff() if key.lengths() is None else key.lengths()
    places = torch.arange(keys.shape[2], device=keys.device)
    mask = places < lengths[:, None, None, None]
    if is_causal:
        mask = mask & (places <= torch.arange(queries.shape[2], device=keys.device)[:, None])
    padded = functional.scaled_dot_product_attention(
        queries, keys, values, mask, dropout_p, scale=scale, enable_gqa=enable_gqa
    )
    rows = query.transpose(1, 2).contiguous()
    nested = importlib.import_module("torch.nested._internal.nested_tensor")
    return nested.nested_from_padded(
        *(padded.transpose(1, 2), rows.offsets()),
        **{"min_seqlen": rows._maybe_min_seqlen, "max_seqlen": rows._maybe_max_seqlen},
        sum_S=rows._values.shape[0],
    ).transpose(1, 2)


def patch_attention(ops: Any) -> None:
    """Without CUDA's kernels, PyTorch's own would go by way of strided nested tensors."""
    attend = ops.jagged_scaled_dot_product_attention
    validate = importlib.import_module("torch.nested._internal.sdpa")._validate_sdpa_input

    @functools.wraps(attend)
    def attend_anywhere(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            query.device.type != "remote"
            or query.dim() != 4
            or getattr(query, "_ragged_idx", 0) != 2
        ):
            return attend(query, key, value, *args, **kwargs)
        validate(query, key, value, args[0] if args else kwargs.get("attn_mask"))
        return _attend_padded(query, key, value, *args, **kwargs)

    ops.jagged_scaled_dot_product_attention = attend_anywhere
