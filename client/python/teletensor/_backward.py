"""Wraps each backward pass, for the sake of device/rollback.h and device/local_backward.h."""

import functools
from typing import Any

import torch

from teletensor import _C


def install() -> None:
    run = torch.autograd.graph._engine_run_backward

    def run_anywhere(outputs: Any, grad_tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not _C.adopt_local_nodes([each for each in outputs if torch.is_tensor(each)]):
            return run(outputs, grad_tensors, *args, **kwargs)
        # Autograd takes a lone root's stream from its gradient, which is on the real device.
        if len(outputs) == 1 and grad_tensors[0] is not None:
            outputs = (*outputs, *outputs)
            grad_tensors = (*grad_tensors, torch.zeros_like(grad_tensors[0]))
        shared = _C.share_one_stream(True)
        try:
            return run(outputs, grad_tensors, *args, **kwargs)
        finally:
            _C.share_one_stream(shared)

    @functools.wraps(run)
    def run_and_note(*args: Any, **kwargs: Any) -> Any:
        _C.note_backward(True)
        try:
            return run_anywhere(*args, **kwargs)
        finally:
            _C.note_backward(False)

    for module in (torch.autograd, torch.autograd.graph):
        vars(module)["_engine_run_backward"] = run_and_note
