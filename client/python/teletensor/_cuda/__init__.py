"""Makes remote devices answer to CUDA's names, for programs and libraries that know no others."""

import sys
import threading

import torch

from teletensor import _C, remote
from teletensor._connect import connect
from teletensor._cuda import arguments, features, module, refusals, script, tensor_types

_lock = threading.Lock()
_patched = threading.Event()


def use_as_cuda(link: str | None = None) -> torch.device:
    """From now on, in this process, "cuda:N" means "remote:N", and `torch.cuda` is about those.

    `Trainer`, `accelerate` and scripts written for CUDA then use the server. This connects if it is
    given a link or nothing is connected yet, and returns the first device. It can't be undone.
    """
    if (link is not None or not remote.is_available()) and (device := connect(link)).index != 0:
        raise ValueError(
            f"that server is {device}, but cuda:0 would mean remote:0, which is another; "
            "connect to this one first, in a new process"
        )
    patch()
    return torch.device("remote", 0)


def is_patched() -> bool:
    return _patched.is_set()


def patch() -> None:
    """The first use of a device connects, if nothing has by then."""
    with _lock:
        if not _patched.is_set():
            _patched.set()
            _C.answer_to_cuda()
            for part in (arguments, module, refusals, tensor_types, features, script):
                part.patch()
    _forget_earlier_answers()


def _forget_earlier_answers() -> None:
    """In a notebook, these libraries may have looked for devices already."""
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        for value in list(vars(sys.modules[name]).values()) if name in sys.modules else ():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    state = sys.modules.get("accelerate.state")
    if state and str(state.PartialState._shared_state.get("device", "cuda"))[:4] != "cuda":
        state.AcceleratorState._reset_state(reset_partial_state=True)
