"""Only an op whose shape depends on values waits for its server."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import teletensor
from sweep import DEVICES, SAMPLES, Sweep, all_ops, arguments_on, tensors

# These read values, and wait for a local GPU too. PyTorch tags the other such ops.
NEED_VALUES = {
    "aten::_linalg_check_errors",
    "aten::_to_sparse",
    "aten::_unique",
    "aten::linspace",
    "aten::logspace",
}

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(1800)]


class Waits(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.waiting, self.seen = device, set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = teletensor.stats(self.device).round_trips
        result = func(*args, **(kwargs or {}))
        reads = any(each.is_cpu for each in tensors(result))
        tagged = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags)
        if teletensor.stats(self.device).round_trips > before and not (reads or tagged):
            self.waiting.add(func.name().partition(".")[0])
        self.seen.add(func.name())
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_other_op_waits(dtype):
    with teletensor.local_server(DEVICES) as server:
        device = teletensor.connect(server.link)
        waits = Waits(device)
        for op in all_ops():
            grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            for sample in Sweep(device, dtype, SAMPLES).samples(op, grad):
                # Errors are the other sweeps' concern.
                with contextlib.suppress(Exception):
                    args, kwargs = arguments_on(device, op, sample)
                    with waits:
                        roots = [t for t in tensors(op(*args, **kwargs)) if t.requires_grad]
                        torch.autograd.backward(roots, list(map(torch.ones_like, roots)))
    assert len(waits.seen) > 400
    assert not (unlisted := " ".join(sorted(waits.waiting - NEED_VALUES))), unlisted
