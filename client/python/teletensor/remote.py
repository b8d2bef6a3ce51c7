"""`torch.remote`: for remote devices what `torch.cuda` is for CUDA's."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import torch

from teletensor import _C
from teletensor._explain import get_sync_debug_mode as get_sync_debug_mode
from teletensor._explain import set_sync_debug_mode as set_sync_debug_mode
from teletensor._graphs import Graph as Graph
from teletensor._graphs import graph as graph
from teletensor._graphs import graph_pool_handle as graph_pool_handle
from teletensor._graphs import is_current_stream_capturing as is_current_stream_capturing
from teletensor._memory_history import memory_snapshot as memory_snapshot

DeviceLike = torch.device | str | int | None

# Activation checkpointing restores a device's random state only if its module says this.
_initialized = True
_cpu_seed: int | None = None
_memory_fractions: dict[int, float] = {}


def index_of(device: DeviceLike) -> int:
    """A device's index; the current device's if it has none."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "remote":
            raise ValueError(f"{device} is not a remote device; teletensor.connect() returns one")
        device = device.index
    return current_device() if device is None or device < 0 else device


def is_available() -> bool:
    """Whether a server has been connected."""
    return device_count() > 0


def _lazy_init() -> None:
    """Without this, torch 2.11's `torch.accelerator.synchronize` returns without waiting."""


def is_initialized() -> bool:
    return is_available()


def device_count() -> int:
    return _C.device_count()


def current_device() -> int:
    """The index that "remote" stands for on this thread."""
    return _C.current_device()


def set_device(device: DeviceLike) -> None:
    _C.set_device(index_of(device))


class device:  # noqa: N801  # named as in torch.cuda
    """A context manager that makes a device the current one."""

    def __init__(self, device: DeviceLike) -> None:
        self._index = index_of(device)
        self._previous = self._index

    def __enter__(self) -> None:
        self._previous = current_device()
        set_device(self._index)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


class Stream(torch.Stream):
    """A session runs everything in one order, so all of a device's streams are the same one."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> Self:
        make: Any = super().__new__
        stream: Self = make(cls, torch.device("remote", index_of(device)), priority=priority)
        return stream


class _EventClass(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Event)


class Event(torch.Event, metaclass=_EventClass):
    """Recording and `query` never wait. A timed one reads the server's clock."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> Any:
        # `elapsed_time` takes no subclass.
        return torch.Event("remote", enable_timing=enable_timing, blocking=blocking)

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        pass


def current_stream(device: DeviceLike = None) -> torch.Stream:
    return Stream(device)


def default_stream(device: DeviceLike = None) -> torch.Stream:
    return Stream(device)


def set_stream(stream: torch.Stream) -> None:
    set_device(stream.device)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    """A context manager that makes the stream's device the current one."""
    return contextlib.nullcontext() if stream is None else device(stream.device)


def get_device_name(device: DeviceLike = None) -> str:
    """Such as "cuda:0 on gpubox:7447"."""
    return _C.device_name(index_of(device))


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """What a device doesn't tell has its default. A CPU's multiprocessors are its cores."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 0
    shared_memory_per_block_optin: int = 0
    shared_memory_per_multiprocessor: int = 0
    L2_cache_size: int = 0
    clock_rate: int = 0
    memory_clock_rate: int = 0
    memory_bus_width: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_domain_id: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0

    @property
    def gcnArchName(self) -> str:  # noqa: N802
        """As on CUDA. Inductor reads it under `use_as_cuda`, if PyTorch was built for the CPU."""
        return self.name


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    """The GPU's compute capability. A CPU gives (8, 0), the first that has bfloat16."""
    return divmod(_C.architecture(index_of(device)) or 80, 10)


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    """It costs three round trips. `total_memory` is as in `mem_get_info`."""
    others = _figures(device, [field.name for field in dataclasses.fields(DeviceProperties)[4:]])
    major, minor = get_device_capability(device)
    return DeviceProperties(
        get_device_name(device), major, minor, mem_get_info(device)[1], **others
    )


def _figures(device: DeviceLike, names: list[str]) -> dict[str, int]:
    """Those that the server knows."""
    index = index_of(device)
    if _C.protocol(index) < 6:
        return {}
    with torch.utils._python_dispatch._disable_current_modes():  # A compiler may be tracing.
        values = _C.figures(index, names).tolist()
    return {name: value for name, value in zip(names, values, strict=True) if value >= 0}


def _figure(device: DeviceLike, name: str, what: str) -> int:
    if (value := _figures(device, [name]).get(name)) is None:
        raise NotImplementedError(
            f"{get_device_name(device)} doesn't tell its {what}; that takes a GPU, on NVIDIA's "
            "also NVML, and a teletensor there that is as new as this one"
        )
    return value


def utilization(device: DeviceLike = None) -> int:
    """The percentage of the last moment in which any program's kernel ran.

    This and the next five cost a round trip. A CPU device gives its machine's figures.
    """
    return _figure(device, "utilization", "utilization")


def device_memory_used(device: DeviceLike = None) -> int:
    """In bytes, by every program."""
    return _figure(device, "device_memory_used", "use of memory")


def memory_usage(device: DeviceLike = None) -> int:
    """The percentage of the last moment in which its memory was being read or written."""
    return _figure(device, "memory_usage", "memory's utilization")


def temperature(device: DeviceLike = None) -> int:
    """In degrees Celsius."""
    return _figure(device, "temperature", "temperature")


def power_draw(device: DeviceLike = None) -> int:
    """In milliwatts."""
    return _figure(device, "power_draw", "power")


def clock_rate(device: DeviceLike = None) -> int:
    """Of its multiprocessors, in MHz."""
    return _figure(device, "sm_clock", "clock rate")


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return including_emulation or get_device_capability() >= (8, 0)


def synchronize(device: DeviceLike = None) -> None:
    """Waits until the device's server has run all that was sent, and raises if any of it failed."""
    _C.synchronize(index_of(device))


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that this process's tensors take on the device. Costs no round trip."""
    return _C.memory_allocated(index_of(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that you may still allocate, and your quota or else the device's size.

    The quota covers all of your sessions. It costs a round trip.
    """
    return torch.accelerator.get_memory_info(_connected(device))


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Limits this process's tensors to that share of the total of `mem_get_info`."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _C.cap_memory(
        index_of(device), int(fraction * mem_get_info(device)[1]) if fraction < 1 else 2**62
    )
    _memory_fractions[index_of(device)] = fraction


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    return _memory_fractions.get(index_of(device), 1.0)


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _C.max_memory_allocated(index_of(device))


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_connected(device))


def memory_reserved(device: DeviceLike = None) -> int:
    """What the session holds of the device, with the freed memory that it keeps for reuse.

    It costs a round trip.
    """
    return torch.accelerator.memory_reserved(_connected(device))


def max_memory_reserved(device: DeviceLike = None) -> int:
    return torch.accelerator.max_memory_reserved(_connected(device))


def empty_cache() -> None:
    """Has every server give the freed memory that it keeps back to its devices. It doesn't wait."""
    if is_available():
        torch.accelerator.empty_cache()


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    pass


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    """Only the current and peak bytes, over all pools, are counted. It costs a round trip."""
    return torch.accelerator.memory_stats(_connected(device))


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    now, peak = memory_allocated(device), max_memory_allocated(device)
    return (
        f"{get_device_name(device)}: {now:,} bytes in tensors, and {peak:,} at the peak; "
        f"{memory_reserved(device):,} reserved"
    )


def _connected(device: DeviceLike) -> int:
    """Its index, checked first, since until `connect` the accelerator is another."""
    get_device_name(device)
    return index_of(device)


def _follow_cpu_seed() -> None:
    """Until the first `connect`, `torch.manual_seed` doesn't reach the device by itself."""
    global _cpu_seed
    if not is_available() and _cpu_seed != torch.initial_seed():
        _cpu_seed = torch.initial_seed()
        _C.seed_all(_cpu_seed)


def _generator(device: DeviceLike = None) -> torch.Generator:
    _follow_cpu_seed()
    return _C.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    _follow_cpu_seed()
    _C.seed_all(seed % 2**64)


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    _C.seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return _C.in_forked_child()
