"""Finds the lines of a program that wait for its server or move its data."""

import atexit
import contextlib
import contextvars
import dataclasses
import linecache
import math
import os
import site
import sys
import sysconfig
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Self

import torch

from teletensor import _C
from teletensor.errors import Error

_CURES = {
    "item": "log it with teletensor.later, or read several at once with teletensor.to_cpu",
    "download": "read less, log it with teletensor.later, or read several with teletensor.to_cpu",
    "later": "it does not wait, and costs only its bytes",
    "result": "ask for the result a few steps later, or use add_done_callback",
    "token": "generate runs ahead, and waits only at its ends or while the server is behind",
    "upload": "move it once and keep it there, or send a narrower dtype",
    "synchronize": "drop it unless you are timing: reads wait by themselves",
    "memory": "memory_allocated() needs no round trip",
    "room": "the device is nearly full, so the call makes sure that it fits; free some memory",
    "file": "a failed op must not cost a file its contents; read a result first, or append",
}
_SHAPE_CURE = "its result depends on the data; try torch.where or a mask of fixed size"
_SCALER_CURE = (
    "GradScaler must know whether to step; give the optimizer fused=True, or use bfloat16"
)
_SHOWN_LINES = 20
# A transfer this small takes no longer than a round trip does.
_SMALL_BYTES = 1 << 16
_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (
        *(sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()),
        *(Path(torch.__file__).parent, Path(__file__).parent),
    )
)

_lock = threading.RLock()
_running: list["Explanation"] = []
_sync_debug_mode = 0
_advice = contextvars.ContextVar("advice", default="")


@dataclasses.dataclass
class Cost:
    """What one line has cost for one reason."""

    file: str
    line: int
    cause: str
    """item, download, upload, later, result, token, synchronize, memory, room, file, or an op."""
    by_way_of: str
    """The line in a library that did it, if the user's line only called that."""
    device: int
    round_trips: int = 0
    bytes: int = 0
    seconds: float = 0.0
    """Spent in those calls, which includes waiting for the server to compute."""
    lost_seconds: float = 0.0
    """The part of that which is the link's doing."""
    advice: str = ""
    """A cure for this very case, if one is known."""

    @property
    def cure(self) -> str:
        return self.advice or _CURES.get(self.cause, _SHAPE_CURE)


class Explanation:
    """Collects costs from all threads until it is stopped. `str` gives the table."""

    def __init__(self) -> None:
        self._costs: dict[tuple[str, int, str, str, int], Cost] = {}
        self._round_trip_seconds: dict[int, float] = {}
        self._pid = os.getpid()
        with _lock:
            _running.append(self)
            _C.set_explaining(True)
        atexit.register(self._finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._finish()

    def stop(self) -> None:
        """Prints nothing."""
        atexit.unregister(self._finish)
        with _lock:
            if self in _running:
                _running.remove(self)
            _follow_demand()

    @property
    def costs(self) -> list[Cost]:
        """The dearest first."""
        with _lock:
            costs = [dataclasses.replace(cost) for cost in self._costs.values()]
        for cost in costs:
            is_bulk = cost.bytes > _SMALL_BYTES * max(cost.round_trips, 1)
            floor = cost.round_trips * self._round_trip(cost.device) if cost.round_trips else 0
            cost.lost_seconds = cost.seconds if is_bulk else min(cost.seconds, floor)
        return sorted(costs, key=lambda cost: (-cost.lost_seconds, -cost.bytes))

    def __repr__(self) -> str:
        if not (costs := self.costs):
            return "teletensor: no line has waited for a server or moved data"
        lines = [f"{'lost':>9} {'waited':>9} {'round trips':>12} {'bytes':>15}  line"]
        for cost in costs[:_SHOWN_LINES]:
            source = linecache.getline(cost.file, cost.line).strip()[:80]
            inside = f" in {cost.by_way_of}" if cost.by_way_of else ""
            lines += [
                f"{cost.lost_seconds:7.3f} s {cost.seconds:7.3f} s {cost.round_trips:12,} "
                f"{cost.bytes:15,}  {Path(cost.file).name}:{cost.line}: {source}",
                f"{'':50}{cost.cause}{inside}: {cost.cure}",
            ]
        lines.append(
            f"{sum(c.lost_seconds for c in costs):7.3f} s {sum(c.seconds for c in costs):7.3f} s "
            f"{sum(c.round_trips for c in costs):12,} {sum(c.bytes for c in costs):15,}  in all"
            + (f", with {len(costs) - _SHOWN_LINES} more lines" if costs[_SHOWN_LINES:] else "")
        )
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)

    def _finish(self) -> None:
        self.stop()
        if os.getpid() == self._pid:
            print(self, file=sys.stderr)

    def _round_trip(self, device: int) -> float:
        """The quickest of a few waits for an idle server."""
        if device not in self._round_trip_seconds:
            times = [math.inf]
            _C.set_explaining(False)
            try:
                with contextlib.suppress(Error):
                    for _ in range(5):
                        start = time.perf_counter()
                        _C.synchronize(device)
                        times.append(time.perf_counter() - start)
            finally:
                _follow_demand()
            self._round_trip_seconds[device] = min(times)
        return self._round_trip_seconds[device]


def explain() -> Explanation:
    """Starts to note which of your lines cost round trips and bytes.

    The table goes to standard error at the end of a `with` block, or else of the program.
    """
    return Explanation()


def _follow_demand() -> None:
    _C.set_explaining(bool(_running or _sync_debug_mode))


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """With "warn" or 1, a read or an op that has waited warns. With "error" or 2 it raises."""
    global _sync_debug_mode
    modes = ("default", "warn", "error")
    if debug_mode not in (*modes, 0, 1, 2):
        raise RuntimeError(f"debug_mode is {debug_mode!r}; give 0, 1, 2, or one of {modes}")
    _sync_debug_mode = modes.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
    _follow_demand()


def get_sync_debug_mode() -> int:
    return _sync_debug_mode


@contextlib.contextmanager
def curing(advice: str) -> Iterator[None]:
    """The waits within get this in place of their usual cure."""
    token = _advice.set(advice)
    try:
        yield
    finally:
        _advice.reset(token)


def _blame(frame: FrameType | None) -> tuple[str, int, str]:
    """The user's innermost line, and the innermost in a library other than torch below it."""
    inside = None
    while frame and frame.f_code.co_filename.startswith((*_LIBRARIES, "<frozen")):
        if not inside and not frame.f_code.co_filename.startswith((*_LIBRARIES[-2:], "<frozen")):
            inside = frame
        frame = frame.f_back
    if not frame:  # A library's own thread.
        frame, inside = inside, None
    by_way_of = f"{inside.f_globals.get('__name__')}:{inside.f_lineno}" if inside else ""
    return (frame.f_code.co_filename, frame.f_lineno, by_way_of) if frame else ("torch", 0, "")


def _is_scalers_check(frame: FrameType) -> bool:
    codes = (each.f_code for each, _line in traceback.walk_stack(frame))
    return any(code.co_qualname.startswith("GradScaler._maybe_opt_step.") for code in codes)


def record(cause: str, device: int, round_trips: int, size_bytes: int, seconds: float) -> None:
    """The extension calls this."""
    if not (round_trips or size_bytes):
        return
    if _sync_debug_mode and round_trips and (cause in ("item", "download") or "::" in cause):
        message = f"called a synchronizing operation: {cause} has waited for the server"
        if _sync_debug_mode == 2:
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
    file, line, by_way_of = _blame(sys._getframe())
    key = (file, line, cause, by_way_of, device)
    in_scaler = cause == "item" and _is_scalers_check(sys._getframe())
    advice = _SCALER_CURE if in_scaler else _advice.get() if round_trips else ""
    with _lock:
        for explanation in _running:
            cost = explanation._costs.setdefault(key, Cost(*key))
            cost.round_trips += round_trips
            cost.bytes += size_bytes
            cost.advice = advice or cost.advice
            cost.seconds += seconds
