"""Ends a process's sessions and groups, however it exits; device/exiting.h has the rest."""

import atexit
import functools
import os
import sys
from typing import NoReturn

from teletensor import _C


def _leave_groups(has_failed: bool) -> None:
    """Calls return before they have run, so a rank that just ended would fail the others."""
    if has_failed:
        _C.note_crash()
    elif not _C.in_forked_child():
        _C.leave_groups()


def _at_exit() -> None:
    _leave_groups(has_failed=hasattr(sys, "last_value"))


def come_first() -> None:
    """Puts the handler ahead of those that have been registered so far, such as PyTorch's."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def install() -> None:
    come_first()
    exit_now = os._exit

    # A child of `multiprocessing` or of `os.fork` ends with this, which runs no handler.
    @functools.wraps(exit_now)
    def end_and_exit(status: int) -> NoReturn:
        try:
            _leave_groups(has_failed=status != 0)
            if _C.end_sessions(status != 0):
                status = status or 1
        finally:
            exit_now(status)

    vars(os)["_exit"] = end_and_exit
