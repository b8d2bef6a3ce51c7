"""A GPU server gets the kernels that a CUDA program gets, and no op waits for its shapes.

`./dev test` compares the first few samples of each op, and `./dev test opinfo` all of them.
"""

import copy
import fnmatch
import functools
import tomllib
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import teletensor
import workloads
from cuda_choices import Comparison, NoReferenceError
from harness import SIMULATOR, simulated_gpus
from sweep import CHOSEN, SAMPLES, Sweep, chosen_ops, tensors

LISTED = tomllib.loads(Path(__file__).with_name("cuda_differences.toml").read_text())

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not SIMULATOR.exists(), reason="this build has no CUDA"),
]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "ops"
    with pytest.MonkeyPatch.context() as patch, path.open("w+") as log:
        for name, value in simulated_gpus(gpus=1, op_log=path).items():
            patch.setenv(name, value)
        patch.setenv("TELETENSOR_KNOWN_VALUES", "0")
        with teletensor.local_server("cuda:0", isolation="off") as server:
            # Or torch.tensor would make real CUDA tensors, now that the process has an accelerator.
            torch._C._set_only_lift_cpu_tensors(True)
            yield Comparison(teletensor.connect(server.link), log)
            torch._C._set_only_lift_cpu_tensors(False)


def listed(kind):
    return {op for entry in LISTED[kind] for op in entry["ops"]}


def by_place(differences, program):
    return {f"{op.removeprefix('aten::')} in {program}": how for op, how in differences.items()}


def expect_only_listed(found):
    is_listed = {place for pattern in listed("differs") for place in fnmatch.filter(found, pattern)}
    unlisted = [f"{place}: {found[place]}" for place in found.keys() - is_listed]
    assert not unlisted, "\n".join(unlisted)


def backward_too(outputs, leaves):
    # Twice each, since a lone root on a local GPU gets a second one, which would show as ops.
    if roots := [each for each in tensors(outputs) if each.requires_grad] * 2:
        torch.autograd.grad(roots, leaves, list(map(torch.ones_like, roots)), allow_unused=True)


def placeholder(device, tensor, channels_last=False):
    """Neither side computes, so the values don't matter."""
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    made = torch.empty(length, dtype=tensor.dtype, device=device)
    made = made.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if channels_last and tensor.dim() in formats and tensor.is_floating_point():
        made = torch.empty_like(made, memory_format=formats[tensor.dim()])
    return made.requires_grad_(tensor.requires_grad)


def variants(op, dtype, limit):
    """Each sample as it is, and the first few that have images also with their channels last."""
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    samples = Sweep("cpu", dtype).samples(op, grad) if dtype in op.supported_dtypes("cuda") else []
    yield from ((sample, False) for sample in samples[:limit])
    images = [each for each in samples if any(t.dim() in (4, 5) for t in tensors(each.input))]
    yield from ((sample, True) for sample in images[:limit])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ops_are_sent_as_cuda_would_run_them(comparison, dtype, capsys):
    def prepare(op, sample, channels_last, device):
        given = ((sample.input, *sample.args), dict(sample.kwargs))
        args, kwargs = tree_map_only(
            torch.Tensor, lambda each: placeholder(device, each, channels_last), given
        )
        kwargs |= {"device": device} if "device" in kwargs else {}
        leaves = [each for each in tensors((args, kwargs)) if each.requires_grad]
        return lambda: backward_too(op.op(*args, **kwargs), leaves)

    compared, found = 0, {}
    limit = SAMPLES and (SAMPLES if dtype == torch.float32 else 1)
    for op in chosen_ops():
        for variant in variants(op, dtype, limit):
            try:
                differences = comparison.differences(functools.partial(prepare, op, *variant))
            except NoReferenceError:
                continue
            compared += 1
            found = by_place(differences, op.full_name) | found
    with capsys.disabled():
        print(f"\n{dtype}: {compared} samples, {len(found)} differences")
    assert compared > 400 or CHOSEN
    expect_only_listed(found)


def language_model(model):
    tokens = torch.arange(16).view(2, 8)
    # With a mask of its own making, the model would read values, which fake tensors lack.
    options = {"attention_mask": torch.zeros(2, 1, 8, 8), "use_cache": False}
    return model, (), {"input_ids": tokens, "labels": tokens, **options}


MODELS = {
    "gpt2": lambda: language_model(workloads.small_gpt()),
    "llama": lambda: language_model(workloads.small_llama(layers=2)),
    "resnet": lambda: (workloads.small_resnet(), (torch.ones(2, 3, 64, 64),), {}),
    "channels-last": lambda: (
        torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.SiLU(), torch.nn.Dropout()),
        (torch.ones(2, 4, 6, 6).to(memory_format=torch.channels_last),),
        {},
    ),
    "rms-norm": lambda: (torch.nn.RMSNorm(8), (torch.ones(2, 8),), {}),
    "cell": lambda: (torch.nn.LSTMCell(4, 8), (torch.ones(2, 4),), {}),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_models_are_sent_as_cuda_would_run_them(comparison, name, autocast):
    def prepare(device):
        state, (args, kwargs) = tree_map_only(
            torch.Tensor, functools.partial(placeholder, device), (weights, inputs)
        )
        leaves = [each for each in state.values() if each.requires_grad]

        def run():
            # Unlike torch.autocast, these don't ask whether there is such a device.
            torch.set_autocast_dtype(device.type, torch.bfloat16)
            torch.set_autocast_enabled(device.type, autocast)
            try:
                with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                    output = torch.func.functional_call(model, state, args, kwargs)
            finally:
                torch.set_autocast_enabled(device.type, False)
                torch.clear_autocast_cache()
            backward_too(getattr(output, "loss", output), leaves)

        return run

    pytest.importorskip("transformers")
    model, *inputs = MODELS[name]()
    weights = dict([*model.named_parameters(), *model.named_buffers()])
    expect_only_listed(by_place(comparison.differences(prepare), name))


@pytest.mark.parametrize(
    ("kind", "options", "kernel"),
    [
        (torch.optim.AdamW, {}, "aten::_foreach_addcdiv_.ScalarList"),
        (torch.optim.AdamW, {"fused": True}, "aten::_fused_adamw_"),
        (
            torch.optim.Adam,
            {"fused": True, "lr": torch.tensor(0.1)},
            "aten::_fused_adam_.tensor_lr",
        ),
        (torch.optim.SGD, {"momentum": 0.9}, "aten::_foreach_add_.List"),
        (torch.optim.SGD, {"momentum": 0.9, "fused": True}, "aten::_fused_sgd_"),
    ],
)
def test_optimizers_take_their_kernels_for_many_tensors(comparison, kind, options, kernel):
    weights = [torch.nn.Parameter(torch.ones(3, device=comparison.device)) for _ in range(40)]
    optimizer = kind(weights, **copy.deepcopy(options))
    for each in weights:
        each.grad = torch.ones_like(each)
    optimizer.step()
    comparison.ops_received()
    optimizer.step()
    received = comparison.ops_received()
    assert kernel in received
    assert len(received) < 15
    assert not [line for line in received if line.endswith(" asked")]


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_a_recurrent_network_is_one_op_each_way(comparison, kind):
    network = kind(4, 8, 2, bidirectional=True).to(comparison.device)
    sequence = torch.ones(50, 3, 4, device=comparison.device)
    comparison.ops_received()
    network(sequence)[0].sum().backward()
    received = comparison.ops_received()
    assert [op for op in received if "rnn" in op] == ["teletensor::rnn", "teletensor::rnn_backward"]
    assert len(received) < 8


def test_the_gpus_own_products_wait_for_no_shape(comparison):
    def ones(*sizes, dtype=torch.bfloat16):
        return torch.empty(sizes, dtype=dtype, device=comparison.device)

    packed = torch._convert_weight_to_int4pack(ones(16, 64, dtype=torch.uint8), 2)
    eight, scales = ones(32, 64, dtype=torch.float8_e4m3fn), ones(32, dtype=torch.float32)
    experts = ones(2, 16, 64, dtype=torch.float8_e4m3fn).mT
    offsets = ones(2, dtype=torch.int32)
    results = [
        torch._weight_int4pack_mm(ones(3, 128), packed, 32, ones(4, 16, 2)),
        torch._scaled_grouped_mm(eight, experts, scales, scales.view(2, 16), offsets),
        torch._grouped_mm(
            ones(32, 64, dtype=torch.half), ones(2, 64, 16, dtype=torch.half), offsets
        ),
        torch.mm(ones(3, 4), ones(4, 5), out_dtype=torch.float32),
    ]
    assert [(*each.shape, each.dtype) for each in results] == [
        (3, 16, torch.bfloat16),
        (32, 16, torch.bfloat16),
        (32, 16, torch.half),
        (3, 5, torch.float32),
    ]
    assert len(comparison.ops_received()) == 5
