"""Lets `torch.compile` run a graph that has remote tensors as it stands.

Inductor writes kernels for this machine, and a server runs no code of a client's. Inductor has no
way for a device to decline, so this wraps its entry point. Other graphs are compiled as ever.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def _is_remote(graph: torch.nn.Module) -> bool:
    parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    values = [node.meta.get("example_value") for part in parts for node in part.graph.nodes]
    return any(
        torch.is_tensor(each) and each.device.type == "remote" for each in tree_leaves(values)
    )


def install() -> None:
    backend: Any = torch._TorchCompileInductorWrapper
    compile_here = backend.__call__

    def compile_anywhere(self: Any, graph: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return graph.forward if _is_remote(graph) else compile_here(self, graph, *args, **kwargs)

    backend.__call__ = compile_anywhere
