"""Points `torch.cuda` at `torch.remote`."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from teletensor import _memory_history, remote
from teletensor._cuda.arguments import renamed, require_connection

_WITH_A_SERVER = """
    current_device current_stream default_stream device_count get_device_capability get_device_name
    get_device_properties get_rng_state get_rng_state_all initial_seed manual_seed
    max_memory_allocated max_memory_reserved mem_get_info memory_allocated memory_reserved
    memory_stats memory_summary reset_accumulated_memory_stats reset_peak_memory_stats seed seed_all
    set_device set_rng_state set_rng_state_all set_stream stream synchronize
    clock_rate device_memory_used memory_usage power_draw temperature utilization
    get_per_process_memory_fraction set_per_process_memory_fraction
"""
_WITHOUT = """
    _is_in_bad_fork empty_cache graph graph_pool_handle is_bf16_supported
    is_current_stream_capturing is_initialized manual_seed_all memory_snapshot
    get_sync_debug_mode set_sync_debug_mode
"""
# There is nothing for these to do, or to count.
_IDLE = "ipc_collect reset_accumulated_host_memory_stats reset_peak_host_memory_stats"
_EMPTY = "host_memory_stats host_memory_stats_as_nested_dict"
# Libraries test these for features. They are the CUDA that servers are built with, and the first
# NCCL to have all of the reductions that the backend "teletensor" has.
_CUDA_VERSION = "13.0"
_NCCL_VERSION = (2, 11, 0)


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


class _StreamContext(_Device):
    def __init__(self, stream: torch.Stream | None) -> None:
        super().__init__(None if stream is None else stream.device)


class _DefaultGenerators(Sequence[torch.Generator]):
    def __len__(self) -> int:
        return remote.device_count()

    def __getitem__(self, index: Any) -> Any:
        require_connection()
        return [remote._generator(each) for each in range(len(self))][index]


def _nested_memory_stats(device: remote.DeviceLike = None) -> dict[str, Any]:
    nest: dict[str, Any] = {}
    for key, value in remote.memory_stats(device).items():
        *path, last = key.split(".")
        functools.reduce(lambda inner, name: inner.setdefault(name, {}), path, nest)[last] = value
    return nest


def _list_processes(device: remote.DeviceLike = None) -> str:
    """Other users' processes are not this one's to see."""
    own = f"process {os.getpid():>10d} uses {remote.memory_reserved(device) / 2**20:>12.3f} MB"
    return f"GPU:{remote.index_of(device)}\n{own} GPU memory"


def _list_architectures() -> list[str]:
    capabilities = map(remote.get_device_capability, range(remote.device_count()))
    return sorted({f"sm_{major}{minor}" for major, minor in capabilities})


def _can_reach(device: remote.DeviceLike, peer_device: remote.DeviceLike) -> bool:
    """A copy between any two remote devices stays off this machine."""
    return remote._connected(device) != remote._connected(peer_device)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def patch() -> None:
    names: dict[str, Any] = {name: getattr(remote, name) for name in _WITHOUT.split()}
    names |= {name: _served(getattr(remote, name)) for name in _WITH_A_SERVER.split()}
    names |= dict.fromkeys(_IDLE.split(), _nothing) | dict.fromkeys(_EMPTY.split(), lambda: {})
    names |= {
        "can_device_access_peer": _served(_can_reach),
        "default_generators": _DefaultGenerators(),
        "get_allocator_backend": lambda: "native",
        "get_arch_list": _served(_list_architectures),
        "list_gpu_processes": _served(_list_processes),
        "memory_stats_as_nested_dict": _served(_nested_memory_stats),
        "StreamContext": _StreamContext,
        "_dump_snapshot": _memory_history.dump_snapshot,
        "_record_memory_history": _memory_history.record_memory_history,
        "_snapshot": _memory_history.snapshot,
    }
    names |= dict.fromkeys(
        ("reset_max_memory_allocated", "reset_max_memory_cached"), names["reset_peak_memory_stats"]
    )
    names |= {"Stream": _Stream, "Event": _Event, "device": _Device, "init": require_connection}
    names |= {"is_available": lambda: True, "device_of": lambda tensor: _Device(tensor.device)}
    names["CUDAGraph"] = remote.Graph
    for owner in (
        torch.cuda,
        torch.cuda.graphs,
        torch.cuda.memory,
        torch.cuda.random,
        torch.cuda.streams,
    ):
        vars(owner).update({name: names[name] for name in names.keys() & vars(owner).keys()})
    vars(torch.cuda.nvtx).update(
        dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), _nothing),
    )
    vars(torch.cuda.profiler).update(start=_nothing, stop=_nothing)  # They are for Nsight too.
    vars(torch.cuda.nccl)["version"] = lambda: _NCCL_VERSION
    vars(torch.version)["cuda"] = torch.version.cuda or _CUDA_VERSION
