"""Shows a progress bar in a notebook, once uploads have kept a cell waiting for a second."""

import dataclasses
import functools
import itertools
import sys
import threading
import time
from typing import Any

import torch

from teletensor import _C

_PATIENCE_SECONDS = 1.0
_REFRESH_SECONDS = 0.2


@dataclasses.dataclass
class _Run:
    """Uploads that follow each other with no long pause, such as those of a model's weights."""

    cell: int
    started: float
    last_seen: float
    finished_bytes: int = 0
    waited_seconds: float = 0.0
    is_waiting: bool = False
    shown_at: float = 0.0
    display: Any = None


_run: _Run | None = None
_module_bytes: int | None = None  # Of the module that is being moved, if one is.


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


def _show(run: _Run, done: int, total: int) -> None:
    rate = done / max(run.last_seen - run.started, 1e-3)
    text = f"Uploaded {done / 1e6:,.0f} of {total / 1e6:,.0f} MB, at {rate / 1e6:,.1f} MB/s"
    if 0 < done < total:
        text += f", {(total - done) / rate:,.0f} s left"
    bar = f'<progress value="{done}" max="{total}"></progress> {text}'
    forms = {"text/plain": text, "text/html": bar}
    run.shown_at = run.last_seen
    if run.display is None:
        run.display = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
    else:
        run.display.update(forms, raw=True)


def report(done: int, size: int) -> None:
    """The extension calls this while an upload waits, and when all of it is on its way."""
    global _run
    if threading.current_thread() is not threading.main_thread():
        return
    now, cell = time.monotonic(), _shell().execution_count
    if _run is None or _run.cell != cell or now - _run.last_seen > _PATIENCE_SECONDS:
        _run = _Run(cell, now, now)
    run = _run
    run.waited_seconds += now - run.last_seen if run.is_waiting else 0
    run.last_seen, run.is_waiting = now, done < size
    total = max(run.finished_bytes + size, _module_bytes or 0)
    sent = run.finished_bytes + done
    run.finished_bytes += 0 if run.is_waiting else size
    # The last upload of a run must be shown, and it may be any that has been waited for.
    is_due = now - run.shown_at > _REFRESH_SECONDS or (sent == total and size >= 1 << 16)
    if run.waited_seconds >= _PATIENCE_SECONDS and is_due:
        _show(run, sent, total)


def _count_modules() -> None:
    apply = torch.nn.Module._apply

    @functools.wraps(apply)
    def apply_as_one_run(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        global _module_bytes, _run
        if _module_bytes is not None or threading.current_thread() is not threading.main_thread():
            return apply(self, *args, **kwargs)
        tensors = itertools.chain(self.parameters(), self.buffers())
        plain = (each for each in tensors if not torch.nn.parameter.is_lazy(each) and each.is_cpu)
        _run, _module_bytes = None, sum(each.numel() * each.element_size() for each in plain)
        try:
            result = apply(self, *args, **kwargs)
        finally:
            _module_bytes = None
        if _run is not None and _run.display is not None:
            _show(_run, _run.finished_bytes, _run.finished_bytes)
        _run = None
        return result

    torch.nn.Module._apply = apply_as_one_run  # type: ignore[method-assign]


def install() -> None:
    if _shell() is not None:
        _count_modules()
        _C.watch_uploads()
