"""The smoke test's steps for what lies beyond ATen's dense ops."""

import importlib.util
from collections.abc import Callable
from typing import Any

from gpu_smoke.place import Place


def _compare_with_the_cpu(place: Place, work: Callable[[Any], list[Any]]) -> None:
    """`work` takes a tensor of 2 by 4 by 16 by 16. Its results and their gradient are compared."""
    import torch

    def outcome(device: Any) -> list[Any]:
        torch.manual_seed(0)
        leaf = torch.randn(2, 4, 16, 16).to(device).requires_grad_()
        results = work(leaf)
        (gradient,) = torch.autograd.grad(sum(each.sin().sum() for each in results), leaf)
        return [each.detach().cpu() for each in (*results, gradient)]

    torch.testing.assert_close(outcome(place.connect()), outcome("cpu"), rtol=1e-2, atol=1e-2)


def layouts(place: Place) -> str:
    import torch
    from torch.nn.attention.flex_attention import flex_attention
    from torch.nn.functional import scaled_dot_product_attention

    def work(x: Any) -> list[Any]:
        sparse = x[0, 0].detach().relu().to_sparse()
        offsets = torch.tensor([0, 5, 16], device=x.device)
        jagged = torch.nested.nested_tensor_from_jagged(x[1, 1], offsets)
        # On the CPU it has no backward pass.
        attend: Any = scaled_dot_product_attention if x.is_cpu else flex_attention
        products = [torch.sparse.mm(each, x[1, 0]) for each in (sparse, sparse.to_sparse_csr())]
        return [*products, jagged.to_padded_tensor(0.0), attend(x, x, x)]

    _compare_with_the_cpu(place, work)
    return "sparse products, jagged padding and flex_attention equal the CPU's"


def vision(place: Place) -> str:
    if importlib.util.find_spec("torchvision") is None:
        return "nothing has run, since this Python lacks torchvision"
    ops = importlib.import_module("torchvision.ops")

    def work(x: Any) -> list[Any]:
        regions = x.new_tensor([[0, 1, 1, 9, 9], [1, 1, 2, 9, 9], [1, 8, 8, 15, 15]])
        kept = ops.nms(regions[:, 1:], x.detach()[0, 0, 0, :3], 0.5)
        return [ops.roi_align(x, regions[kept], 3)]

    _compare_with_the_cpu(place, work)
    return "torchvision's nms and roi_align equal the CPU's"
