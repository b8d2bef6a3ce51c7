"""What ops from outside ATen need here. device/forward.cpp decides where each runs."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from teletensor._imports import when_imported

_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
# Under CUDA's autocast these compute in float32.
_VISION_OPS = "nms roi_align roi_pool ps_roi_align ps_roi_pool deform_conv2d"

_libraries: dict[str, torch.library.Library] = {}


class AddressGuard(TorchFunctionMode):
    """A kernel in Python that takes an address would hand it to native code, which would crash."""

    def __init__(self, op: str) -> None:
        super().__init__()
        self._op = op

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.data_ptr and args[0].device.type == "remote":
            raise NotImplementedError(
                f"{self._op} takes a tensor's address for native code, and a server runs no code "
                "of a client's; use a version of it in plain PyTorch, or one from a compiled op "
                "library that the server's setting op_libraries lists"
            )
        return func(*args, **(kwargs or {}))


def cast_under_autocast(op: Any, dtype: torch.dtype, *, keeps_dtype: bool = False) -> None:
    """With `keeps_dtype`, its float results go back to the dtype of its first argument."""

    def cast(value: Any, to: torch.dtype) -> Any:
        def one(x: torch.Tensor) -> torch.Tensor:
            is_eligible = x.is_floating_point() and x.dtype != torch.float64
            return x.to(to) if is_eligible and x.device.type == "remote" else x

        return tree_map_only(torch.Tensor, one, value)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
            results = op(*cast(args, dtype), **cast(kwargs, dtype))
            return cast(results, args[0].dtype) if keeps_dtype else results

    if earlier := _libraries.get(op.name()):
        earlier._destroy()
    library = _libraries[op.name()] = torch.library.Library(op.namespace, "IMPL")
    library.impl(op, kernel, _AUTOCAST.name)


def _prepare_torchvision(_module: object) -> None:
    for name in _VISION_OPS.split():
        if op := getattr(torch.ops.torchvision, name, None):
            cast_under_autocast(op.default, torch.float32, keeps_dtype=True)


def install() -> None:
    when_imported("torchvision", _prepare_torchvision)
