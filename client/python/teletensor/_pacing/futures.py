"""`teletensor.later`, and the thread that completes its futures.

The connection's thread only writes to a pipe when a read has ended. It must never wait for the GIL
or run a user's callback, which may itself use the device.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch.utils import _pytree

from teletensor import _C
from teletensor.errors import Error

Nest = TypeVar("Nest")

_MOST_FUTURES = 1024
_MOST_BYTES = 256 << 20
_CALLBACK_SECONDS = 60
# As long as a program that ends waits for its queued ops.
_EXIT_SECONDS = 60


class _Copies(Future[Any]):
    """Waiting for it is one of the program's waits: it is counted, and raises a pending error."""

    def __init__(self, tensors: Any, pipe: int) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # A read can't be called back.
        leaves, self._shape = _pytree.tree_flatten(tensors)
        self._leaves = [_start_copy(leaf, pipe) for leaf in leaves]
        self._reads = [leaf for leaf in self._leaves if isinstance(leaf, _C.Read)]
        self.size_bytes = sum(leaf.nbytes for leaf in leaves if _is_remote(leaf))

    def has_arrived(self) -> bool:
        return all(read.ended_at is not None for read in self._reads)

    def complete(self) -> None:
        if self.done():
            return
        try:
            leaves = [leaf.values() if isinstance(leaf, _C.Read) else leaf for leaf in self._leaves]
            copies = _pytree.tree_unflatten(leaves, self._shape)
        except Exception as error:
            self.set_exception(error)
        else:
            self._reads = []
            self.set_result(copies)

    def result(self, timeout: float | None = None) -> Any:
        deadline = _deadline_in(timeout)
        if _courier.is_current():
            self._complete_by(deadline)
        elif timeout != 0 or self.has_arrived():
            # The last one first, since a session's earlier reads have then arrived too.
            for read in reversed(self._reads):
                read.wait("result", _time_until(deadline))
        return super().result(_time_until(deadline))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """It only looks, so the failure stays pending."""
        deadline = _deadline_in(timeout)
        if _courier.is_current():
            self._complete_by(deadline)
        return super().exception(_time_until(deadline))

    def _complete_by(self, deadline: float | None) -> None:
        """For a callback that waits for this future, which no other thread would complete."""
        while not self.has_arrived():
            if _time_until(deadline) == 0:
                return
            time.sleep(0.001)  # The pipe's bytes are left for the loop that called the callback.
        self.complete()


class _Courier:
    """Completes the futures, and so runs their callbacks, on a thread of its own."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pending: list[_Copies] = []
        self._pending_bytes = 0
        self._thread: threading.Thread | None = None
        self._source = self._sink = -1

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def send_for(self, tensors: Any) -> _Copies:
        with self._changed:
            if self._thread is None:
                self._start()
            if not self.is_current():  # Only a callback's own return could make room for it.
                self._wait_for_room()
        future = _Copies(tensors, self._sink)
        with self._changed:
            self._pending.append(future)
            self._pending_bytes += future.size_bytes
        if future.has_arrived():  # The thread may have looked before it was listed.
            with contextlib.suppress(BlockingIOError):
                os.write(self._sink, b"\0")
        return future

    def _wait_for_room(self) -> None:
        """A read that is still under way ends with its session, at the latest."""
        while len(self._pending) >= _MOST_FUTURES or self._pending_bytes >= _MOST_BYTES:
            was_in_callback = any(future.done() for future in self._pending)
            if not self._changed.wait(_CALLBACK_SECONDS) and was_in_callback:
                raise Error(
                    f"a callback of teletensor.later has run for over {_CALLBACK_SECONDS} s, and "
                    "too many futures are held up behind it; hand slow work to another thread"
                )

    def _start(self) -> None:
        self._source, self._sink = os.pipe()
        os.set_blocking(self._sink, False)
        self._thread = threading.Thread(target=self._run, name="teletensor-later", daemon=True)
        self._thread.start()
        atexit.register(self.finish)

    def _run(self) -> None:
        while os.read(self._source, 1 << 16):
            self._complete_arrivals()

    def _complete_arrivals(self) -> None:
        # From the newest back, or one that arrives during the search could overtake an older one.
        with self._changed:
            arrived = [future for future in reversed(self._pending) if future.has_arrived()]
        while arrived:
            future = arrived.pop()
            try:
                future.complete()
            except BaseException:  # A future lets a callback's SystemExit through.
                traceback.print_exc()
            with self._changed:
                self._pending.remove(future)
                self._pending_bytes -= future.size_bytes
                self._changed.notify_all()

    def finish(self) -> None:
        """Lets the last callbacks run, so that a log is whole. A crash waits only a moment."""
        if not _C.in_forked_child():
            seconds = 1 if hasattr(sys, "last_value") else _EXIT_SECONDS
            with self._changed:
                self._changed.wait_for(lambda: not self._pending, seconds)


_courier = _Courier()


def later(tensors: Nest) -> Future[Nest]:
    """A future of the same lists, tuples and dicts, with each tensor in them copied to the CPU.

    It returns at once. The copies have the values of this moment, whatever becomes of the tensors,
    and are detached. Callbacks run one at a time on a thread of teletensor's, in the order in which
    the copies arrive, and may use the device. If an earlier op has failed or the session is lost,
    the future gets that error, and the program's next wait raises it too.
    """
    if any(map(_is_remote, _pytree.tree_leaves(tensors))):
        return _courier.send_for(tensors)
    future = _Copies(tensors, pipe=-1)
    future.complete()
    return future


def _is_remote(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.device.type == "remote"


def _start_copy(leaf: Any, pipe: int) -> Any:
    if _is_remote(leaf):
        return _C.Read(leaf, "later", pipe)
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf


def _deadline_in(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _time_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)
