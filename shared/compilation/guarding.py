"""Keeps bad values, such as an index out of range, from compiled code.

Inductor's kernels assert on those, which ends the process on a CPU with several threads, and ruins
the context on a GPU. So the graph is traced with a harmless value in place of each bad one, and
gets a last output, its verdict. That is 0 if all was well. Otherwise its upper bits count the
requirements from the first that failed to the end, and its lower ones hold a bad index.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table
from torch.utils._python_dispatch import TorchDispatchMode

from . import vocabulary
from .wire import GraphError

aten: Any = torch.ops.aten

_VALUE_BITS = 36
_MAX_REQUIREMENTS = 2**16  # So that a double holds any verdict.
_ALONG_AXIS = ("aten::gather", "aten::scatter", "aten::scatter_add", "aten::scatter_reduce")
_DIVISIONS = ("aten::div", "aten::floor_divide", "aten::fmod", "aten::remainder")
# PyTorch has made these ops' indices itself, unless the graph is hostile.
_UNCHECKED_LISTS = {
    "aten::_unsafe_index": 1,
    "aten::_unsafe_index_put": 1,
    "aten::_unsafe_masked_index": 2,
    "aten::_unsafe_masked_index_put_accumulate": 2,
}


def _is_integral(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.is_floating_point() and not value.is_complex()
    return isinstance(value, int | torch.SymInt)


class Guarding(TorchDispatchMode):
    """It breaks ops up as Inductor would, since their parts may index too."""

    def __init__(self) -> None:
        super().__init__()
        self._decompositions = select_decomp_table()
        self._faults: list[tuple[Tensor, Tensor | int]] = []
        self.requirements: list[tuple[str, Any]] = []
        """What each is about, and for an index the size of its axis."""
        self.is_random = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op._schema.name
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        if name == "aten::_assert_async":
            return self._assert(*args, **kwargs)
        if op in self._decompositions:
            with self:
                result = self._decompositions[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if name.removesuffix("_") in vocabulary.UNGUARDED:
            raise GraphError(f"compiled code can't check the values of {name}")
        return op(*self._harmless(name.removesuffix("_"), list(args), kwargs), **kwargs)

    def verdict(self) -> list[Tensor]:
        """As a list of the outputs to add."""
        if len(self._faults) > _MAX_REQUIREMENTS:
            raise GraphError(f"the graph has over {_MAX_REQUIREMENTS} ops that take indices")
        codes = [
            torch.where(is_bad, value + ((len(self._faults) - number) << _VALUE_BITS), 0).amax()
            for number, (is_bad, value) in enumerate(self._faults)
        ]
        return [functools.reduce(torch.maximum, codes)] if codes else []

    def _harmless(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        if name == "aten::embedding":
            args[1] = self._checked(name, args[0], 0, args[1], may_wrap=False)
        elif name in _ALONG_AXIS:
            axis = args[1] % max(args[0].dim(), 1)
            args[2] = self._checked(name, args[0], axis, args[2], may_wrap=False)
        elif name in ("aten::index", "aten::index_put"):
            checked = functools.partial(self._checked, name, args[0], may_wrap=True)
            args[1] = _on_each_axis(checked, args[1])
        elif name in _UNCHECKED_LISTS:
            clamped = functools.partial(_clamped, args[0], may_wrap=True)
            args[_UNCHECKED_LISTS[name]] = _on_each_axis(clamped, args[_UNCHECKED_LISTS[name]])
        elif name == "prims::_low_memory_max_pool_offsets_to_indices":
            args[0] = args[0].clamp(0, functools.reduce(lambda a, b: a * b, args[1]) - 1)
        elif name in _DIVISIONS and (name != "aten::div" or kwargs.get("rounding_mode")):
            args[1] = self._divisor(*args[:2])
        return args

    def _require(self, is_bad: Tensor, value: Tensor | int, text: str, size: Any = None) -> None:
        if is_bad.numel() != 0:
            self._faults.append((is_bad, value))
            self.requirements.append((text, size))

    def _checked(
        self, name: str, table: Tensor, axis: int, index: Tensor, *, may_wrap: bool
    ) -> Tensor:
        harmless = _clamped(table, axis, index, may_wrap=may_wrap)
        half = 1 << (_VALUE_BITS - 1)
        value = index.to(torch.int64).clamp(1 - half, half - 1) + half
        self._require(harmless != index, value, f"dimension {axis} of {name}", _size(table, axis))
        return harmless

    def _divisor(self, dividend: Any, divisor: Any) -> Any:
        """A CPU traps on an integer's division by 0, and a GPU doesn't."""
        on_cpu = all(each.is_cpu for each in (dividend, divisor) if isinstance(each, Tensor))
        if not (on_cpu and _is_integral(dividend) and _is_integral(divisor)):
            return divisor
        if isinstance(divisor, int) and divisor != 0:
            return divisor
        if not isinstance(divisor, Tensor):
            divisor = aten.scalar_tensor(divisor, dtype=torch.int64, device="cpu")
        self._require(divisor == 0, 0, "ZeroDivisionError")
        return divisor.masked_fill(divisor == 0, 1)

    def _assert(self, condition: Tensor, message: str = "") -> None:
        text = message or "Expected Tensor with single nonzero value, but got zero"
        self._require(condition == 0, 0, text)


def _size(table: Tensor, axis: int) -> Any:
    return table.size(axis) if table.dim() else 1


def _clamped(table: Tensor, axis: int, index: Tensor, *, may_wrap: bool) -> Tensor:
    size = _size(table, axis)
    if size == 0 and index.numel() != 0:
        raise GraphError("the graph indexes an axis that has no elements")
    return index.clamp(-size if may_wrap else 0, size - 1)


def _on_each_axis(
    change: Callable[[int, Tensor], Tensor], indices: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A mask takes as many axes as it has, and can't be out of range."""
    changed: list[Tensor | None] = []
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        changed.append(index if index is None or is_mask else change(axis, index))
        axis += index.dim() if index is not None and is_mask else 1
    return changed
