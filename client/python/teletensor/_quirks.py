"""Places where PyTorch's Python code takes for granted what kind of device it has."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import DLDeviceType

from teletensor._imports import when_imported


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


def _padding_left_out(
    encoder: Any,
    src: Any,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> torch.Tensor | None:
    """The positions that an encoder's fast path leaves out, if a GPU would take that path."""
    first = encoder.layers[0]
    if (
        src_key_padding_mask is None
        or mask is not None
        or src.dim() != 3
        or first.training
        or not getattr(encoder, "use_nested_tensor", False)
        or not torch.backends.mha.get_fastpath_enabled()
        or torch.is_autocast_enabled("remote")
        or (torch.is_grad_enabled() and any(t.requires_grad for t in (src, *first.parameters())))
    ):
        return None
    padding: torch.Tensor = src_key_padding_mask.bool()
    if not getattr(encoder, "mask_check", True):
        return padding
    return padding & (padding[:, 1:] >= padding[:, :-1]).all()  # It must all be at the ends.


def _patch_encoder() -> None:
    """It makes a nested tensor unless its check of the mask says not to, which ours always does.

    That tensor would have come back with zeros for its padding, which a decoder or a mean over all
    positions then sees. So the same zeros are put in here.
    """
    encoder: Any = torch.nn.TransformerEncoder

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_remote(args[0] if args else kwargs.get("src")):
            return torch.nn.Module.__call__(self, *args, **kwargs)
        checks_mask, self.mask_check = getattr(self, "mask_check", True), True
        try:
            output = torch.nn.Module.__call__(self, *args, **kwargs)
        finally:
            self.mask_check = checks_mask
        is_stock = type(self).forward is encoder.forward
        padding = _padding_left_out(self, *args, **kwargs) if is_stock else None
        if padding is None:
            return output
        zeros = torch.zeros_like(output)
        return torch.where(
            padding[..., None], zeros if self.norm is None else self.norm(zeros), output
        )

    encoder.__call__ = call


def _patch_chunked_loss() -> None:
    """It sums half-precision values in float32 only on the devices that it knows by name."""
    options: Any = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if (adjust := getattr(options, "_adjust", None)) is None:
        return

    @functools.wraps(adjust)
    def adjust_as_for_the_cpu(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get("device"), "type", None) == "remote":
            kwargs["device"] = torch.device("cpu")
        return adjust(self, *args, **kwargs)

    options._adjust = adjust_as_for_the_cpu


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


def _patch_hook_check() -> None:
    """DDP refuses its hooks for bfloat16, by their names, unless this machine has NCCL."""
    parallel: Any = torch.nn.parallel.DistributedDataParallel
    check = parallel._check_comm_hook

    def check_for_any_device(self: Any, hook: Any) -> None:
        if self.device_type == "remote" and callable(hook):
            hook = functools.wraps(hook)(functools.partial(hook))
            hook.__name__ = "hook"
        check(self, hook)

    parallel._check_comm_hook = check_for_any_device


def _patch_checkpoint_writer(filesystem: Any) -> None:
    """It copies to the CPU only from one kind of device, and this machine's own GPU comes first."""
    loader = filesystem._OverlappingCpuLoader
    start = loader.__init__

    def start_for_remote(self: Any, resolve_fun: Any, *args: Any, **kwargs: Any) -> None:
        def resolve(item: object) -> torch.Tensor:
            tensor: torch.Tensor = resolve_fun(item)
            return tensor if _is_remote(tensor) else tensor.cpu()

        start(self, resolve, *args, **kwargs)

    loader.__init__ = start_for_remote
    filesystem._get_available_device_type = lambda: "remote"


def _patch_hub_kernels(module: Any) -> None:
    """transformers looks on its hub for a device's kernels, and refuses an unknown device."""
    if (kernelize := getattr(module, "_kernels_kernelize", None)) is None:
        return

    def kernelize_unless_remote(model: Any, **options: Any) -> Any:
        return model if options.get("device") == "remote" else kernelize(model, **options)

    module._kernels_kernelize = kernelize_unless_remote


def install() -> None:
    when_imported("transformers.integrations.hub_kernels", _patch_hub_kernels)
    _patch_dlpack()
    _patch_encoder()
    _patch_chunked_loss()
    if dist.is_available():
        _patch_barrier()
        _patch_hook_check()
        when_imported("torch.distributed.checkpoint.filesystem", _patch_checkpoint_writer)
