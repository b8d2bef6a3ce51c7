"""Says which ops, words and options a graph may have. A client runs any other op by itself."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .composites import COMPOSITES


def _set_of(words: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + word for word in words.split())


# A view takes no work, so the client repeats it wherever it is needed.
VIEWS = _set_of(
    """
    _unsafe_view alias diagonal expand permute reshape select slice split split_with_sizes squeeze t
    transpose unbind unfold unsqueeze view
    """,
    prefix="aten::",
)

# What Inductor breaks ops into, besides those that a server runs one at a time.
_PARTS = _set_of("""
    aten::_unsafe_index aten::_unsafe_index_put aten::_unsafe_masked_index
    aten::_unsafe_masked_index_put_accumulate aten::copy aten::empty aten::empty_strided aten::full
    aten::lift_fresh_copy aten::rand aten::randint aten::randn aten::scalar_tensor
    aten::slice_scatter aten::__and__ aten::__or__ aten::__xor__
    prims::_low_memory_max_pool_offsets_to_indices prims::_low_memory_max_pool_with_offsets
    prims::convert_element_type prims::fma prims::inductor_lookup_seed prims::inductor_randint
    prims::inductor_random prims::inductor_seed prims::inductor_seeds prims::iota prims::rev
    prims::sum prims::var prims::xor_sum
""")

# Compiled code could not keep bad values from these as a server does (see value_rules.cpp and
# guarding.py), or they change an input although their schemas don't say so.
UNGUARDED = _set_of(
    """
    _embedding_bag _embedding_bag_backward _embedding_bag_dense_backward _embedding_bag_forward_only
    _embedding_bag_per_sample_weights_backward _index_put_impl batch_norm_gather_stats
    batch_norm_gather_stats_with_counts batch_norm_update_stats bernoulli binary_cross_entropy
    embedding_dense_backward embedding_renorm fractional_max_pool2d fractional_max_pool3d index_add
    index_copy index_fill index_reduce index_select masked_scatter max_unpool2d max_unpool3d
    multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_backward
    multilabel_margin_loss_forward multinomial native_batch_norm nll_loss2d_backward
    nll_loss2d_forward nll_loss_backward nll_loss_forward poisson put repeat_interleave searchsorted
    take
    """,
    prefix="aten::",
)

# The only text that an op is ever given, since Inductor may copy it into its source.
WORDS = _set_of("""
    L U add amax amin complete floor max mean min multiply none prod r rand randn reduced sum tanh
    trunc
""")

_CONSTANTS = _set_of("""
    bfloat16 bool complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float16 float32 float64
    int8 int16 int32 int64 uint8 uint16 uint32 uint64
    channels_last channels_last_3d contiguous_format preserve_format strided
""")
CONSTANTS: dict[str, Any] = {name: getattr(torch, name) for name in _CONSTANTS}

# Inductor's switches that a client may set.
OPTIONS = ("coordinate_descent_tuning", "emulate_precision_casts", "max_autotune")


@functools.cache
def _names() -> frozenset[str]:
    importlib.import_module("torch._inductor.inductor_prims")
    lines = Path(__file__).with_name("allowed_ops.txt").read_text().splitlines()
    allowed = _set_of(" ".join(line for line in lines if line[:1] != "#"), prefix="aten::")
    return (allowed | VIEWS | _PARTS) - UNGUARDED


@functools.lru_cache(maxsize=4096)
def find_op(name: str) -> Callable[..., Any] | None:
    """For a name such as "aten::add.Tensor". There is none unless a graph may have that op."""
    if name in COMPOSITES:
        return COMPOSITES[name]
    family, dot, overload = name.partition(".")
    if family not in _names() or (dot and overload in ("", "default")):
        return None
    namespace, _, base = family.partition("::")
    packet = getattr(getattr(torch.ops, namespace), base, None)
    if packet is None or (overload or "default") not in packet.overloads():
        return None
    op: Any = getattr(packet, overload or "default")
    # TorchScript's functions on lists and text go by the same names, but have no kernels.
    if op._schema.is_mutable or not torch._C._dispatch_has_kernel(name):
        return None
    gives_tensors = all("Tensor" in str(result.type) for result in op._schema.returns)
    return op if gives_tensors else None
