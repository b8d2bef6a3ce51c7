"""Places where PyTorch's Python code takes for granted what kind of device it has."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import DLDeviceType


def _is_remote(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "remote"


def _patch_dlpack() -> None:
    """It knows a custom device only by the name that one has before it is renamed."""
    tensor: Any = torch.Tensor
    find_device = tensor.__dlpack_device__

    @functools.wraps(find_device)
    def find_any_device(self: torch.Tensor) -> Any:
        return (
            (DLDeviceType.kDLExtDev, self.device.index) if _is_remote(self) else find_device(self)
        )

    tensor.__dlpack_device__ = find_any_device


def _patch_encoder() -> None:
    """It makes a nested tensor unless its check of the mask says not to, which ours always does."""
    encoder: Any = torch.nn.TransformerEncoder

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_remote(args[0] if args else kwargs.get("src")):
            self.mask_check = True
        return torch.nn.Module.__call__(self, *args, **kwargs)

    encoder.__call__ = call


def _patch_barrier() -> None:
    """With no options it looks for a backend for the CPU, unless the group is NCCL's."""
    group: Any = dist.ProcessGroup
    barrier = group.barrier

    def barrier_anywhere(self: Any, opts: Any = None, timeout: Any = None) -> Any:
        if {device.type for device in self._device_types} != {"remote"}:
            given = {"opts": opts, "timeout": timeout}
            return barrier(self, *(each for each in given.values() if each is not None))
        if not isinstance(opts, dist.BarrierOptions):
            timeout, opts = timeout or opts, dist.BarrierOptions()
        if timeout is not None:
            opts.timeout = timeout
        if opts.device is None:
            opts.device = torch.device("remote")
        return barrier(self, opts)

    group.barrier = barrier_anywhere


def install() -> None:
    _patch_dlpack()
    _patch_encoder()
    if dist.is_available():
        _patch_barrier()
