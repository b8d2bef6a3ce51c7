"""Snapshots of the program's remote tensors, in the form that PyTorch's memory viewer reads.

Each storage is shown as a segment of its own. How the server's allocator has laid them out, and
its kernels' scratch memory, are not known here.
"""

import os
import pickle
import sys
import traceback
from pathlib import Path
from typing import Any

from teletensor import _C

_MOST_EVENTS = 1 << 22
_SMALL_BYTES = 1 << 20

_Stack = tuple[tuple[str, int, str], ...]
_stacks: dict[_Stack, int] = {}


def current_stack() -> int:
    """The extension calls this."""
    frames = traceback.walk_stack(sys._getframe().f_back)
    stack = tuple((each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames)
    return _stacks.setdefault(stack, len(_stacks))


def record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = _MOST_EVENTS,
    **others: Any,
) -> None:
    """Keeps the latest allocations, with the Python stack of each, and the latest releases."""
    if not enabled or others.get("clear_history"):
        _C.keep_memory_history(0, False)
    if enabled:
        _C.keep_memory_history(max(min(max_entries, _MOST_EVENTS), 1), bool(context))


def _segment(device: int, address: int, size: int, frames: list[Any]) -> dict[str, Any]:
    block = {"address": address, "size": size, "requested_size": size}
    return {
        **{"device": device, "address": address, "stream": 0, "segment_pool_id": (0, 0)},
        **dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size),
        "segment_type": "large" if size > _SMALL_BYTES else "small",
        "is_expandable": False,
        "frames": frames,
        "blocks": [block | {"state": "active_allocated", "frames": frames}],
    }


def snapshot(device: Any = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    events = _C.memory_history()
    frames = {
        number: [{"filename": file, "line": line, "name": name} for file, line, name in stack]
        for stack, number in list(_stacks.items())
    }
    traces: list[list[dict[str, Any]]] = [[] for _ in range(_C.device_count())]
    origins: dict[int, list[Any]] = {}
    for index, address, change, time_us, stack in events:
        entry = {"addr": address, "size": abs(change), "stream": 0, "time_us": time_us}
        entry["frames"] = origins.setdefault(address, frames.get(stack, []))  # type: ignore[assignment]
        actions = (
            ("segment_alloc", "alloc")
            if change > 0
            else ("free_requested", "free_completed", "segment_free")
        )
        traces[index] += [entry | {"action": action} for action in actions]
    segments = [
        _segment(index, address, size, origins.get(address, []))
        for index in range(len(traces))
        for address, size in sorted(_C.live_storages(index))
    ]
    return {"segments": segments, "device_traces": traces}


def dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    Path(filename).write_bytes(pickle.dumps(snapshot()))


def memory_snapshot(mempool_id: Any = None, include_traces: bool = True) -> list[dict[str, Any]]:
    """A segment for each storage of the program's remote tensors. It costs no round trip."""
    return list(snapshot()["segments"])
