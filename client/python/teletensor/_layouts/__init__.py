"""Sparse and jagged tensors, and `flex_attention`, all made of dense ops that a server has."""

import torch

from teletensor._imports import when_imported
from teletensor._layouts import flex, jagged, sparse

_libraries: list[torch.library.Library] = []


def install() -> None:
    aten = torch.library.Library("aten", "IMPL")
    _libraries.append(aten)
    sparse.register(aten)
    jagged.register(aten)
    when_imported("torch.nested._internal.ops", jagged.patch_attention)
    when_imported("torch.nn.attention.flex_attention", flex.patch)
