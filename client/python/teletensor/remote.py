"""`torch.remote`: for remote devices what `torch.cuda` is for CUDA's."""

import contextlib

import torch

from teletensor import _C

DeviceLike = torch.device | str | int | None

# Activation checkpointing restores a device's random state only if its module says this.
_initialized = True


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


def Stream(device: DeviceLike = None, priority: int = 0) -> torch.Stream:  # noqa: N802
    """A session runs everything in one order, so all of a device's streams are the same one."""
    return torch.Stream(torch.device("remote", index_of(device)), priority=priority)


def Event(enable_timing: bool = False, blocking: bool = False) -> torch.Event:  # noqa: N802
    """Making a stream wait for it costs nothing. `synchronize` and `query` wait for the server."""
    if enable_timing:
        raise NotImplementedError(
            "remote events have no timing; call torch.remote.synchronize() and read the clock"
        )
    return torch.Event("remote", blocking=blocking)


def current_stream(device: DeviceLike = None) -> torch.Stream:
    return Stream(device)


def default_stream(device: DeviceLike = None) -> torch.Stream:
    return Stream(device)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    """A context manager that makes the stream's device the current one."""
    return contextlib.nullcontext() if stream is None else device(stream.device)


def get_device_name(device: DeviceLike = None) -> str:
    """Such as "cuda:0 on gpubox:7447"."""
    return _C.device_name(index_of(device))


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
    return _C.mem_get_info(index_of(device))


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _C.max_memory_allocated(index_of(device))


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    _C.reset_peak_memory(index_of(device))


def manual_seed(seed: int) -> None:
    _C.default_generator(current_device()).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    _C.seed_all(seed % 2**64)


def initial_seed() -> int:
    return _C.default_generator(current_device()).initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _C.default_generator(index_of(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _C.default_generator(index_of(device)).set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """None, so that `torch.autocast` warns and turns itself off rather than silently do nothing."""
    return []


def _is_in_bad_fork() -> bool:
    return _C.in_forked_child()
