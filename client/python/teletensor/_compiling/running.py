"""Runs a graph that has been split. This is all that a later run loads from Inductor's cache."""

import base64
import dataclasses
import functools
import importlib
import io
import json
import pickle
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from teletensor import _C
from teletensor._compiling import wire
from teletensor._programs import Function, as_program

# Compiled code may suit only some values of a graph's symbols. Dynamo has the same limit.
_MOST_VARIANTS = 8

_compile_lock = threading.RLock()  # A session compiles one graph at a time.
_told: set[str] = set()


@dataclasses.dataclass
class Source:
    """A function `forward` as FX writes it, with its globals and the attributes of its `self`."""

    code: str
    names: dict[str, Any]
    attributes: dict[str, Any]

    def function(self) -> Callable[..., Any]:
        names = dict(self.names)
        exec(compile(self.code, "<graph for a remote device>", "exec"), names)
        owner = {
            name: value.function() if isinstance(value, Source) else value
            for name, value in self.attributes.items()
        }
        return functools.partial(names["forward"], types.SimpleNamespace(**owner))


@dataclasses.dataclass
class Part:
    """A graph for the wire. Its first call has the server compile it."""

    text: str
    hints: list[int | None]
    device: torch.device
    _variants: list[_C.CompiledGraph] = dataclasses.field(default_factory=list)
    _is_refused: bool = False
    _uncompiled: Function | None = None

    def __call__(self, inputs: list[torch.Tensor], symbols: list[int]) -> list[torch.Tensor]:
        outputs = self._run_compiled(inputs, symbols)
        if outputs is None and self._compile_for(symbols):
            outputs = self._run_compiled(inputs, symbols)
        return self._run_uncompiled(inputs, symbols) if outputs is None else outputs

    def _run_compiled(self, inputs: list[torch.Tensor], symbols: list[int]) -> Any:
        for variant in self._variants:
            if (outputs := variant.run(inputs, symbols)) is not None:
                return outputs
        return None

    def _compile_for(self, symbols: list[int]) -> bool:
        """Says whether the server now has code for those values."""
        if self._is_refused or min(symbols, default=0) < 0:
            return False
        with _compile_lock:
            self._variants = [each for each in self._variants if each.is_current()]
            while not any(each.suits(symbols) for each in self._variants):
                try:
                    self._variants = [*self._variants, self._new_variant(symbols)]
                except _C.CompileError as error:
                    self._is_refused = True
                    _tell(f"the server of {self.device} has not compiled a graph, since {error}")
                    return False
        return True

    def _new_variant(self, symbols: list[int]) -> _C.CompiledGraph:
        if len(self._variants) == _MOST_VARIANTS:
            raise _C.CompileError(f"its sizes have already needed {_MOST_VARIANTS} kinds of code")
        pairs = zip(self.hints, symbols, strict=True)
        hints = [now if hint is None or self._variants else hint for hint, now in pairs]
        data = torch.frombuffer(bytearray(self._with_hints(hints)), dtype=torch.uint8)
        variant = _C.CompiledGraph(data.to(self.device))
        if not variant.suits(hints):
            raise _C.CompileError("its code does not suit the sizes that it was made for")
        return variant

    def _with_hints(self, hints: list[int]) -> bytes:
        return f'{{"hints":{json.dumps(hints)},{self.text[1:]}'.encode()

    def _run_uncompiled(self, inputs: list[torch.Tensor], symbols: list[int]) -> list[torch.Tensor]:
        if self._uncompiled is None:
            graph = wire.parse(self._with_hints([0] * len(symbols)))
            self._uncompiled = as_program(_op_by_op(graph, self.device))
        return list(self._uncompiled([*inputs, *symbols]))


def _op_by_op(graph: wire.Graph, device: torch.device) -> Function:
    count = len(graph.inputs)

    def run(arguments: list[Any]) -> list[torch.Tensor]:
        symbols = arguments[count:]
        results = graph.run(arguments[:count], symbols, device)
        return [
            result if layout.suits(result, symbols) else layout.empty(symbols, device).copy_(result)
            for result, (_, layout) in zip(results, graph.outputs, strict=True)
        ]

    return run


def _tell(reason: str) -> None:
    if reason not in _told:
        _told.add(reason)
        message = f"torch.compile will bring no speed: {reason}"
        warnings.warn(message, stacklevel=1)


def _tensor_on(device: torch.device, values: torch.Tensor) -> torch.Tensor:
    with torch.utils._python_dispatch._disable_current_modes():
        return values.to(device)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if torch.is_tensor(value) and value.device.type == "remote":
            return _tensor_on, (value.device, value.cpu())
        return NotImplemented


def module_text(source: Source) -> str:
    """A Python module whose `call` runs the graph. It stays on this machine."""
    file = io.BytesIO()
    with torch.utils._python_dispatch._disable_current_modes():
        _Pickler(file).dump(source)
    return f"from {__name__} import load\n\ncall = load({base64.b64encode(file.getvalue())!r})\n"


def load(data: bytes) -> Callable[[list[Any]], Any]:
    with torch.utils._python_dispatch._disable_current_modes():
        function = pickle.loads(base64.b64decode(data)).function()

    def call(arguments: list[Any]) -> Any:
        inputs = tuple(arguments)
        arguments.clear()
        # As with Inductor's own code, autograd must not take a result for a view.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return function(*inputs)

    return call
