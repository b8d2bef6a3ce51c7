"""Reads and runs a graph as a client sends it, which is one object of JSON in ASCII:

    version  1
    hints    a value for each symbol, for which the code is tuned
    options  the names of those of Inductor's switches that are on
    inputs   a layout for each tensor that the graph takes: [dtype, sizes, strides]
    nodes    [op, arguments, keyword arguments], where the op "item" picks one of several results
    outputs  [value, layout]

The inputs and then the nodes are the graph's values, numbered from 0. Sizes and strides are
expressions (see sizes.py). An argument is null, a boolean, a number, a word, a list of arguments,
or an object with one of these keys:

    value     the number of an earlier value
    size      an expression
    constant  the name of a dtype, a memory format or the strided layout
    complex   two numbers
    device    null, for the graph's own device
    message   what a failed assertion says

A graph is hostile. Nothing in it is a name that generated source could take on: `parse` turns each
word into an object of PyTorch's own or refuses it, and an assertion's message is never traced.
"""

import dataclasses
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import sizes, vocabulary
from .sizes import Expression

VERSION = 1
MAX_BYTES = 32 << 20
MAX_VALUES = 200_000
MAX_TENSORS = 8192  # Inputs, and outputs.
MAX_SYMBOLS = 64
MAX_MESSAGE_CHARS = 1000
_MAX_RANK = 64
_ASSERTION = "aten::_assert_async.msg"


class GraphError(Exception):
    """Says why a graph is refused."""


@dataclasses.dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    sizes: list[Expression]
    strides: list[Expression]

    def empty(self, symbols: Sequence[Any], device: torch.device) -> torch.Tensor:
        shape, strides = (
            [sizes.evaluate(each, symbols) for each in part] for part in (self.sizes, self.strides)
        )
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=device)

    def suits(self, tensor: torch.Tensor, symbols: Sequence[Any]) -> bool:
        """Whether a tensor of these sizes is sure to have its elements in this order."""
        return all(
            statically_known_true(size == 1)
            or statically_known_true(stride == sizes.evaluate(wanted, symbols))
            for size, stride, wanted in zip(
                tensor.shape, tensor.stride(), self.strides, strict=True
            )
        )


@dataclasses.dataclass(frozen=True)
class _Value:
    number: int


@dataclasses.dataclass(frozen=True)
class _Size:
    expression: Expression


class _Device:
    pass


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    op: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Graph:
    hints: list[int]
    options: list[str]
    inputs: list[Layout]
    nodes: list[Node]
    outputs: list[tuple[int, Layout]]
    last_uses: dict[int, int]  # For each value that a node reads, the last such node's own number.

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        symbols: Sequence[Any],
        device: torch.device,
        stand_ins: dict[str, Callable[..., Any]] | None = None,
    ) -> list[torch.Tensor]:
        """Calls each op, or the function that stands in for it."""
        values: dict[int, Any] = dict(enumerate(inputs))
        kept = {number for number, _ in self.outputs}
        read: list[int] = []

        def resolved(argument: Any) -> Any:
            if isinstance(argument, _Value):
                read.append(argument.number)
                return values[argument.number]
            if isinstance(argument, list):
                return [resolved(each) for each in argument]
            if isinstance(argument, _Size):
                return sizes.evaluate(argument.expression, symbols)
            return device if isinstance(argument, _Device) else argument

        for number, node in enumerate(self.nodes, len(self.inputs)):
            op = stand_ins.get(node.name, node.op) if stand_ins else node.op
            kwargs = {key: resolved(each) for key, each in node.kwargs.items()}
            values[number] = op(*resolved(node.args), **kwargs)
            while read:
                if self.last_uses[used := read.pop()] == number and used not in kept:
                    values.pop(used, None)
        return [values[number] for number, _ in self.outputs]


def parse(data: bytes) -> Graph:
    """Raises GraphError unless that is a graph. Whether its ops suit their tensors shows later."""
    _require(len(data) <= MAX_BYTES, f"it has over {MAX_BYTES >> 20} MiB")
    try:
        source = json.loads(data.decode("ascii"))
    except (ValueError, RecursionError):
        raise GraphError("the graph is refused: it is not JSON") from None
    _require(
        isinstance(source, dict) and _is_integer(source.get("version"), VERSION, VERSION),
        f"it is not of version {VERSION}; use the same version of teletensor on both machines",
    )
    return _Reader(source).graph


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise GraphError(f"the graph is refused: {otherwise}")


def _quoted(source: object) -> str:
    return ascii(source[:60]) if isinstance(source, str) else f"a {type(source).__name__}"


def _is_integer(source: object, least: int = -(2**63), most: int = 2**63 - 1) -> bool:
    return type(source) is int and least <= source <= most


def _is_number(source: object) -> bool:
    return type(source) is float or _is_integer(source)


def _list(source: Any, what: str, most: int, least: int = 0) -> list[Any]:
    _require(
        isinstance(source, list) and least <= len(source) <= most,
        f"{what} must be a list of {least} to {most}",
    )
    return list(source)


class _Reader:
    def __init__(self, source: dict[str, Any]) -> None:
        hints = _list(source.get("hints"), "its hints", MAX_SYMBOLS)
        _require(all(_is_integer(each, 0, 2**52) for each in hints), "a hint is not a size")
        options = _list(source.get("options"), "its options", len(vocabulary.OPTIONS))
        _require(all(each in vocabulary.OPTIONS for each in options), "an option is unknown")
        self._symbols = {f"s{number}" for number in range(len(hints))}
        self._last_uses: dict[int, int] = {}
        inputs = [self._layout(each) for each in _list(source.get("inputs"), "inputs", MAX_TENSORS)]
        self._values = len(inputs)
        nodes = [self._node(each) for each in _list(source.get("nodes"), "nodes", MAX_VALUES)]
        pairs = _list(source.get("outputs"), "outputs", MAX_TENSORS)
        outputs = [self._output(*_list(each, "an output", 2, 2)) for each in pairs]
        self.graph = Graph(hints, options, inputs, nodes, outputs, self._last_uses)

    def _output(self, number: Any, layout: Any) -> tuple[int, Layout]:
        _require(_is_integer(number, 0, self._values - 1), "an output is not one of its values")
        return number, self._layout(layout)

    def _layout(self, source: Any) -> Layout:
        name, shape, strides = _list(source, "a layout", 3, 3)
        dtype = self._constant(name)
        _require(isinstance(dtype, torch.dtype), f"{_quoted(name)} is not a dtype")
        shape = _list(shape, "sizes", _MAX_RANK)
        strides = _list(strides, "strides", len(shape), len(shape))
        return Layout(dtype, *([self._expression(each) for each in x] for x in (shape, strides)))

    def _expression(self, source: Any) -> Expression:
        if _is_number(source):
            return source  # type: ignore[no-any-return]
        words = _list(source, "an expression", sizes.MAX_WORDS)
        depth = 0
        for word in words:
            if isinstance(word, str) and word in sizes.OPERATORS:
                depth -= 0 if word.startswith("~") else 1
            else:
                is_symbol = isinstance(word, str) and word in self._symbols
                _require(is_symbol or _is_number(word), f"an expression has {_quoted(word)}")
                depth += 1
            _require(depth > 0, "an operator lacks an operand")
        _require(depth == 1, "an expression must have one value")
        return words

    def _constant(self, name: Any) -> Any:
        is_known = isinstance(name, str) and name in vocabulary.CONSTANTS
        _require(is_known, f"{_quoted(name)} is not a constant that it may have")
        return vocabulary.CONSTANTS[name]

    def _node(self, source: Any) -> Node:
        name, args, kwargs = _list(source, "a node", 3, 3)
        args = _list(args, "arguments", 64)
        _require(isinstance(name, str) and len(name) < 200, "an op's name must be short text")
        op: Any = operator.getitem if name == "item" else vocabulary.find_op(name)
        _require(op, f"the server's PyTorch does not compile {_quoted(name)}")
        keys = [each.name for each in op._schema.arguments] if hasattr(op, "_schema") else []
        _require(
            isinstance(kwargs, dict) and all(key in keys for key in kwargs),
            f"{name} has other keywords in the server's PyTorch",
        )
        if name == "item":
            _require(len(args) == 2 and _is_integer(args[1], 0), "an item needs a position")
        message = [self._message(args.pop())] if name == _ASSERTION and len(args) == 2 else []
        node = Node(
            name,
            op,
            [*map(self._argument, args), *message],
            {key: self._argument(each) for key, each in kwargs.items()},
        )
        self._values += 1
        return node

    def _message(self, source: Any) -> str:
        text = source.get("message") if isinstance(source, dict) else None
        _require(isinstance(text, str), "an assertion needs a message")
        return str(text)[:MAX_MESSAGE_CHARS].encode(errors="replace").decode()

    def _argument(self, source: Any, *, in_list: bool = False) -> Any:
        if source is None or isinstance(source, bool) or _is_number(source):
            return source
        if isinstance(source, str):
            _require(
                source in vocabulary.WORDS, f"{_quoted(source)} is not a word that it may have"
            )
            return source
        if isinstance(source, list) and not in_list:
            return [self._argument(x, in_list=True) for x in _list(source, "a list", MAX_TENSORS)]
        _require(isinstance(source, dict) and len(source) == 1, "an argument is malformed")
        ((kind, content),) = source.items()
        if kind == "value":
            _require(_is_integer(content, 0, self._values - 1), "a node reads no earlier value")
            self._last_uses[content] = self._values
            return _Value(content)
        if kind == "size":
            return _Size(self._expression(content))
        if kind == "complex":
            _require(
                all(map(_is_number, _list(content, "a number", 2, 2))), "a number is malformed"
            )
            return complex(*content)
        if kind == "device" and content is None:
            return _Device()
        _require(kind == "constant", "an argument is malformed")
        return self._constant(content)
