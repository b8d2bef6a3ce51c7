"""The device, as Inductor's registry of devices wants it."""

from pathlib import Path
from typing import Any

import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
from torch._inductor import config
from torch._inductor.codegen import common
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
from torch._inductor.scheduler import BaseScheduling
from torch._inductor.utils import ValueWithLineMap
from torch._inductor.virtualized import V
from torch.utils.checkpoint import CheckpointPolicy

from teletensor import _layouts, remote
from teletensor._compiling import flex, running, splitting, vocabulary
from teletensor._imports import when_imported

aten: Any = torch.ops.aten


def _split(module: Any) -> running.Source:
    return splitting.split(module, [name for name in vocabulary.OPTIONS if getattr(config, name)])


class _TakeGraph(CustomGraphModulePass):
    """Leaves Inductor an empty graph, since lowering the real one here would be wasted.

    Inductor picks the code generator by the devices that it meets, so the graph still makes one
    remote tensor, for an assertion that asks nothing.
    """

    def __call__(self, module: torch.fx.GraphModule) -> None:
        graph = module.graph
        output = graph.output_node()
        if "user_visible_output_idxs" not in output.meta:
            return  # It is a branch or a loop's body, which goes with the graph around it.
        flex.write_out(module)
        module.meta[splitting.SOURCE_KEY] = _split(module)
        results: Any = output.args[0]
        output.args = ((None,) * len(results),)
        output.meta["user_visible_output_idxs"] = []
        for node in reversed(graph.nodes):
            if node.op not in ("placeholder", "output"):
                graph.erase_node(node)
        with graph.inserting_before(output), V.fake_mode:
            place: dict[str, Any] = {"device": torch.device("remote", 0), "dtype": torch.uint8}
            tensor = graph.call_function(aten.empty.memory_format, ([1],), place)
            tensor.meta["val"] = aten.empty.memory_format([1], **place)
            graph.call_function(aten._assert_tensor_metadata.default, (tensor,))

    def uuid(self) -> bytes:
        files = sorted(path for path in Path(__file__).parent.iterdir() if path.is_file())
        return get_hash_for_files((*map(str, files), _layouts.flex.__file__))


class _Interface(DeviceInterface):
    class Worker(DeviceInterface.Worker):
        current_device = staticmethod(remote.current_device)

    current_device = staticmethod(remote.current_device)
    device_count = staticmethod(remote.device_count)
    is_available = staticmethod(remote.is_available)


class _NoKernels(BaseScheduling):
    """For a graph that skips the pass, as one does if its inputs and results are all on the CPU."""

    def can_fuse_vertical(self, node1: Any, node2: Any) -> bool:
        return False

    def can_fuse_horizontal(self, node1: Any, node2: Any) -> bool:
        return False

    def group_fn(self, sizes: Any) -> Any:
        return tuple(map(tuple, sizes))

    def codegen_node(self, node: Any) -> None:
        pass

    def codegen_sync(self) -> None:
        pass

    def flush(self) -> None:
        pass


class _Wrapper(PythonWrapperCodegen):
    """Writes the module that Inductor loads, and keeps in its cache for the program's next run."""

    @staticmethod
    def create(is_subgraph: bool, *others: Any, **more: Any) -> Any:
        return PythonWrapperCodegen.create(True, *others, **more) if is_subgraph else _Wrapper()

    def generate(self, is_inference: bool) -> Any:
        text = running.module_text(_split(V.graph.module))
        return ValueWithLineMap(text, []), ValueWithLineMap("", [])


def _save_seeds(joint_graph: Any) -> None:
    """A checkpoint would draw its seeds again, which PyTorch can do only on its own devices."""
    replace_random = joint_graph.replace_random_passes

    def replace_and_save(module: torch.fx.GraphModule) -> Any:
        count = replace_random(module)
        for node in module.graph.find_nodes(
            op="call_function", target=torch.ops.prims.inductor_seeds.default
        ):
            if node.args[1].type == "remote":
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return count

    joint_graph.replace_random_passes = replace_and_save


def register() -> None:
    when_imported("torch._inductor.fx_passes.joint_graph", _save_seeds)
    register_interface_for_device("remote", _Interface)
    common.register_device_op_overrides("remote", CpuDeviceOpOverrides())
    common.register_backend_for_device(
        "remote", _NoKernels, _Wrapper, _Wrapper, _Wrapper, _TakeGraph()
    )
