"""Tells the undo log of optimizers, schedulers and replaced buffers. See device/rollback.h."""

import functools
import weakref
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import lr_scheduler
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


def _attributes_of(scheduler: Any) -> list[dict[str, Any]]:
    inner = getattr(scheduler, "_schedulers", ())
    return [vars(scheduler), *(own for each in inner for own in _attributes_of(each))]


def _remember_schedule(scheduler: Any) -> None:
    groups = scheduler.optimizer.param_groups
    devices = (each.device for group in groups for each in group["params"])
    device = next((each for each in devices if each.type == "remote"), None)
    if device is None:
        return
    copies = [(own, dict(own)) for own in (*groups, *_attributes_of(scheduler))]
    rates = [group["lr"] for group in groups]
    tensors = [(rate, rate.clone()) for rate in rates if torch.is_tensor(rate) and rate.is_cpu]

    def undo() -> None:
        for own, copy in copies:
            own.clear()
            own.update(copy)
        for rate, value in tensors:
            rate.copy_(value)

    _C.remember(device.index, undo, 0)


def _watch_steps_of(kind: Any) -> None:
    step = kind.step

    @functools.wraps(step)
    def remember_and_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not _C.in_forked_child():
            _remember_schedule(self)
        return step(self, *args, **kwargs)

    kind.step = remember_and_step


def _remember_buffers(module: torch.nn.Module, before: dict[str, Any]) -> None:
    for name, old in before.items():
        new = module._buffers.get(name)
        if old is None or new is None or new is old:
            continue
        for device in {each.device for each in (old, new) if each.device.type == "remote"}:
            undo = functools.partial(module._buffers.__setitem__, name, old)
            _C.remember(device.index, undo, 0 if is_lazy(old) else old.numel() * old.element_size())


def install() -> None:
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    for name in lr_scheduler.__all__:
        if "step" in vars(kind := getattr(lr_scheduler, name)):
            _watch_steps_of(kind)
    apply = torch.nn.Module._apply

    @functools.wraps(apply)
    def apply_and_remember(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = dict(self._buffers)
        result = apply(self, *args, **kwargs)
        _remember_buffers(self, before)
        return result

    torch.nn.Module._apply = apply_and_remember  # type: ignore[method-assign]
