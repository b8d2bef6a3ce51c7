"""Makes `torch.compile` have a server compile the graphs that have remote tensors.

The device is registered with Inductor, so every way of asking for that backend works, and other
graphs are compiled as ever. Inductor traces, differentiates and caches a graph here as it would for
any device. In place of kernels it then gets calls of the graph's parts, which go to the server as
data. PyTorch's compiler takes seconds to import, so this waits until the program does that.
"""

import importlib
from types import ModuleType

import torch

from teletensor import remote
from teletensor._imports import when_imported


def install() -> None:
    when_imported("torch._dynamo", _prepare_tracing)
    when_imported("torch._inductor.compile_fx", _register_device)


def _prepare_tracing(_dynamo: ModuleType) -> None:
    importlib.import_module("teletensor._compiling.attention").register()
    # Or under `use_as_cuda` each mention of "cuda" would break a graph.
    arguments = importlib.import_module("teletensor._cuda.arguments")
    for function in (arguments.require_connection, remote.is_available):
        torch.compiler.assume_constant_result(function)


def _register_device(_inductor: ModuleType) -> None:
    importlib.import_module("teletensor._compiling.inductor").register()
