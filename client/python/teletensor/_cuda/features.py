"""The parts of PyTorch that would take a local GPU for granted."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from teletensor._cuda.arguments import renamed, require_connection, wrap
from teletensor._custom_ops import cast_under_autocast
from teletensor._imports import when_imported, while_importing


@functools.cache
def _no_mps() -> bool:
    """Libraries prefer MPS to CUDA."""
    return False


def _patch_data_parallel() -> None:
    """Its scatter and gather are CUDA's own, so the first device takes the whole batch."""
    parallel: Any = torch.nn.DataParallel

    def start(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        torch.nn.Module.__init__(self)
        self.device_ids = list(device_ids or [0])[:1]
        self.output_device, self.dim = self.device_ids[0], dim
        self.module = module.to(self.output_device)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: x.to(self.output_device), (args, kwargs)
        )
        return self.module(*args, **kwargs)

    parallel.__init__, parallel.forward = start, forward


def _in_place_of_nccl(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    def ours(backend: Any) -> Any:
        name = str(backend).lower().replace("cuda:", "remote:")
        return name.replace("nccl", "teletensor") if "nccl" in name else backend

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        require_connection()
        if len(args) > position:
            args = (*args[:position], ours(args[position]), *args[position + 1 :])
        for key, change in (("backend", ours), ("device_id", renamed)):
            if key in kwargs:
                kwargs[key] = change(kwargs[key])
        return function(*args, **kwargs)

    return wrapper


def _refuse_triton(kernel: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"{kernel.__name__} is a Triton kernel, and a server runs no code of a client's; use the "
        "library's path in plain PyTorch, or uninstall triton so that it takes that by itself"
    )


def _patch_triton(jit: Any) -> None:
    jit.JITFunction.run = _refuse_triton


def _hide_triton(config: Any) -> None:
    """Inductor would otherwise ask Triton about this machine's GPU."""
    config.triton_disable_device_detection = True


def _patch_autocast_rules() -> None:
    """A custom op's rule for CUDA holds for the server too."""
    register, definition = torch.library.register_autocast, torch._library.custom_ops.CustomOpDef
    register_own = definition.register_autocast

    def register_for_op(op: Any, device_type: str, cast_inputs: Any, /, **kwargs: Any) -> Any:
        result = register(op, device_type, cast_inputs, **kwargs)
        if device_type == "cuda" and not isinstance(op, definition):
            overload = torch._library.utils.lookup_op(op) if isinstance(op, str) else op
            cast_under_autocast(overload, cast_inputs)
        return result

    def register_for_definition(self: Any, device_type: str, cast_inputs: torch.dtype) -> Any:
        result = register_own(self, device_type, cast_inputs)
        if device_type == "cuda":
            cast_under_autocast(self._opoverload, cast_inputs)
        return result

    vars(torch.library)["register_autocast"] = register_for_op
    definition.register_autocast = register_for_definition  # type: ignore[method-assign]


def _allow_cuda_as_device_map(pipelines: Any) -> None:
    """diffusers takes only the name of PyTorch's accelerator, which is `remote`."""
    getattr(pipelines, "SUPPORTED_DEVICE_MAP", []).append("cuda")


@contextlib.contextmanager
def _without_cuda() -> Iterator[None]:
    """For a library that would load its CUDA kernels here, and has plain ops in their place."""
    is_available = torch.cuda.is_available
    vars(torch.cuda)["is_available"] = lambda: False
    try:
        yield
    finally:
        vars(torch.cuda)["is_available"] = is_available


def patch() -> None:
    while_importing("bitsandbytes", _without_cuda)
    vars(torch.backends.mps)["is_available"] = vars(torch.mps)["is_available"] = _no_mps
    _patch_data_parallel()
    _patch_autocast_rules()
    when_imported("diffusers.pipelines.pipeline_utils", _allow_cuda_as_device_map)
    if dist.is_available():
        vars(dist)["init_process_group"] = _in_place_of_nccl(dist.init_process_group, 0)
        vars(dist)["new_group"] = _in_place_of_nccl(dist.new_group, 2)
        vars(dist)["is_nccl_available"] = lambda: True
        when_imported(
            "torch.distributed.device_mesh", lambda module: wrap(module.DeviceMesh, "__init__", 1)
        )
    when_imported("triton.runtime.jit", _patch_triton)
    when_imported("torch._inductor.config", _hide_triton)
