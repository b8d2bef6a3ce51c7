"""`torch.cuda.FloatTensor` and its kin."""

from typing import Any

import torch

_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


class _TensorType(type):
    """Such as `torch.cuda.FloatTensor`."""

    on_cpu: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any) -> Any:
        return cls.on_cpu(*args).cuda()

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def _named(kind: Any) -> Any:
    is_ours = isinstance(kind, str) and kind.startswith("torch.cuda.")
    return getattr(torch.cuda, kind.removeprefix("torch.cuda.")) if is_ours else kind


def _patch_conversion() -> None:
    tensor: Any = torch.Tensor
    convert = tensor.type

    def convert_anywhere(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return convert(self).replace(".remote.", ".cuda.")
        if isinstance(dtype := _named(dtype), _TensorType):
            return self.to(self.device if self.is_cuda else "cuda", dtype.dtype)
        return convert(self, dtype, *args, **kwargs)

    tensor.type = convert_anywhere


def _patch_default() -> None:
    """Such a type sets both the default dtype and the default device."""
    set_default = torch.set_default_tensor_type
    has_set_device = False

    def set_default_anywhere(kind: Any, /) -> None:
        nonlocal has_set_device
        is_ours = isinstance(kind := _named(kind), _TensorType)
        set_default(kind.on_cpu if is_ours else kind)
        if is_ours or has_set_device:
            torch.set_default_device("cuda" if is_ours else None)
        has_set_device = is_ours

    vars(torch)["set_default_tensor_type"] = set_default_anywhere


def patch() -> None:
    for name in (f"{each}Tensor" for each in _TENSOR_TYPES.split()):
        on_cpu = getattr(torch, name)
        setattr(torch.cuda, name, _TensorType(name, (), {"on_cpu": on_cpu, "dtype": on_cpu.dtype}))
    _patch_conversion()
    _patch_default()
