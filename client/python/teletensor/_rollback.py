"""Tells the undo log of optimizers' steps and of replaced buffers; device/rollback.h has the rest."""

import functools
import weakref
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from teletensor import _C

_watches: weakref.WeakKeyDictionary[torch.optim.Optimizer, _C.OptimizerWatch] = (
    weakref.WeakKeyDictionary()
)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and not _C.in_forked_child():
        _after_step(optimizer, args, kwargs)  # A subclass's step may be calling its base's.
        _watches[optimizer] = _C.OptimizerWatch(optimizer.state, optimizer.param_groups)


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (watch := _watches.pop(optimizer, None)):
        watch.finish()


def _remember_buffers(module: torch.nn.Module, before: dict[str, Any]) -> None:
    for name, old in before.items():
        new = module._buffers.get(name)
        if old is None or new is None or new is old:
            continue
        for device in {each.device for each in (old, new) if each.device.type == "remote"}:
            undo = functools.partial(module._buffers.__setitem__, name, old)
            _C.remember(device.index, undo, old.numel() * old.element_size())


def install() -> None:
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    apply = torch.nn.Module._apply

    @functools.wraps(apply)
    def apply_and_remember(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = dict(self._buffers)
        result = apply(self, *args, **kwargs)
        _remember_buffers(self, before)
        return result

    torch.nn.Module._apply = apply_and_remember  # type: ignore[method-assign]
