"""Has AOTInductor compile one graph into a library that a worker can load."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from . import attention_kernels, sizes, vocabulary, wire
from .guarding import Guarding

# As in shared/backends/libtorch/settings.h.
_DETERMINISTIC, _ONLY_WARN, _TF32_MATMUL, _TF32_CONVOLUTION = 1, 2, 64, 128


def compile_graph(target_text: str, data: bytes) -> list[bytes]:
    """Returns the interface, the library, and the list of the ops that it calls by name."""
    target = dict(line.split(" ", 1) for line in target_text.splitlines())
    _adopt(target)
    graph = wire.parse(data)
    trace = Trace(graph, torch.device(target["device"]))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "graph.so")
        options: dict[str, Any] = {
            **dict.fromkeys(graph.options, True),
            "aot_inductor.output_path": str(library),
            "aot_inductor.embed_kernel_binary": True,
            # The wrapper only launches kernels, which on a CPU costs too little to optimise.
            "aot_inductor.compile_wrapper_opt_level": "O0" if target["device"] == "cpu" else "O1",
            "cpp.threads": int(target["threads"]),
        }
        torch._inductor.aot_compile(trace.module, trace.arguments, options=options)
        ops = next((path.read_bytes() for path in Path(folder).glob("*.wrapper.json")), b"")
        return [trace.interface(), library.read_bytes(), ops]


def _adopt(target: dict[str, str]) -> None:
    if not torch.__version__.startswith(target["torch"]):
        raise wire.GraphError(
            f"it runs PyTorch {target['torch']}, but its compiler has {torch.__version__}; "
            "set its `compiler` to a Python that has the same"
        )
    settings = int(target["settings"])
    torch.set_default_dtype(vocabulary.CONSTANTS[target["floats"]])
    torch.set_num_threads(int(target["threads"]))
    torch.use_deterministic_algorithms(
        bool(settings & _DETERMINISTIC), warn_only=bool(settings & _ONLY_WARN)
    )
    if target["device"] != "cpu":
        torch.cuda.set_device(target["device"])
        torch.backends.cuda.matmul.allow_tf32 = bool(settings & _TF32_MATMUL)
        torch.backends.cudnn.allow_tf32 = bool(settings & _TF32_CONVOLUTION)


class Trace:
    """The graph on fake tensors of the real device. Each symbol is first a tensor's length."""

    def __init__(self, graph: wire.Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._shapes = ShapeEnv()
        self._guarding = Guarding()
        self._symbols = [self._new_symbol(*each) for each in enumerate(graph.hints)]
        # Inductor may later replace a symbol by another, or by its value.
        self._numbers = {
            symbol.node.expr: number
            for number, symbol in enumerate(self._symbols)
            if isinstance(symbol, torch.SymInt)
        }
        with FakeTensorMode(shape_env=self._shapes), torch.no_grad():
            self.arguments = (
                *(torch.empty_strided([each], [0], device=device) for each in self._symbols),
                *(layout.empty(self._symbols, device) for layout in graph.inputs),
            )
            self.module = make_fx(self._run, tracing_mode="symbolic")(*self.arguments)
        self.module.graph.eliminate_dead_code()
        self.module.recompile()

    def _new_symbol(self, number: int, hint: int) -> Any:
        """PyTorch takes a symbolic size to be 2 or more."""
        if hint < 2:
            return hint
        source = ConstantSource(f"size{number}")
        symbol = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return self._shapes.create_symintnode(symbol, hint=hint, source=source)

    def _run(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        count = len(self._symbols)
        symbols = [each.size(0) for each in arguments[:count]]
        with self._guarding:
            results = self._graph.run(
                arguments[count:], symbols, self._device, attention_kernels.STAND_INS
            )
        outputs = [
            self._laid_out(result, layout, symbols)
            for result, (_, layout) in zip(results, self._graph.outputs, strict=True)
        ]
        return (*outputs, *self._guarding.verdict())

    def _laid_out(self, result: Any, layout: wire.Layout, symbols: Sequence[Any]) -> torch.Tensor:
        wanted = layout.empty(symbols, self._device)
        if not torch.is_tensor(result) or (result.dtype, result.shape) != (
            wanted.dtype,
            wanted.shape,
        ):
            raise wire.GraphError("a result has another shape or dtype in the server's PyTorch")
        if layout.suits(result, symbols):
            return result
        return torch.ops.aten.copy.default(wanted, result)  # type: ignore[no-any-return]

    def _express(self, value: Any) -> sizes.Expression:
        if not set(getattr(value, "free_symbols", ())) <= self._numbers.keys():
            raise sizes.UnknownSizeError(value)
        return sizes.express(value, self._numbers.__getitem__)

    def _guards(self) -> list[sizes.Expression]:
        """What the compiled code takes for granted of the symbols."""
        pins: list[sizes.Expression] = [
            [f"s{number}", hint, "eq"] for number, hint in enumerate(self._graph.hints)
        ]
        varying = self._numbers.values()
        ranges = [[2, f"s{n}", "le"] if n in varying else pin for n, pin in enumerate(pins)]
        assumed = [guard.expr for guard in self._shapes.guards]
        assumed += [
            each.expr for some in self._shapes.deferred_runtime_asserts.values() for each in some
        ]
        try:
            return [*ranges, *map(self._express, dict.fromkeys(assumed))]  # type: ignore[list-item]
        except sizes.UnknownSizeError:
            return pins

    def interface(self) -> bytes:
        """As shared/backends/libtorch/graph_interface.cpp reads it, once Inductor has run."""

        def described(layout: wire.Layout) -> list[Any]:
            name = str(layout.dtype).removeprefix("torch.").removesuffix("fn")
            return [name, layout.sizes, layout.strides]

        interface = {
            "version": 1,
            "symbols": len(self._symbols),
            "is_random": self._guarding.is_random,
            "guards": self._guards(),
            "inputs": [described(layout) for layout in self._graph.inputs],
            "outputs": [described(layout) for _, layout in self._graph.outputs],
            "requirements": [
                [text, None if size is None else self._express(size)]
                for text, size in self._guarding.requirements
            ],
        }
        return json.dumps(interface, separators=(",", ":")).encode()
