"""Splits a graph into the parts that a server compiles, and the Python that runs between them.

Most graphs are one part. What stays here is whatever the wire's graphs can't have: ops on the CPU,
copies between devices, custom ops, collectives, control flow, ops whose shapes depend on values,
and the updates of inputs, which thus come after the part has succeeded.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from teletensor._compiling import running, sizes, vocabulary, wire
from teletensor._compiling.composites import COMPOSITES
from teletensor._compiling.encoding import SYMBOLIC, Encoder, UnsendableError, name_of

aten: Any = torch.ops.aten

SOURCE_KEY = "teletensor_source"

_SIZE_OPS = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)
# A part is closed before it could exceed what a server takes.
_MOST_NODES = wire.MAX_VALUES // 8
_MOST_TENSORS = wire.MAX_TENSORS // 2


def is_remote(value: Any) -> bool:
    return torch.is_tensor(value) and value.device.type == "remote"


def split(module: torch.fx.GraphModule, options: list[str]) -> running.Source:
    if SOURCE_KEY in module.meta:
        return module.meta[SOURCE_KEY]  # type: ignore[no-any-return]
    _narrow_updates(module.graph)
    return _Writer(module, _Plan(module.graph), options).source()


def _narrow_updates(graph: torch.fx.Graph) -> None:
    """Where an input gets a few new elements, as a model's cache does, only those are copied."""
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    updated = {_memory_of(node.args[0]) for node in updates}
    for node in updates:
        target, whole = node.args[:2]
        if whole.target is not aten.index_put.default or whole.args[0] is not target:
            continue
        # An earlier update might change the indices or the values before this one reads them.
        if updated.isdisjoint(_memory_of(x) for x in tree_leaves(whole.args[1:3]) if x):
            node.target, node.args, node.kwargs = aten.index_put_.default, whole.args, whole.kwargs
            if not whole.users:
                graph.erase_node(whole)


def _memory_of(node: Node) -> StorageWeakRef:
    return StorageWeakRef(node.meta["val"].untyped_storage())


def _tensors_of(node: Node) -> list[torch.Tensor]:
    return [each for each in tree_leaves(node.meta.get("val")) if torch.is_tensor(each)]


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


@dataclasses.dataclass(eq=False)
class _Part:
    device: torch.device
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: dict[Node, None] = dataclasses.field(default_factory=dict)
    inputs: set[Node] = dataclasses.field(default_factory=set)

    def is_full(self) -> bool:
        return len(self.nodes) >= _MOST_NODES or len(self.inputs) >= _MOST_TENSORS

    def is_worth_compiling(self) -> bool:
        """One op alone has nothing to be fused with."""
        names = [name for node in self.nodes if (name := name_of(node)) != "item"]
        return len(names) > 1 or names[0] in COMPOSITES


class _Plan:
    """Says where each node runs, and in which order.

    A view is repeated wherever it is read, so a part's results never share memory. So is arithmetic
    on sizes. Each such loose node has as its roots the other nodes that it is made from.
    """

    def __init__(self, graph: torch.fx.Graph) -> None:
        self.steps: list[Node | _Part] = []
        self.part_of: dict[Node, _Part] = {}
        self.roots: dict[Node, list[Node]] = {}
        self.formulas: set[Node] = set()  # Sizes of tensors that only the server has.
        self.symbols: dict[Any, tuple[Node, Any, int]] = {}  # Where each one's value is read.
        self._open: _Part | None = None
        for node in graph.nodes:
            self._place(node)
        for step in self.steps:
            for node in step.nodes if isinstance(step, _Part) else [step]:
                for root in self._roots_of(node, with_numbers=step is node):
                    if self.part_of.get(root, step) is not step:
                        self._keep(root)

    def _keep(self, node: Node) -> None:
        value = node.meta.get("val")
        if torch.is_tensor(value):
            self.part_of[node].outputs[node] = None
        elif value is not None:
            raise NotImplementedError(f"{node.format_node()} is read whole; please report this")

    def _roots_of(self, node: Node, *, with_numbers: bool = True) -> list[Node]:
        read = [each for each in node.all_input_nodes if with_numbers or not _is_number(each)]
        return list(dict.fromkeys(x for each in read for x in self.roots.get(each, [each])))

    def _place(self, node: Node) -> None:
        source = node.args[0] if node.target is operator.getitem else None
        if isinstance(source, Node) and source in self.part_of:
            self.part_of[node] = self.part_of[source]
            self.part_of[node].nodes.append(node)
        elif node.target in _SIZE_OPS and self._has_formula(node):
            self.formulas.add(node)
            self.roots[node] = []
        elif source in self.roots or self._is_loose(node):
            self.roots[node] = self._roots_of(node)
        elif source is None and (device := self._server_device(node)):
            if self._open and (self._open.device != device or self._open.is_full()):
                self._close()
            part = self.part_of[node] = self._open = self._open or _Part(device)
            part.nodes.append(node)
            part.inputs.update(x for x in self._roots_of(node) if self.part_of.get(x) is not part)
        else:
            # Any other node can go ahead of the open part, which can then grow further.
            schema = getattr(node.target, "_schema", None)
            reads_part = any(self.part_of.get(x, x) is self._open for x in self._roots_of(node))
            if node.op == "output" or reads_part or (schema and schema.is_mutable):
                self._close()
            self.steps.append(node)
            self._note_symbols(node)

    def _close(self) -> None:
        part, self._open = self._open, None
        if part and part.is_worth_compiling():
            self.steps.append(part)
        elif part:
            self.steps += part.nodes
            for node in part.nodes:
                del self.part_of[node]

    def _has_formula(self, node: Node) -> bool:
        try:
            Encoder(self.symbols).expression(node.meta["val"])
        except UnsendableError:
            return False
        return any(root in self.part_of for root in self._roots_of(node))

    def _is_sendable(self, node: Node) -> bool:
        try:
            Encoder(self.symbols).check(node)
        except UnsendableError:
            return False
        return True

    def _is_loose(self, node: Node) -> bool:
        if node.op != "call_function":
            return False
        if _is_number(node):
            return all(map(_is_number, node.all_input_nodes)) and not node.is_impure()
        is_view = name_of(node).partition(".")[0] in vocabulary.VIEWS
        return is_view and all(map(is_remote, _tensors_of(node))) and self._is_sendable(node)

    def _server_device(self, node: Node) -> torch.device | None:
        """None unless a server can compile the node."""
        if node.op != "call_function" or not self._is_sendable(node):
            return None
        read = [tensor for each in node.all_input_nodes for tensor in _tensors_of(each)]
        tensors = _tensors_of(node) + [x for x in read if not (x.is_cpu and x.dim() == 0)]
        devices = {tensor.device for tensor in tensors}
        return devices.pop() if len(devices) == 1 and is_remote(tensors[0]) else None

    def _note_symbols(self, node: Node) -> None:
        value = node.meta.get("val")
        places: list[tuple[Any, Any, int]] = [(value, None, 0)]
        if torch.is_tensor(value) and value.layout == torch.strided:
            places += [(x, aten.sym_size.int, axis) for axis, x in enumerate(value.shape)]
            places += [(x, aten.sym_stride.int, axis) for axis, x in enumerate(value.stride())]
        for size, op, axis in places:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self.symbols.setdefault(size.node.expr, (node, op, axis))


class _Writer:
    """Makes the graph that runs here, in which each part is one call."""

    def __init__(self, module: torch.fx.GraphModule, plan: _Plan, options: list[str]) -> None:
        self._module, self._plan, self._options = module, plan, options
        self._graph = torch.fx.Graph()
        self._copies: dict[Node, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._order = {node: place for place, node in enumerate(module.graph.nodes)}

    def source(self) -> running.Source:
        for step in self._plan.steps:
            if isinstance(step, _Part):
                self._call(step)
            else:
                self._here(step)
        code = self._graph.python_code("self")
        return running.Source(code.src, code.globals, self._attributes)

    def _here(self, node: Node) -> Any:
        if node in self._copies:
            return self._copies[node]
        if node in self._plan.part_of:
            return None  # It is a result that its op leaves out.
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self._module)
            is_graph = isinstance(value, torch.fx.GraphModule)
            made = self._graph.get_attr(
                self._add(split(value, self._options) if is_graph else value)
            )
        elif node in self._plan.formulas:
            encoder = Encoder(self._plan.symbols)
            expression = encoder.expression(node.meta["val"])
            made = self._graph.call_function(sizes.evaluate, (expression, self._symbols(encoder)))
        else:
            made = self._graph.node_copy(node, self._here)
            made.type, made.meta = None, {}
        self._copies[node] = made
        return made

    def _add(self, attribute: Any) -> str:
        name = f"attribute{len(self._attributes)}"
        self._attributes[name] = attribute
        return name

    def _symbols(self, encoder: Encoder) -> list[Node]:
        places = [self._plan.symbols[symbol] for symbol in encoder.symbols]
        return [
            self._graph.call_function(op, (self._here(node), axis)) if op else self._here(node)
            for node, op, axis in places
        ]

    def _hint(self, symbol: Any) -> int | None:
        """The value that Dynamo saw, which makes the server's cache serve any first call."""
        node, op, axis = self._plan.symbols[symbol]
        value = node.meta["val"]
        size = (
            value if op is None else value.size(axis) if op is _SIZE_OPS[0] else value.stride(axis)
        )
        return None if size.node.hint is None else int(size.node.hint)

    def _with_views(self, part: _Part) -> list[Node]:
        found, left = set(part.nodes), list(part.nodes)
        while left:
            for each in left.pop().all_input_nodes:
                if each in self._plan.roots and each not in found and not _is_number(each):
                    found.add(each)
                    left.append(each)
        return sorted(found, key=self._order.__getitem__)

    def _call(self, part: _Part) -> None:
        encoder = Encoder(self._plan.symbols)
        text = encoder.text(self._with_views(part), list(part.outputs), self._options)
        inputs = [
            self._here(node)
            if is_remote(node.meta["val"])
            else self._graph.call_method("to", (self._here(node), part.device))
            for node in encoder.inputs
        ]
        name = self._add(running.Part(text, [*map(self._hint, encoder.symbols)], part.device))
        results = self._graph.create_node("call_module", name, (inputs, self._symbols(encoder)))
        for place, node in enumerate(part.outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, place))
