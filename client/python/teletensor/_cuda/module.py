"""Points `torch.cuda` at `torch.remote`."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from teletensor import remote
from teletensor._cuda.arguments import renamed, require_connection

_WITH_A_SERVER = """
    current_device current_stream default_stream device_count get_device_capability get_device_name
    get_device_properties get_rng_state get_rng_state_all initial_seed manual_seed
    max_memory_allocated max_memory_reserved mem_get_info memory_allocated memory_reserved
    memory_stats memory_summary reset_accumulated_memory_stats reset_peak_memory_stats seed seed_all
    set_device set_rng_state set_rng_state_all set_stream stream synchronize
"""
_WITHOUT = """
    _is_in_bad_fork empty_cache graph graph_pool_handle is_bf16_supported
    is_current_stream_capturing manual_seed_all
"""
_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


def _served(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        require_connection()
        return function(*map(renamed, args), **{key: renamed(each) for key, each in kwargs.items()})

    return wrapper


class _Stream(remote.Stream):
    def __new__(cls, device: Any = None, priority: int = 0) -> Any:
        require_connection()
        return super().__new__(cls, renamed(device), priority)


class _Event(remote.Event):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        require_connection()
        return super().__new__(cls, *args, **kwargs)


class _Device(remote.device):
    """Any other kind of device changes nothing."""

    def __init__(self, device: Any) -> None:
        require_connection()
        device = renamed(device)
        is_other = isinstance(device, str | torch.device) and torch.device(device).type != "remote"
        super().__init__(None if is_other else device)


class _TensorType(type):
    """Such as `torch.cuda.FloatTensor`."""

    on_cpu: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any) -> Any:
        return cls.on_cpu(*args).cuda()

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def _patch_tensor_types() -> None:
    for name in (f"{each}Tensor" for each in _TENSOR_TYPES.split()):
        on_cpu = getattr(torch, name)
        setattr(torch.cuda, name, _TensorType(name, (), {"on_cpu": on_cpu, "dtype": on_cpu.dtype}))
    tensor: Any = torch.Tensor
    convert = tensor.type

    def convert_anywhere(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
            dtype = getattr(torch.cuda, dtype.removeprefix("torch.cuda."))
        if isinstance(dtype, _TensorType):
            return self.to(self.device if self.is_cuda else "cuda", dtype.dtype)
        return convert(self) if dtype is None else convert(self, dtype, *args, **kwargs)

    tensor.type = convert_anywhere


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "this needs CUDA on this machine, but the GPU is a server's: CUDA extensions and raw "
        "device memory can't be used. Take the program's path in plain PyTorch"
    )


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def patch() -> None:
    names: dict[str, Any] = {name: getattr(remote, name) for name in _WITHOUT.split()}
    names |= {name: _served(getattr(remote, name)) for name in _WITH_A_SERVER.split()}
    names["_lazy_init"] = _refuse
    names["ipc_collect"] = _nothing
    names |= dict.fromkeys(
        ("reset_max_memory_allocated", "reset_max_memory_cached"), names["reset_peak_memory_stats"]
    )
    names |= {"Stream": _Stream, "Event": _Event, "device": _Device, "init": require_connection}
    names |= {"is_available": lambda: True, "device_of": lambda tensor: _Device(tensor.device)}
    names["CUDAGraph"] = remote.Graph
    for owner in (torch.cuda, torch.cuda.graphs, torch.cuda.memory, torch.cuda.random):
        vars(owner).update({name: names[name] for name in names.keys() & vars(owner).keys()})
    vars(torch.cuda.nvtx).update(
        dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), _nothing),
    )
    _patch_tensor_types()
