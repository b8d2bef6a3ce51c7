"""Runs a function of remote tensors with one instruction."""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from teletensor import _C

Function = Callable[[list[Any]], Sequence[Any]]

# A function of dynamic shapes keeps this many of its latest programs.
_MOST_PROGRAMS = 32


def _tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor)]


class _Captured:
    """The function for one set of layouts and numbers. What it returns beside tensors is fixed."""

    def __init__(self, function: Function, arguments: list[Any]) -> None:
        self._others: list[tuple[int, Any]] = []

        def call() -> list[torch.Tensor]:
            results = function(list(arguments))
            self._others = [each for each in enumerate(results) if not torch.is_tensor(each[1])]
            return _tensors_in(results)

        self._program = _C.Program(_tensors_in(arguments))
        self.has_succeeded = self._program.capture(_tensors_in(arguments), call)

    def run(self, tensors: list[torch.Tensor]) -> list[Any]:
        results: list[Any] = self._program.run(tensors)
        for place, value in self._others:
            results.insert(place, value)
        return results


class _Programs:
    def __init__(self, function: Function) -> None:
        self._function: Function = function
        self._known: collections.OrderedDict[Hashable, _Captured | None] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        tensors = _tensors_in(arguments)
        captured = self._find(arguments, tensors)
        if captured and captured.has_succeeded:
            return captured.run(tensors)
        del tensors  # The function may empty its list, to free each tensor after its last use.
        return self._function(arguments)

    def _find(self, arguments: list[Any], tensors: list[torch.Tensor]) -> _Captured | None:
        """It captures only what comes a second time, since many shapes come just once."""
        if (layouts := _C.program_key(tensors)) is None:
            return None
        key = (layouts, *(repr(each) for each in arguments if not isinstance(each, torch.Tensor)))
        with self._lock:
            is_repeat = key in self._known
            captured = self._known.pop(key, None)
            if is_repeat and not captured:
                captured = _Captured(self._function, arguments)
            self._known[key] = captured
            if len(self._known) > _MOST_PROGRAMS:
                self._known.popitem(last=False)
        return captured


def as_program(function: Function) -> Function:
    """The same function, from a flat list of tensors and numbers to another.

    It must do nothing but run ops, and the same ones for the same layouts and numbers. If it reads
    or uploads a tensor, or the server is too old, it runs op by op.
    """
    return _Programs(function)
