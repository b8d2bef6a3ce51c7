"""Starting sessions, and counting what they cost."""

import dataclasses
import os
import threading

import torch
from torch.utils import backend_registration

from teletensor import (
    _C,
    _backward,
    _choosers,
    _compiling,
    _custom_ops,
    _exiting,
    _graphs,
    _layouts,
    _notices,
    _pacing,
    _printing,
    _profiling,
    _quirks,
    _rollback,
    _saving,
    _uploads,
    remote,
)
from teletensor._pacing import switch
from teletensor.errors import Error

_install_lock = threading.Lock()
_installed = threading.Event()


@dataclasses.dataclass(frozen=True)
class Stats:
    """A session's totals so far. Subtract two to measure what lies between them."""

    ops: int
    """Ops sent to the server. Views, allocations and transfers are not ops."""
    round_trips: int
    """Times that the program waited for the server's answer."""
    bytes_sent: int
    """On the socket, TLS included."""
    bytes_received: int

    def __sub__(self, earlier: "Stats") -> "Stats":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return Stats(*(now - then for now, then in pairs))


def connect(link: str | None = None, *, timeout: float | None = None) -> torch.device:
    """Starts a session and returns the server's first device. Its others take the next indices.

    `link` is a link, or the name that `teletensor login` has given one. It defaults to
    $TELETENSOR_SERVER, or else to the only server that is saved. While a link's session is alive,
    connecting with it again returns the same device.

    If the link drops, the session reconnects, and calls wait for that as long as the server would
    keep it. With a `timeout` they raise `ServerSilentError` after that many seconds instead. A busy
    server is not silent.
    """
    if not isinstance(link, str | None):
        raise TypeError(f"a link is a str, such as server.link, not a {type(link).__name__}")
    if timeout is not None and not timeout >= 2:
        raise ValueError(
            f"timeout is {timeout} s, but must be 2 or more: a server beats each second"
        )
    _check_device_slot()
    _C.set_blocking(_switch("TELETENSOR_BLOCKING", default=False))
    _C.set_known_values(_switch("TELETENSOR_KNOWN_VALUES", default=True))
    switch.turn(on=_switch("TELETENSOR_PACING", default=True))
    remote._follow_cpu_seed()
    given = None if link is None else link.encode(errors="replace")
    index = _C.connect(given, timeout and min(timeout, 1e9))
    _install()
    return torch.device("remote", index)


def stats(device: remote.DeviceLike = None) -> Stats:
    """The totals of the device's session, which a server's devices share."""
    return Stats(*_C.stats(remote.index_of(device)))


def detach(device: remote.DeviceLike = None) -> str:
    """Leaves the server to finish the session's queue, and returns the session's id.

    The program may then exit. Only what the queue saves is kept, and `teletensor sessions` shows
    how far it has come, or why it has failed.
    """
    return _C.detach(remote.index_of(device))


def _switch(variable: str, *, default: bool) -> bool:
    typed = os.environ.get(variable, "")
    word = typed.strip().strip("'\"").lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable} is {typed!r}; set it to 1 or 0")
    return word in ("1", "true", "yes", "on") if word else default


def _check_device_slot() -> None:
    holder = torch._C._get_privateuse1_backend_name()
    if holder not in ("privateuseone", "remote"):
        raise Error(
            f"PyTorch has room for one custom device, and '{holder}' has taken it; "
            "use teletensor in a process without that package"
        )


def _install() -> None:
    with _install_lock:
        if _installed.is_set():
            return
        backend_registration.rename_privateuse1_backend("remote")
        _C.install()
        backend_registration.generate_methods_for_privateuse1_backend()
        for part in (_printing, _compiling, _backward, _rollback, _saving, _quirks, _choosers):
            part.install()
        for part in (_custom_ops, _layouts, _profiling, _uploads, _graphs, _pacing, _notices):
            part.install()
        _exiting.install()
        _installed.set()
