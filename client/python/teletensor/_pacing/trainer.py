"""Takes the waits out of the steps of transformers' `Trainer`.

It asks of each loss whether it is NaN or infinite, and if so adds the mean of the earlier ones to
its running sum instead. Here the device makes that choice, so nobody has to ask.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from teletensor import _C
from teletensor._pacing import switch


class _FilteredLoss(torch.Tensor):
    """What the running sum should get either way. Only the loop's filter and its sum see it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _filtered(trainer: Any, loss: Any) -> Any:
    total = trainer._tr_loss
    if type(loss) is not torch.Tensor or loss.device != total.device or loss.dim() != 0:
        return loss
    # Or the steps up to the next log would all be skipped before a failure was raised.
    _C.raise_known_failure(total.device.index)
    mean = total / (1 + trainer.state.global_step - trainer._globalstep_last_logged)
    return torch.where(loss.isfinite(), loss, mean).as_subclass(_FilteredLoss)


def _filtering_on_the_device(run_epoch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_epoch)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not switch.is_on() or self._tr_loss.device.type != "remote":
            return run_epoch(self, *args, **kwargs)
        step, was_own = self.training_step, "training_step" in vars(self)

        # It is put on the object, so that a subclass's step is inside it and sees the real loss.
        @functools.wraps(step)
        def step_and_filter(*args: Any, **kwargs: Any) -> Any:
            loss = step(*args, **kwargs)
            is_for_the_loop = sys._getframe(1).f_code is run_epoch.__code__
            filters = is_for_the_loop and self.args.logging_nan_inf_filter
            return _filtered(self, loss) if filters else loss

        self.training_step = step_and_filter
        try:
            return run_epoch(self, *args, **kwargs)
        finally:
            if vars(self).get("training_step") is step_and_filter:
                del self.training_step
                if was_own:
                    self.training_step = step

    return run


def _logging_in_one_wait(log: Callable[..., Any]) -> Callable[..., Any]:
    """A log reads the loss and then the gradients' norm, which the first read can bring along."""

    @functools.wraps(log)
    def run(self: Any, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        logs = switch.is_on() and self.control.should_log and tr_loss.device.type == "remote"
        if logs and type(grad_norm) is torch.Tensor and grad_norm.device == tr_loss.device:
            grad_norm = grad_norm.to("cpu", non_blocking=True)
        return log(self, tr_loss, grad_norm, *args, **kwargs)

    return run


def patch(module: Any) -> None:
    if switch.knows(module.__name__):
        trainer = module.Trainer
        trainer._run_epoch = _filtering_on_the_device(trainer._run_epoch)
        trainer._maybe_log_save_evaluate = _logging_in_one_wait(trainer._maybe_log_save_evaluate)
