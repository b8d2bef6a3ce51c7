"""PyTorch's own samples of modules and optimizers against a real server."""

import contextlib
import copy
import itertools
import sys
import tomllib
import unittest
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

import teletensor
from sweep import DEVICES, SAMPLES, RandomProbe, Sweep, tensors

sys.modules.setdefault("expecttest", unittest)  # The databases need only its TestCase.
from torch.testing._internal.common_modules import module_db  # noqa: E402
from torch.testing._internal.common_optimizers import optim_db  # noqa: E402

NATIVE = DEVICES.partition(":")[0]
EXCEPTIONS = tomllib.loads(Path(__file__).with_name("module_exceptions.toml").read_text())

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def link():
    with teletensor.local_server(DEVICES) as server:
        yield server.link


def moved(tree, device):
    """Tensors that are one stay one, since attention looks for that."""
    copies = {}

    def move(tensor):
        if id(tensor) not in copies:
            copies[id(tensor)] = (
                tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
            )
        return copies[id(tensor)]

    if isinstance(tree[0][0] if tree[0] else None, torch.nn.utils.rnn.PackedSequence):
        packed, *rest = tree[0]
        rest, kwargs = tree_map_only(torch.Tensor, move, (rest, tree[1]))
        return (packed._replace(data=move(packed.data)).to(device), *rest), kwargs
    return tree_map_only(torch.Tensor, move, tree)


def run_module(module, sample, device, with_grad, autocast=False):
    module = copy.deepcopy(module).to(device)
    args, kwargs = moved((sample.forward_input.args, sample.forward_input.kwargs), device)
    device_type = torch.device(device).type
    with torch.set_grad_enabled(with_grad), torch.autocast(device_type, torch.bfloat16, autocast):
        outputs = tensors(module(*args, **kwargs))
    results = {"output": outputs, "buffers": list(module.buffers())}
    leaves = [
        each for each in (*tensors((args, kwargs)), *module.parameters()) if each.requires_grad
    ]
    if (roots := [each for each in outputs if each.requires_grad]) and leaves:
        ramps = [torch.linspace(0.5, 1.5, each.numel()).view(each.shape).to(each) for each in roots]
        results["grad"] = torch.autograd.grad(roots, leaves, ramps, allow_unused=True)
    return results


def check_autocast(module, sample, device, with_grad):
    """The CPU's autocast casts other ops than CUDA's, so the reference is float32.

    Autocast turns the transformers' fast path off, so the reference goes without that too.
    """
    slow_path = mock.patch.object(torch.backends.mha, "get_fastpath_enabled", return_value=False)
    with RandomProbe() as probe, slow_path:
        expected = run_module(module, sample, "cpu", with_grad)["output"]
    actual = run_module(module, sample, device, with_grad, autocast=True)["output"]
    torch.remote.synchronize(device)
    assert [each.shape for each in actual] == [each.shape for each in expected]
    for ours, theirs in () if probe.drew else zip(actual, expected, strict=True):
        error = (ours.cpu().float() - theirs).nan_to_num().norm()
        assert error <= 0.1 * theirs.float().nan_to_num().norm() + 0.01, f"it is off by {error}"
    return 1


def check_module(info, device, name):
    dtype = torch.float32 if name == "autocast" else getattr(torch, name)
    sweep = Sweep(device, dtype, tolerance=2**-6 if dtype.itemsize == 2 else 1e-3, native=NATIVE)
    count = 0
    for training in (True, False):
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", dtype, True, training)
        samples = [each for each in samples if each.forward_input]
        for sample, with_grad in itertools.product(
            samples[: SAMPLES and 2 * SAMPLES], (True, False)
        ):
            made = sample.constructor_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if name == "autocast":
                count += check_autocast(module, sample, device, with_grad)
            else:
                count += sweep.agree(
                    info, lambda place, m=module, s=sample, g=with_grad: run_module(m, s, place, g)
                )
    return count


def check_optimizer(info, device, name):
    def run(options, place):
        torch.manual_seed(0)
        weights = [
            torch.randn(shape).to(place, dtype).requires_grad_() for shape in ((4, 3), (2, 5))
        ]
        optimizer = info.optim_cls(weights, **copy.deepcopy(options))

        def find_loss():
            optimizer.zero_grad()
            loss = sum((each - 1).abs().square().sum() for each in weights)
            loss.backward()
            return loss

        for _ in range(4):
            optimizer.step(find_loss)
        return {"weights": weights, "state": optimizer.state_dict()["state"]}

    dtype = getattr(torch, name)
    sweep = Sweep(device, dtype, tolerance=2**-5 if dtype.itemsize == 2 else 1e-3, native=NATIVE)
    ways = [{"foreach": False}] if "foreach" in info.supported_impls else [{}]
    ways += [{each: True} for each in info.supported_impls]
    choices = itertools.product(info.optim_inputs_func(device="cpu", dtype=dtype), ways)
    return sum(
        sweep.agree(info, lambda place, o=each.kwargs | way: run(o, place)) for each, way in choices
    )


SWEEPS = {
    **{
        f"modules {name}": (check_module, module_db, 90)
        for name in ("float32", "float16", "bfloat16", "autocast")
    },
    **{
        f"optimizers {name}": (check_optimizer, optim_db, 10)
        for name in ("float32", "bfloat16", "complex64")
    },
}


def test_each_exception_has_a_name_and_a_reason():
    assert EXCEPTIONS.keys() <= {each.name for each in (*module_db, *optim_db)}
    for entry in EXCEPTIONS.values():
        assert entry["reason"]
        assert set(entry["sweeps"]) <= SWEEPS.keys()


@pytest.mark.parametrize("name", SWEEPS)
def test_they_match_native_pytorch(link, name, capsys):
    check, database, fewest = SWEEPS[name]
    passed, samples, failed = 0, 0, {}
    for info in database:
        device = teletensor.connect(link)
        try:
            count = check(info, device, name.split()[1])
            passed, samples = passed + (count > 0), samples + count
        except Exception as error:
            failed[info.name] = " ".join(repr(error).split())[:400]
            with contextlib.suppress(Exception):
                torch.remote.synchronize(device)
    with capsys.disabled():
        print(f"\n{name}: {passed} of {passed + len(failed)} pass, with {samples} samples")
    for each in failed.items():
        print(*each)
    assert passed >= fewest
    assert set(failed) == {each for each, entry in EXCEPTIONS.items() if name in entry["sweeps"]}
