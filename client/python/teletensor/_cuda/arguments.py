"""Renames CUDA's devices in the arguments of torch's functions.

Wrappers cost only the calls that can name a device, and hold on every thread. A torch function mode
would do neither.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.jit import _builtins
from torch.utils import _device

from teletensor import remote
from teletensor._connect import connect

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted
    empty_strided eye full full_like hamming_window hann_window kaiser_window linspace logspace
    normal ones ones_like rand rand_like randint randint_like randn randn_like randperm range
    scalar_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor
    tensor tril_indices triu_indices zeros zeros_like
"""
_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"


def require_connection() -> None:
    if not remote.is_available():
        connect()


def renamed(device: Any) -> Any:
    """Anything but a CUDA device comes back as it is."""
    if isinstance(device, str):
        if not re.fullmatch(r"cuda(:\d+)?", device):
            return device
        require_connection()
        return "remote" + device[4:]
    if isinstance(device, torch.device) and device.type == "cuda":
        require_connection()
        return torch.device("remote", device.index)
    if type(device) is int:
        require_connection()
    return device


def renaming(function: Callable[..., Any], position: int | None = None) -> Callable[..., Any]:
    """`position` is where the device is, if it can come without its keyword."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for key in ("device", "device_type") if kwargs else ():
            if key in kwargs:
                kwargs[key] = renamed(kwargs[key])
        if position is not None and len(args) > position:
            args = (*args[:position], renamed(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    wrapper.__qualname__ = wrapper.__name__
    return wrapper


def wrap(owner: Any, name: str, position: int | None = None) -> None:
    function = getattr(owner, name)
    wrapper = renaming(function, position)
    if builtin := _builtins._find_builtin(function):  # So that TorchScript still knows it.
        _builtins._register_builtin(wrapper, builtin)
    setattr(owner, name, wrapper)


def _cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **more: Any) -> Any:
    return self.to("cuda" if device is None else device, non_blocking=non_blocking, **more)


def _array_interface(self: torch.Tensor) -> None:
    raise AttributeError("a remote tensor's memory is on its server; pass tensor.cpu()")


class _GeneratorClass(type):
    """Makes and recognises real generators."""

    def __call__(cls, device: Any = "cpu") -> torch._C.Generator:
        return torch._C.Generator(renamed(device))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


def _tag_as_cuda(storage: Any) -> str | None:
    """So that a checkpoint opens on a real GPU, as one that the program had saved there would."""
    return f"cuda:{storage.device.index}" if storage.device.type == "remote" else None


def _restore(storage: Any, location: str) -> Any:
    if (place := renamed(location)) == location:
        return None
    return torch.serialization.default_restore_location(storage, place)


def patch() -> None:
    _device._device_constructors()  # It remembers the originals, which are what a mode is shown.
    for name in _FACTORIES.split():
        wrap(torch, name)
    for name in ("fftfreq", "rfftfreq"):
        wrap(torch.fft, name)
    for name in _METHODS.split():
        wrap(torch.Tensor, name)
    for name in ("nested_tensor", "as_nested_tensor"):
        wrap(torch.nested, name)
    wrap(torch.Tensor, "to", 1)
    wrap(torch.storage, "_to", 1)
    wrap(_device.DeviceContext, "__init__", 1)
    wrap(torch.autocast, "__init__", 1)
    for name in ("custom_fwd", "custom_bwd"):
        wrap(torch.amp, name)
    for name in ("get_autocast_dtype", "set_autocast_dtype", "set_autocast_enabled"):
        wrap(torch, name, 0)
    for owner in (torch.accelerator, torch.accelerator.memory):
        wrap(owner, "_get_device_index", 0)
    wrap(remote, "index_of", 0)  # For teletensor's own functions, such as `load`.

    is_enabled = torch.is_autocast_enabled
    vars(torch).update(
        Generator=_GeneratorClass("Generator", (), {"__module__": "torch"}),
        is_autocast_enabled=lambda device_type="cuda": is_enabled(
            "remote" if device_type == "cuda" and remote.is_available() else device_type
        ),
        get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cuda"),
    )
    tensor: Any = torch.Tensor
    tensor.cuda = _cuda
    tensor.is_cuda = property(lambda self: self.device.type == "remote")
    tensor.__cuda_array_interface__ = property(_array_interface)
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        storage.is_cuda = tensor.is_cuda  # type: ignore[method-assign]
    lazy: Any = vars(torch.nn.parameter)["UninitializedTensorMixin"]
    lazy._allowed_methods = [*lazy._allowed_methods, tensor.to, tensor.cuda]
    torch.serialization.register_package(19, _tag_as_cuda, _restore)
