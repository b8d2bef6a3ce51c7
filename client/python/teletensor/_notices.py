"""Shows the lines about a session's link, and its server's notices.

They come from a network thread that must never wait for the GIL, so they cross a pipe.
"""

import atexit
import contextlib
import os
import select
import sys
import threading

from teletensor import _C

_lock = threading.Lock()


def install() -> None:
    source, sink = os.pipe()
    for end in (source, sink):
        os.set_blocking(end, False)
    _C.send_lines_to(sink)
    threading.Thread(target=_follow, args=(source,), name="teletensor-notices", daemon=True).start()
    atexit.register(_finish, source)


def _show(source: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(
            os.read(source, 1 << 16).decode(errors="replace"), end="", file=sys.stderr, flush=True
        )


def _follow(source: int) -> None:
    poller = select.poll()
    poller.register(source, select.POLLIN)
    while poller.poll()[0][1] == select.POLLIN:
        with _lock:
            _show(source)


def _finish(source: int) -> None:
    """Keeps the lock, since a thread that is printing as the interpreter ends would abort it."""
    if not _C.in_forked_child() and _lock.acquire(timeout=1):
        _show(source)
