"""Graphs, with the rules of CUDA's: captured once, and replayed with one instruction."""

import operator
import os
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from teletensor import _C
from teletensor._explain import _blame

Pool = tuple[int, int]


class Graph:
    """As `torch.cuda.CUDAGraph`. Pools and error modes are accepted, and change nothing."""

    def __init__(self, keep_graph: bool = False, num_rng_states: int = 0) -> None:
        self._graph = _C.Graph()

    def capture_begin(
        self, pool: Pool | None = None, capture_error_mode: str = "global", **checks: bool
    ) -> None:
        """From here on this thread's remote ops are recorded, and don't run."""
        self._graph.begin(pool or (0, 0))

    def capture_end(self) -> None:
        self._graph.end(False)

    def replay(self, times: int = 1) -> None:
        """Runs the ops that many times, with new random numbers each time. It doesn't wait."""
        self._graph.replay(operator.index(times))

    def reset(self) -> None:
        """Frees the graph, so that it can be captured again."""
        self._graph.reset()

    def pool(self) -> Pool:
        return self._graph.pool()

    def instantiate(self) -> None:
        """The server does this by itself."""

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A capture finds its generators by itself."""

    def enable_debug_mode(self) -> None:
        self._graph.enable_debug_mode()

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Writes a line for each op. `enable_debug_mode` must come before the capture."""
        self._graph.debug_dump(os.fsencode(debug_path))


class graph:  # noqa: N801  # named as in torch.cuda
    """A context manager that captures its block, into a new graph unless it is given one."""

    def __init__(
        self,
        cuda_graph: Graph | None = None,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
        **checks: object,
    ) -> None:
        self._graph, self._pool = cuda_graph or Graph(), pool

    def __enter__(self) -> Graph:
        self._graph.capture_begin(self._pool)
        return self._graph

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self._graph.capture_end()
        else:
            self._graph.reset()


def graph_pool_handle() -> Pool:
    return _C.new_pool()


def is_current_stream_capturing() -> bool:
    return _C.is_capturing()


def locate() -> bytes:
    """The extension calls this."""
    file, line, by_way_of = _blame(sys._getframe())
    return f"{file}:{line}{by_way_of and f' (by way of {by_way_of})'}".encode(errors="replace")


def _check_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Its count of steps would stay as it was at the capture. PyTorch checks only on its GPUs."""
    if torch.compiler.is_compiling() or not _C.is_capturing():
        return
    if not all(group.get("capturable", True) for group in optimizer.param_groups):
        _C.refuse_capture(
            f"a step of {type(optimizer).__name__} that counts on the CPU",
            "make the optimizer with capturable=True",
        )


def install() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)
