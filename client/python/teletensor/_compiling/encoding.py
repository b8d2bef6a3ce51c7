"""Writes some of the nodes of an FX graph as a graph for the wire. See wire.py."""

import json
import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import Node

from teletensor._compiling import sizes, vocabulary, wire

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_NAMES = {constant: name for name, constant in vocabulary.CONSTANTS.items()}
_SEED_OPS = ("prims::inductor_lookup_seed", "prims::inductor_seed", "prims::inductor_seeds")
_REPEATABLE = {
    "prims::inductor_random": "teletensor::repeatable_random",
    "prims::inductor_randint": "teletensor::repeatable_randint",
}


class UnsendableError(Exception):
    """A node has something that no graph on the wire can."""


def _own_name(node: Node) -> str:
    if node.target is operator.getitem:
        return "item"
    return node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""


def _is_drawn_again(node: Node) -> bool:
    """Whether the other pass has the seed of this random op too."""
    (seed,) = (x for x in node.all_input_nodes if torch.is_tensor(x.meta.get("val")))
    chain = [seed, *seed.all_input_nodes]
    is_given = any(_own_name(each) not in _SEED_OPS for each in chain)
    return is_given or any(user.op == "output" for each in chain for user in each.users)


def name_of(node: Node) -> str:
    """Of its op on the wire. It is empty if the node calls anything but an op."""
    name = _own_name(node)
    return _REPEATABLE[name] if name in _REPEATABLE and _is_drawn_again(node) else name


class Encoder:
    """`known` has the symbols whose values the caller can supply."""

    def __init__(self, known: Container[Any]) -> None:
        self._known = known
        self.symbols: dict[Any, int] = {}
        self.inputs: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def check(self, node: Node) -> None:
        """Raises UnsendableError unless the node could be written."""
        name = name_of(node)
        if name != "item" and not vocabulary.find_op(name):
            raise UnsendableError(name)
        self._numbers = dict.fromkeys(node.all_input_nodes, 0)
        self._node(node)
        values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
        for value in torch.utils._pytree.tree_leaves(values):
            if torch.is_tensor(value):
                self._layout(value)

    def text(self, nodes: list[Node], outputs: list[Node], options: list[str]) -> str:
        """It lacks the hints. The tensors that the nodes read from elsewhere become the inputs."""
        own = set(nodes)
        read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes)
        self.inputs = [x for x in read if x not in own and torch.is_tensor(x.meta.get("val"))]
        self._numbers = {node: number for number, node in enumerate(self.inputs + nodes)}
        graph = {
            "version": wire.VERSION,
            "options": options,
            "inputs": [self._layout(node.meta["val"]) for node in self.inputs],
            "nodes": [self._node(node) for node in nodes],
            "outputs": [[self._numbers[x], self._layout(x.meta["val"])] for x in outputs],
        }
        return json.dumps(graph, separators=(",", ":"))

    def expression(self, value: Any) -> sizes.Expression:
        try:
            return sizes.express(value, self._number_of)
        except sizes.UnknownSizeError as error:
            raise UnsendableError(value) from error

    def _number_of(self, symbol: Any) -> int:
        if symbol not in self._known:
            raise sizes.UnknownSizeError(symbol)
        return self.symbols.setdefault(symbol, len(self.symbols))

    def _expressions(self, values: Iterable[Any]) -> list[sizes.Expression]:
        return [self.expression(each) for each in values]

    def _layout(self, tensor: torch.Tensor) -> list[Any]:
        if tensor.layout != torch.strided or tensor.dtype not in _NAMES or tensor.is_conj():
            raise UnsendableError(tensor)
        shape, strides = self._expressions(tensor.shape), self._expressions(tensor.stride())
        return [_NAMES[tensor.dtype], shape, strides]

    def _node(self, node: Node) -> list[Any]:
        name = name_of(node)
        if name == "aten::_assert_async.msg":
            return [name, [self._argument(node.args[0]), {"message": node.args[1]}], {}]
        kwargs = {} if name in _REPEATABLE.values() else node.kwargs
        return [name, self._argument(node.args), {k: self._argument(x) for k, x in kwargs.items()}]

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Node):
            value = argument.meta.get("val")
            if isinstance(value, (*SYMBOLIC, int, float)):
                return self._argument(value)
            if not isinstance(value, torch.Tensor | list | tuple):
                raise UnsendableError(argument)
            return {"value": self._numbers[argument]}
        if isinstance(argument, list | tuple):
            return [self._argument(each) for each in argument]
        if isinstance(argument, SYMBOLIC):
            return {"size": self.expression(argument)}
        if isinstance(argument, torch.device):
            return {"device": None}
        if isinstance(argument, complex):
            return {"complex": [argument.real, argument.imag]}
        if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
            if argument not in _NAMES:
                raise UnsendableError(argument)
            return {"constant": _NAMES[argument]}
        is_word = isinstance(argument, str) and argument in vocabulary.WORDS
        is_integer = isinstance(argument, int) and -(2**63) <= argument < 2**63
        if not (is_word or is_integer or argument is None or isinstance(argument, float)):
            raise UnsendableError(argument)
        return argument
