"""The kernels of sparse COO and CSR tensors that PyTorch writes for each device.

They are made of dense ops, so a server checks their indices as it does any others. See
device/sparse.h for the rest.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten


def _is_dense(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.layout == torch.strided


def _coo(indices: Tensor, values: Tensor, size: torch.Size, is_coalesced: bool) -> Tensor:
    made: Tensor = aten._sparse_coo_tensor_unsafe(
        indices, values, size, dtype=values.dtype, device=values.device, is_coalesced=is_coalesced
    )
    return made


def _as_coo(x: Tensor) -> Tensor:
    return x if x.is_sparse else x.to_sparse()


def _with_values(pattern: Tensor, values: Tensor) -> Tensor:
    if pattern.is_sparse:
        return _coo(pattern._indices().clone(), values, pattern.shape, pattern.is_coalesced())
    if pattern.layout != torch.sparse_csr:
        coo = pattern.to_sparse()
        return _with_values(coo, values).to_sparse(layout=pattern.layout)
    parts = (
        pattern.crow_indices().clone(),
        pattern.col_indices().clone(),
        values.view(pattern.values().shape),
    )
    made: Tensor = aten._sparse_csr_tensor_unsafe(
        *parts, pattern.shape, dtype=values.dtype, device=values.device
    )
    return made


def _flat_indices(x: Tensor) -> Tensor:
    flat = x._indices().new_zeros(x._nnz())
    for size, row in zip(x.shape, x._indices(), strict=False):
        flat = flat * size + row
    return flat


def _coalesce(x: Tensor) -> Tensor:
    """It waits, for the number of different indices."""
    distinct, places = _flat_indices(x).unique(return_inverse=True)
    indices = x._indices().new_empty(x.sparse_dim(), len(distinct))
    values = x._values().new_zeros(len(distinct), *x.shape[x.sparse_dim() :])
    return _coo(
        indices.index_copy_(1, places, x._indices()),
        values.index_add_(0, places, x._values()),
        x.shape,
        is_coalesced=True,
    )


def _check_sizes(name: str, first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape:
        raise RuntimeError(
            f"{name}: a sparse tensor is not broadcast, and the sizes {list(first.shape)} and "
            f"{list(second.shape)} differ"
        )


def _add_to_dense(dense: Tensor, other: Tensor, alpha: Any) -> Tensor:
    other = _as_coo(other)
    if not torch.can_cast(other.dtype, dense.dtype):
        raise RuntimeError(f"add: can't convert result type {other.dtype} to {dense.dtype}")
    values = other._values().to(dense.dtype)
    if other.sparse_dim() == 0:
        return dense.add_(values.sum(0, dtype=dense.dtype), alpha=alpha)
    if other.sparse_dim() == 1:
        return dense.index_add_(0, other._indices()[0], values, alpha=alpha)
    values = values if alpha == 1 else values * alpha
    return dense.index_put_(tuple(other._indices()), values, accumulate=True)


def _add(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if _is_dense(other):
        if x.is_sparse or not isinstance(other, Tensor):
            raise RuntimeError(
                "add(sparse, dense) is not supported. Use add(dense, sparse) instead."
            )
        return _add(other * alpha, x)
    _check_sizes("add", x, other)
    dtype = torch.promote_types(x.dtype, other.dtype)
    if _is_dense(x):
        return _add_to_dense(x.to(dtype, copy=True), other, alpha)
    first, second = _as_coo(x), _as_coo(other)
    scaled = second._values() if alpha == 1 else second._values() * alpha
    indices = torch.cat([first._indices(), second._indices()], 1)
    total = _coo(indices, torch.cat([first._values(), scaled]).to(dtype), x.shape, False)
    if not x.is_sparse:
        return total.to_sparse(layout=x.layout)
    # A sum that is added to again and again would otherwise grow without end.
    return total.coalesce() if total._values().numel() > total.numel() else total


def _assign(target: Tensor, result: Tensor) -> Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"can't convert result type {result.dtype} to output {target.dtype}")
    if _is_dense(target) != _is_dense(result):
        raise RuntimeError(f"the result is {result.layout}, and its target is {target.layout}")
    if _is_dense(target):
        return target.resize_(result.shape).copy_(result)
    result = result.to(target.dtype)
    if target.is_sparse:
        target.zero_()  # Or it could not change its sizes.
    return target.resize_as_sparse_(result).copy_(result)


def _add_in_place(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if not _is_dense(x):
        return _assign(x, _add(x, other, alpha=alpha))
    _check_sizes("add", x, other)
    return _add_to_dense(x, other, alpha)


def _values_at(x: Tensor, mask: Tensor) -> Tensor:
    """The values of `x` at the indices of a COO tensor."""
    if _is_dense(x):
        return (
            x[tuple(mask._indices())] if mask.sparse_dim() else x.expand_as(mask._values()).clone()
        )
    x = _as_coo(x).coalesce()
    if x._nnz() == 0:
        return torch.zeros_like(mask._values(), dtype=x.dtype)
    own, wanted = _flat_indices(x), _flat_indices(mask)
    places = torch.searchsorted(own, wanted).clamp_(max=len(own) - 1)
    is_absent = (own[places] != wanted).view(-1, *[1] * x.dense_dim())
    return x._values()[places].masked_fill_(is_absent, 0)


def _sparse_mask(x: Tensor, mask: Tensor) -> Tensor:
    _check_sizes("sparse_mask", x, mask)
    return _with_values(mask, _values_at(x, _as_coo(mask)))


def _multiply(x: Any, other: Any) -> Tensor:
    if _is_dense(x):
        x, other = other, x
    coo = _as_coo(x)
    if not isinstance(other, Tensor) or other.dim() == 0:
        return _with_values(x, coo._values() * other)
    other = other.expand(x.shape) if _is_dense(other) else other
    _check_sizes("mul", x, other)
    return _with_values(x, coo._values() * _values_at(other, coo))


def _to_row_starts(rows: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    bounds = torch.arange(size + 1, dtype=rows.dtype, device=rows.device)
    return torch.searchsorted(rows.contiguous().view(-1), bounds, out_int32=out_int32)


def _to_coordinates(
    starts: Tensor, columns: Tensor, *, out_int32: bool = False, transpose: bool = False
) -> Tensor:
    """With batches, each coordinate starts with those of its batch."""
    places = torch.arange(columns.shape[-1], dtype=starts.dtype, device=starts.device)
    rows = torch.searchsorted(
        starts.contiguous(), places.expand_as(columns).contiguous(), right=True
    )
    axes = (torch.arange(size, device=starts.device) for size in columns.shape)
    batches = torch.meshgrid(*axes, indexing="ij")[:-1]
    pair = [columns, rows - 1] if transpose else [rows - 1, columns]
    dtype = torch.int32 if out_int32 else torch.int64
    return torch.stack([each.to(dtype).flatten() for each in (*batches, *pair)])


def _validate_compressed(
    is_crow: bool, starts: Tensor, plain: Tensor, count: int, size: int, nnz: int
) -> None:
    own, other = ("crow_indices", "col_indices") if is_crow else ("ccol_indices", "row_indices")
    steps = starts.diff()
    lines = _to_coordinates(starts, plain)[-2].view(plain.shape)
    rules = {
        f"{own}[..., 0] == 0": starts[..., 0] == 0,
        f"{own}[..., -1] == nnz": starts[..., -1] == nnz,
        f"0 <= {own}[..., 1:] - {own}[..., :-1] <= {size}": (steps >= 0) & (steps <= size),
        f"0 <= {other} < {size}": (plain >= 0) & (plain < size),
        f"{other} are sorted and distinct in each line": (plain.diff() > 0) | (lines.diff() > 0),
    }
    verdicts = torch.stack([each.all() for each in rules.values()]).tolist()
    for rule, holds in zip(rules, verdicts, strict=True):
        if not holds:
            raise RuntimeError(f"`{rule}` is not satisfied.")


def _product(x: Tensor, dense: Tensor) -> Tensor:
    """A bag of weighted rows for each row of the result, so no memory for each pair is needed."""
    count = x.shape[0]
    if x.layout == torch.sparse_csr:
        starts, columns, values = x.crow_indices(), x.col_indices(), x.values()
    else:
        x = _as_coo(x)
        rows, columns, values = *x._indices(), x._values()
        torch._assert_async(((rows >= 0) & (rows < count)).all(), "addmm: index out of row bound")
        if not x.is_coalesced():
            rows, order = rows.sort(stable=True)
            columns, values = columns[order], values[order]
        starts = _to_row_starts(rows, count)
    if dense.is_floating_point() and 0 not in (count, len(values), dense.numel()):
        weights, table = values.contiguous(), dense.contiguous()
        return torch.embedding_bag(table, columns, starts, False, 0, False, weights, True)[0]
    rows = _to_coordinates(starts, columns)[0]
    terms = dense.index_select(0, columns) * values[:, None]
    return dense.new_zeros(count, dense.shape[1]).index_add_(0, rows, terms)


def _matmul(x: Tensor, other: Tensor) -> Tensor:
    if not (_is_dense(x) or _is_dense(other)):
        raise NotImplementedError(
            "a remote device doesn't multiply two sparse tensors; use to_dense() on one of them"
        )
    if x.dim() != 2 or other.dim() != 2 or (other if _is_dense(x) else x).dense_dim() > 0:
        raise RuntimeError(
            f"mm: expected matrices, but got {list(x.shape)} and {list(other.shape)}"
        )
    if x.shape[1] != other.shape[0] or x.dtype != other.dtype:
        raise RuntimeError(
            f"mm: a {x.dtype} {list(x.shape)} and a {other.dtype} {list(other.shape)} cannot be "
            "multiplied"
        )
    return _product(other.t(), x.t()).t().contiguous() if _is_dense(x) else _product(x, other)


def _add_product(
    bias: Tensor, x: Tensor, other: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product = (x @ other if _is_dense(x) and _is_dense(other) else _matmul(x, other)).mul_(alpha)
    return product if beta == 0 else product.add_(bias, alpha=beta)


def _sampled_product(
    pattern: Tensor, x: Tensor, other: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    *batches, rows, columns = (coo := _as_coo(pattern))._indices()
    values = (x[(*batches, rows)] * other.mT[(*batches, columns)]).sum(-1).mul_(alpha)
    return _with_values(pattern, values if beta == 0 else values.add_(coo._values(), alpha=beta))


def _recompress(layout: torch.layout, x: Tensor, dense_dim: int | None = None) -> Tensor:
    return x.to_sparse().to_sparse(layout=layout, dense_dim=dense_dim)


def _convert_compressed(x: Tensor, *, layout: torch.layout | None = None, **sizes: Any) -> Tensor:
    """The CPU's kernel from one compressed layout to another reads memory."""
    coo: Tensor = aten._to_sparse.sparse_dim(x, 2)
    return coo if layout in (None, torch.sparse_coo) else coo.to_sparse(layout=layout, **sizes)


def _into_out(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, out, **kwargs: _assign(out, function(*args, **kwargs))


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, **kwargs: _assign(x, function(x, *args, **kwargs))


def register(library: torch.library.Library) -> None:
    dense = functools.partial(library.impl, dispatch_key="PrivateUse1")
    dense("_convert_indices_from_coo_to_csr", _to_row_starts)
    dense("_convert_indices_from_csr_to_coo", _to_coordinates)
    dense("_convert_indices_from_coo_to_csr.out", _into_out(_to_row_starts))
    dense("_convert_indices_from_csr_to_coo.out", _into_out(_to_coordinates))
    dense("_validate_compressed_sparse_indices", _validate_compressed)
    library.impl("_coalesce", _coalesce, "SparsePrivateUse1")
    library.impl("sparse_sampled_addmm", _sampled_product, "SparseCsrPrivateUse1")
    library.impl("_to_sparse", _convert_compressed, "SparseCsrPrivateUse1")
    for name, layout in (("csr", torch.sparse_csr), ("csc", torch.sparse_csc)):
        convert = functools.partial(_recompress, layout)
        library.impl(f"_to_sparse_{name}", convert, "SparseCsrPrivateUse1")
    library.impl("mul.Scalar", _multiply, "SparseCsrPrivateUse1")
    library.impl("mul_.Scalar", _in_place(_multiply), "SparseCsrPrivateUse1")
    kernels: dict[str, Callable[..., Tensor]] = {
        **{"add.Tensor": _add, "add_.Tensor": _add_in_place, "add.out": _into_out(_add)},
        **{"mul.Tensor": _multiply, "mul_.Tensor": _in_place(_multiply)},
        **{"mul.out": _into_out(_multiply), "mm": _matmul, "mm.out": _into_out(_matmul)},
        **{"addmm": _add_product, "addmm_": _in_place(_add_product)},
        **{"addmm.out": _into_out(_add_product), "sparse_mask": _sparse_mask},
        "mv": lambda x, vector: _matmul(x, vector[:, None])[:, 0],
    }
    for key in ("SparsePrivateUse1", "SparseCsrPrivateUse1"):
        for name, kernel in kernels.items():
            library.impl(name, kernel, key)
