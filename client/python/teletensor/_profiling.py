"""Puts the server's times into `torch.profiler`'s tables and traces. See device/profiling.h.

PyTorch's profiler records this process, as it would with no device. The server's work is added to
its results afterwards, in the form that CUDA's kernels have there.
"""

import collections
import functools
import gzip
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._C._autograd import DeviceType
from torch._C._profiler import ProfilerActivity
from torch.autograd.profiler_util import FunctionEvent

import teletensor
from teletensor import _C

_LAUNCH = "teletensor::launch"
_MOST_LAUNCHES = 1 << 20
# In a trace a device is a process. These numbers are above any real one's.
_FIRST_PROCESS = 1 << 23


class _Work(NamedTuple):
    tag: int
    op: str
    device: int
    start_ns: int
    duration_ns: int

    @property
    def is_copy(self) -> bool:
        return self.op.startswith("Memcpy")

    @property
    def name(self) -> str:
        return self.op if self.is_copy else f"{self.op} on the server"


def _lined_up(
    work: list[_Work], launched_us: dict[int, float], base_ns: int
) -> list[tuple[_Work, float]]:
    """Each with its start in microseconds after `base_ns`.

    A link that is slower one way puts the server's clock off. But no op starts before it is sent.
    """
    starts = [(each, (each.start_ns - base_ns) / 1000) for each in work]
    shifts: dict[int, float] = collections.defaultdict(float)
    for each, start in starts:
        shifts[each.device] = max(shifts[each.device], launched_us.get(each.tag, start) - start)
    return [(each, start + shifts[each.device]) for each, start in starts]


def _find_launchers(events: list[FunctionEvent]) -> dict[int, FunctionEvent]:
    """By tag, the innermost event around each launch. The events come in the order of starts."""
    launchers = {}
    stacks: dict[int, list[FunctionEvent]] = collections.defaultdict(list)
    for event in events:
        if event.is_async or event.device_type != DeviceType.CPU:
            continue
        stack = stacks[event.thread]
        while stack and stack[-1].time_range.end < event.time_range.end:
            stack.pop()
        if event.name != _LAUNCH:
            stack.append(event)
        elif stack:
            launchers[event.sequence_nr] = stack[-1]
    return launchers


def _without_repeats(events: list[FunctionEvent], launchers: set[int]) -> list[FunctionEvent]:
    """An op may run again inside itself here, and PyTorch would keep only that one's kernels."""
    kept: list[FunctionEvent] = []
    latest: dict[tuple[int, str], FunctionEvent] = {}
    for event in events:
        outer = latest.get((event.thread, event.name))
        if id(event) in launchers:
            latest[event.thread, event.name] = event
        elif outer and event.time_range.end <= outer.time_range.end:
            continue
        kept.append(event)
    return kept


def _with_server_events(profile: Any, events: list[FunctionEvent]) -> list[FunctionEvent]:
    launchers = _find_launchers(events)
    launched = {each.sequence_nr: each.time_range.start for each in events if each.name == _LAUNCH}
    events = [each for each in events if each.name != _LAUNCH]
    events = _without_repeats(events, set(map(id, launchers.values())))
    kind = DeviceType.CUDA if profile.use_device == "cuda" else DeviceType.PrivateUse1
    base_ns = profile.kineto_results.trace_start_ns()
    for work, start in _lined_up(profile._server_work, launched, base_ns):
        duration = work.duration_ns / 1000
        if launcher := launchers.get(work.tag):
            launcher.append_kernel(work.name, work.device, duration)
        events.append(
            FunctionEvent(
                id=work.tag,
                name=work.name,
                trace_name=work.name,
                thread=0,
                start_us=start,
                end_us=start + duration,
                use_device=profile.use_device,
                device_type=kind,
                device_index=work.device,
                device_resource_id=0,
                stack=[],
                input_shapes=[],
            )
        )
    return sorted(events, key=lambda each: (each.time_range.start, -each.time_range.end))


def _add_to_trace(work: list[_Work], trace: dict[str, Any]) -> None:
    events = trace["traceEvents"]
    launches = {
        each["args"]["Sequence number"]: each for each in events if each.get("name") == _LAUNCH
    }
    for device in sorted({each.device for each in work}):
        label = {"ph": "M", "pid": _FIRST_PROCESS + device, "tid": 0}
        name = f"remote:{device} ({_C.device_name(device)})"
        events.append(label | {"name": "process_name", "args": {"name": name}})
        events.append(label | {"name": "thread_name", "args": {"name": "stream 0"}})
    launched = {tag: each["ts"] for tag, each in launches.items()}
    for each, start in _lined_up(work, launched, trace.get("baseTimeNanoseconds", 0)):
        place = {"pid": _FIRST_PROCESS + each.device, "tid": 0, "ts": start}
        details = {"device": each.device, "stream": 0, "correlation": each.tag}
        category = "gpu_memcpy" if each.is_copy else "kernel"
        span = {"ph": "X", "cat": category, "name": each.name, "dur": each.duration_ns / 1000}
        events.append(place | span | {"args": details})
        if launch := launches.pop(each.tag, None):
            arrow = {"id": each.tag, "cat": "ac2g", "name": "ac2g"}
            events.append({key: launch[key] for key in place} | arrow | {"ph": "s"})
            events.append(place | arrow | {"ph": "f", "bp": "e"})


def _start_object(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """PyTorch would look for a profiler of the device's own on this machine."""
    device = "cuda" if kwargs.get("use_cuda") else kwargs.get("use_device")
    is_ours = device == "remote" or (device == "cuda" and teletensor._cuda.is_patched())
    if is_ours:
        kwargs = {key: each for key, each in kwargs.items() if key != "use_cuda"}
        kwargs |= {"use_device": None, "use_cpu": True}
    original(self, *args, **kwargs)
    self._follows_servers, self._is_remote, self._server_work = device is not None, is_ours, []
    if is_ours:
        self.use_device = device


def _start_trace(original: Any, self: Any) -> None:
    original(self)
    if not getattr(self, "_follows_servers", False):
        return
    if any(_C.protocol(index) < 6 for index in range(_C.device_count())):
        message = "the profile will lack a server's times; upgrade teletensor there"
        warnings.warn(message, stacklevel=1)
    _C.start_profile()
    _C.report_memory_to_profiler(self.profile_memory)


def _stop_recording(original: Any, self: Any, *exception: object) -> None:
    """PyTorch would first wait for the current device, and go on recording if that raised."""
    device = self.use_device
    self._hidden_device, self.use_device = device, None if self._is_remote else device
    try:
        original(self, *exception)
    finally:
        self.use_device = device


def _stop_trace(original: Any, self: Any, *exception: object) -> Any:
    if not (self.enabled and getattr(self, "_follows_servers", False)):
        return original(self, *exception)
    _C.report_memory_to_profiler(False)
    self._server_work = []
    try:
        self._server_work = list(map(_Work._make, _C.finish_profile()))
    finally:
        _stop_recording(original, self, *exception)
    if len(self._server_work) == _MOST_LAUNCHES:
        message = f"the profile has the server's times for only its first {_MOST_LAUNCHES:,} ops"
        warnings.warn(message, stacklevel=1)
    return False


def _parse_results(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not getattr(self, "_follows_servers", False):
        return original(self, *args, **kwargs)
    self.use_device = self._hidden_device  # A profile that accumulates is parsed as it stops.
    return _with_server_events(self, original(self, *args, **kwargs))


def _export_trace(original: Any, self: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    original(self, path, *args, **kwargs)
    if not getattr(self, "_server_work", None):
        return
    data = Path(path).read_bytes()
    is_packed = data.startswith(b"\x1f\x8b")
    text = (gzip.decompress(data) if is_packed else data).decode(errors="replace")
    trace = json.loads(text, strict=False)
    _add_to_trace(self._server_work, trace)
    data = json.dumps(trace).encode()
    Path(path).write_bytes(gzip.compress(data) if is_packed else data)


def _toggle(original: Any, self: Any, enabled: bool, activities: Any) -> None:
    activities = set(activities)
    if getattr(self, "_follows_servers", False) and _activity() in activities:
        _C.pause_profile(not enabled)
        activities.remove(_activity())
    if activities:
        original(self, enabled, activities)


def _activity() -> ProfilerActivity:
    return ProfilerActivity.CUDA if teletensor._cuda.is_patched() else ProfilerActivity.PrivateUse1


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def install() -> None:
    profile = torch.autograd.profiler.profile
    _wrap(profile, "__init__", _start_object)
    _wrap(profile, "_start_trace", _start_trace)
    _wrap(profile, "__exit__", _stop_trace)
    _wrap(profile, "_parse_kineto_results", _parse_results)
    _wrap(profile, "export_chrome_trace", _export_trace)
    _wrap(profile, "toggle_collection_dynamic", _toggle)
    for module in (torch.profiler, torch.profiler.profiler):
        _wrap(module, "supported_activities", lambda original: original() | {_activity()})
