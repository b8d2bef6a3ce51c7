"""Writes `flex_attention` out as its plain ops, so that the server's compiler can fuse them."""

import operator
from typing import Any

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from teletensor._layouts import flex

# Each block's ops are written out anew. With more blocks than this, they run uncompiled.
_MOST_BLOCKS = 16


def write_out(module: torch.fx.GraphModule) -> None:
    kernels = {"flex_attention": flex.forward, "flex_attention_backward": flex.backward}
    for node in list(module.graph.nodes):
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            continue
        if (kernel := kernels.get(node.target.name())) is None:
            continue
        query, key = (each.meta["val"] for each in node.args[:2])
        if query.device.type == "remote" and len(flex.blocks_of(query, key)) <= _MOST_BLOCKS:
            _replace(module, node, kernel)


def _replace(module: torch.fx.GraphModule, node: Node, kernel: Any) -> None:
    functions = {
        each: function
        for each in node.all_input_nodes
        if each.op == "get_attr" and callable(function := getattr(module, str(each.target)))
    }
    inputs = [each for each in node.all_input_nodes if each not in functions]

    def run(*values: Any) -> Any:
        given = functions | dict(zip(inputs, values, strict=True))
        return kernel(*map_arg(node.args, given.__getitem__))

    examples = [each.meta["val"] for each in inputs]
    with V.fake_mode, torch._dispatch.python.enable_python_dispatcher(), torch.no_grad():
        plain = make_fx(run)(*examples)
        traced = make_fx(torch.func.functionalize(plain), select_decomp_table())(*examples)
    traced.graph.eliminate_dead_code()
    for constant in traced.graph.find_nodes(op="get_attr"):
        name = f"{node.name}_{constant.target}"
        setattr(module, name, getattr(traced, constant.target))
        setattr(traced, name, getattr(module, name))
        constant.target = name
    places = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with module.graph.inserting_before(node):
        _substitute(node, module.graph.graph_copy(traced.graph, places))
    for each in functions:
        if not each.users:
            module.graph.erase_node(each)


def _substitute(node: Node, result: Any) -> None:
    if isinstance(result, tuple | list):
        for user in list(node.users):
            assert user.target is operator.getitem
            _substitute(user, result[user.args[1]])  # type: ignore[index]
    else:
        node.replace_all_uses_with(result)
    node.graph.erase_node(node)
