"""Takes the waits out of Lightning's steps.

It reads each metric that has `prog_bar=True` several times a step, whether or not anything wants
the number. Here a metric is read when it is wanted. A progress bar shows the newest value that has
arrived, and all other code gets the current one.
"""

import contextvars
import dataclasses
import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from teletensor import _C
from teletensor._pacing import switch
from teletensor._reading import to_cpu

_is_drawing = contextvars.ContextVar("is_drawing", default=False)


@dataclasses.dataclass(frozen=True)
class _Unread:
    """It stands for a number in the logger connector's private dict of the bar's metrics."""

    tensor: torch.Tensor


@dataclasses.dataclass
class _Shown:
    number: float
    next_read: _C.Read | None = None


# By logger connector, and then by the metric's name.
_shown: weakref.WeakKeyDictionary[Any, dict[str, _Shown]] = weakref.WeakKeyDictionary()


def _unread_in(metrics: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: each.tensor for name, each in metrics.items() if isinstance(each, _Unread)}


def _read_now(connector: Any) -> dict[str, Any]:
    metrics: dict[str, Any] = connector._progress_bar_metrics
    for name, tensor in to_cpu(_unread_in(metrics)).items():
        metrics[name] = tensor.item()
        _shown.setdefault(connector, {})[name] = _Shown(metrics[name])
    return metrics


def _newest_arrivals(connector: Any) -> dict[str, Any]:
    """Each metric has at most one read under way. Only a metric's first value is waited for."""
    metrics, shown = connector._progress_bar_metrics, _shown.setdefault(connector, {})
    unread = _unread_in(metrics)
    if unread.keys() - shown.keys():
        return _read_now(connector)
    for name, tensor in unread.items():
        metric = shown[name]
        if (read := metric.next_read) and read.ended_at is not None:
            metric.next_read = None
            read.wait("item")
            metric.number = read.values().item()
        metric.next_read = metric.next_read or _C.Read(tensor, "later")
    return {name: shown[name].number if name in unread else each for name, each in metrics.items()}


def _patch_results(module: Any) -> None:
    convert = module.convert_tensors_to_scalars

    def put_off(value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.device.type == "remote"
        if switch.is_on() and is_plain and value.numel() == 1:
            return _Unread(value.detach().clone())  # A metric may return its own running state.
        return convert(value)

    module.convert_tensors_to_scalars = put_off


def _patch_connector(module: Any) -> None:
    connector, convert = module._LoggerConnector, module.convert_tensors_to_scalars
    gather, tear_down = connector.progress_bar_metrics.fget, connector.teardown

    @functools.wraps(gather)
    def progress_bar_metrics(self: Any) -> dict[str, Any]:
        gather(self)
        return _newest_arrivals(self) if _is_drawing.get() else _read_now(self)

    @functools.wraps(tear_down)
    def teardown(self: Any) -> None:
        _read_now(self)
        _shown.pop(self, None)
        tear_down(self)

    def convert_in_one_wait(metrics: Any) -> Any:
        return convert(to_cpu(metrics) if switch.is_on() else metrics)

    connector.progress_bar_metrics, connector.teardown = property(progress_bar_metrics), teardown
    module.convert_tensors_to_scalars = convert_in_one_wait


def _drawing(draw: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(draw)
    def draw_without_waiting(*args: Any, **kwargs: Any) -> Any:
        token = _is_drawing.set(True)
        try:
            return draw(*args, **kwargs)
        finally:
            _is_drawing.reset(token)

    return draw_without_waiting


def patch(package: Any) -> None:
    if not switch.knows(package.__name__):
        return
    folder = f"{package.__name__}.trainer.connectors.logger_connector"
    _patch_results(importlib.import_module(f"{folder}.result"))
    _patch_connector(importlib.import_module(f"{folder}.logger_connector"))
    for bar in (package.callbacks.TQDMProgressBar, package.callbacks.RichProgressBar):
        bar.on_train_batch_end = _drawing(bar.on_train_batch_end)
