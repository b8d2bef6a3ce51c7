"""Compares what a program asks of a GPU server with what it would ask of a GPU of its own.

PyTorch's composite functions choose their ops and layouts by the type of the device. FakeTensorMode
shows their choices for CUDA without one. A simulated server notes the ops that really reach it.
"""

import functools
from pathlib import Path

import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from harness import fake_cuda
from sweep import tensors

# They compute nothing, so no op need be sent for them.
UNSEEN = ("prim::", "aten::empty", "aten::new_empty", "aten::_unsafe_view", "aten::resize_")


class NoReferenceError(Exception):
    """The program needs values, which fake tensors lack, or CUDA refuses it."""


@functools.cache
def ops_with_cuda_kernels():
    """By PyTorch's own table, which a build without CUDA has too."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), yaml.CSafeLoader)
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def has_kernel(entry):
        keys = ",".join(by_name.get(entry.get("structured_delegate"), entry).get("dispatch", {}))
        return "CUDA" in keys.replace(" ", "").split(",") or "ufunc_inner_loop" in entry

    return {f"aten::{name}" for name, entry in by_name.items() if has_kernel(entry)}


def layouts(tree):
    """An axis of size 1 has no stride to speak of, and nor has an empty tensor."""
    return [
        (
            t.dtype,
            [(n, s * (n > 1 and t.numel() > 0)) for n, s in zip(t.shape, t.stride(), strict=True)],
        )
        for t in tensors(tree)
    ]


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and not func.name().startswith(UNSEEN):
            self.calls.append((func.name(), layouts((args, kwargs)), layouts(result)))
        return result


class Comparison:
    """`log` is the file in which the device's server notes its ops."""

    def __init__(self, device, log):
        self.device, self.log = device, log
        # Without a kernel for CUDA, PyTorch would decompose the ops that also have a composite one.
        self.stand_ins = torch.library.Library("aten", "IMPL")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        for name in ops_with_cuda_kernels():
            if has_kernel(name, "CompositeImplicitAutograd") and not has_kernel(name, "CUDA"):
                self.stand_ins.impl(name, lambda *args: None, "CUDA")

    def differences(self, prepare):
        """By op, the first that each has. `prepare` takes a device and returns what to run."""
        try:
            with fake_cuda():
                run = prepare(torch.device("cuda", 0))
                with Trace() as on_cuda:
                    run()
        except Exception as error:
            raise NoReferenceError from error
        run = prepare(self.device)
        self.ops_received()
        with Trace() as on_remote:
            try:
                run()
            except NotImplementedError as error:
                if "it was asked" not in str(error):
                    raise
        received = self.ops_received()
        if asked := [line.split()[0] for line in received if line.endswith(" asked")]:
            return {asked[0]: "the client waits for its shapes"}
        found = {
            name: "it is not sent whole"
            for name, _, _ in on_remote.calls
            if name in ops_with_cuda_kernels() and name not in received
        }
        end = [("nothing", [], [])]
        for ours, theirs in zip(on_remote.calls + end, on_cuda.calls + end, strict=False):
            if ours != theirs:
                # All that follows would differ too.
                return found | {(theirs if ours in end else ours)[0]: f"{ours} for {theirs}"}
        return found

    def ops_received(self):
        torch.remote.synchronize(self.device)
        return self.log.read().splitlines()
