"""How `torch.compile` splits programs for a server.

Compiling takes seconds for each graph, so this server runs them uncompiled. test_compiler.py, among
the server's tests, has the compiled ones.
"""

import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import teletensor
from harness import ON_GPU, cost_of, run_program, run_script
from ranks_harness import torchrun

DEVICES = os.environ.get("TELETENSOR_TEST_DEVICES", "cpu:1")
CLOSE = {"rtol": 1e-2, "atol": 1e-2} if ON_GPU else {"rtol": 1e-4, "atol": 1e-5}

pytestmark = pytest.mark.filterwarnings("ignore:torch.compile will bring no speed")


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        with teletensor.local_server(DEVICES, compiler="off") as server:
            yield server


@pytest.fixture
def device(plain_server):
    torch.compiler.reset()
    device = teletensor.connect(plain_server.link)
    yield device
    torch.remote.synchronize(device)


def same_as_eager_on_the_cpu(device, program, **close):
    """The program takes a device and a function that compiles, and returns tensors."""
    results = []
    for where, compile_it in ((torch.device("cpu"), lambda f, **_: f), (device, torch.compile)):
        torch.manual_seed(0)
        results.append(program(where, compile_it))
    assert_close(results[1], results[0], check_device=False, **(close or CLOSE))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@torch.library.custom_op("someones::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("someones::increase", mutates_args=("x",))
def increase(x: torch.Tensor) -> None:
    x.add_(1)


doubled.register_fake(torch.empty_like)


def a_transformer_of_any_length(where, compile_it):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0).to(where)
    run = compile_it(model, fullgraph=True, dynamic=True)
    outputs = [run(torch.randn(length, 3, 16).to(where)) for length in (4, 5)]
    torch.cat(outputs)[..., 0].square().sum().backward()
    return outputs, gradients(model)


def a_network_that_updates_its_statistics(where, compile_it):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)).to(where)
    output = compile_it(model)(torch.randn(2, 3, 8, 8).to(where))
    output.mean().backward()
    return output, gradients(model), list(model.buffers())


def grouped_attention_with_a_row_that_sees_nothing(where, compile_it):
    shapes = ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8))
    inputs = [torch.randn(shape).to(where).requires_grad_() for shape in shapes]
    mask = torch.randn(2, 1, 5, 7) > 0
    mask[0, 0, 0] = False

    def attend(query, key, value, mask):
        causal = functional.scaled_dot_product_attention(query, query, query, is_causal=True)
        return functional.scaled_dot_product_attention(causal, key, value, mask, enable_gqa=True)

    output = compile_it(attend)(*inputs, mask.to(where))
    return output, torch.autograd.grad(output.square().sum(), inputs)


def updated_inputs_and_outputs_that_share_memory(where, compile_it):
    def update(x, y, index):
        x.mul_(2).add_(y)
        y[index] = x[0].sin()
        made = x + 1
        return made, made[1], made.t(), x[0]

    x, y = torch.randn(2, 3, 3).to(where)
    outputs = compile_it(update)(x, y, torch.tensor([1]).to(where))
    outputs[0].add_(1)
    outputs[3].mul_(5)
    return outputs, x, y


def caches_that_gain_a_row_for_each_call(where, compile_it):
    def append(keys, values, place, row):
        keys[place] = row.sin()
        values[place + 1] = row.cos()
        place += 1
        return keys.sum(0) * values.sum(0)

    state = [torch.zeros(4, 3).to(where) for _ in range(2)] + [torch.tensor([0]).to(where)]
    return [compile_it(append)(*state, torch.randn(3).to(where)) for _ in range(3)], state


def graph_breaks(where, compile_it):
    def branch(x):
        y = x.sin() + 1
        return y.exp() * 2 if y.sum().item() > 3 else y.cos() - 1

    return [compile_it(branch)(torch.full((3,), value).to(where)) for value in (1.0, -1.0)]


def constants_and_no_inputs(where, compile_it):
    return compile_it(
        lambda: torch.arange(3, device=where).sin() + torch.tensor([1, 2, 4]).to(where)
    )()


def a_visit_from_the_cpu(where, compile_it):
    return compile_it(lambda x: (x.to(where).sin() + torch.arange(3, device=where)).cpu())(
        torch.ones(3)
    )


def numbers_that_change(where, compile_it):
    run = compile_it(lambda x, a, n: (x * a + n).tanh(), dynamic=True)
    x = torch.randn(4).to(where)
    return [run(x, a, n) for a, n in ((0.5, 3), (0.7, -1), (0.1, 1))]


def control_flow(where, compile_it):
    def choose(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() * 2, (x,)) * 3 + 1

    return [compile_it(choose, fullgraph=True)(torch.full((3,), x).to(where)) for x in (1.0, -1.0)]


def shapes_that_depend_on_values(where, compile_it):
    run = compile_it(lambda x: (x[x.sin() > 0].exp() + 1) * (x > 0).sum().item(), fullgraph=True)
    return [run(torch.randn(9).to(where)) for _ in range(2)]


def custom_ops(where, compile_it):
    def mix(x):
        y = doubled(x.sin() + 1)
        increase(y)
        return y.cos() * y

    return compile_it(mix, fullgraph=True)(torch.randn(4).to(where))


def an_optimizers_step(where, compile_it):
    model = nn.Linear(3, 3).to(where)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    step = compile_it(optimizer.step)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(3).to(where)).square().sum().backward()
        step()
    return list(model.parameters())


@pytest.mark.parametrize(
    "program",
    [
        a_transformer_of_any_length,
        a_network_that_updates_its_statistics,
        grouped_attention_with_a_row_that_sees_nothing,
        updated_inputs_and_outputs_that_share_memory,
        caches_that_gain_a_row_for_each_call,
        graph_breaks,
        constants_and_no_inputs,
        a_visit_from_the_cpu,
        numbers_that_change,
        control_flow,
        shapes_that_depend_on_values,
        custom_ops,
        an_optimizers_step,
    ],
)
def test_the_results_are_the_cpus_with(device, program):
    same_as_eager_on_the_cpu(device, program)


@pytest.mark.parametrize(
    "choice",
    [
        *({"mode": mode} for mode in ("reduce-overhead", "max-autotune", "lite")),
        *({"backend": backend} for backend in ("inductor", "aot_eager")),
    ],
    ids=str,
)
def test_every_way_to_ask_for_it_works(device, choice):
    def program(where, compile_it):
        x = torch.randn(1, 2, 4, 8).to(where).requires_grad_()
        run = compile_it(lambda x: functional.scaled_dot_product_attention(x, x, x) + 1, **choice)
        return [torch.autograd.grad(run(x * n).square().sum(), x) for n in (1, 2)]

    same_as_eager_on_the_cpu(device, program)


def test_a_graph_that_is_not_compiled_becomes_one_program(device):
    import workloads  # The ranks that run this file as a script can't find it.

    run, x = torch.compile(lambda x: workloads.chain(x, 200)), torch.randn(4)
    remote = x.to(device)
    for _ in range(2):
        run(remote)
    assert cost_of(device, lambda: run(remote)).ops == 1
    assert_close(run(remote).cpu(), workloads.chain(x, 200))


def test_autocast_holds_inside(device):
    def program(where, compile_it):
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)).to(where)
        with torch.autocast(where.type, torch.bfloat16):
            output = compile_it(model)(torch.randn(4, 8).to(where))
        output.float().sum().backward()
        return output, gradients(model)

    same_as_eager_on_the_cpu(device, program, rtol=0.03, atol=0.03)


def test_a_checkpointed_dropout_has_one_mask_for_both_passes(device):
    def dropped(x):
        return checkpoint(lambda x: functional.dropout(x, 0.25) * x, x, use_reentrant=False)

    x = torch.ones(4000, device=device, requires_grad=True)
    output = torch.compile(dropped)(x)
    output.sum().backward()
    assert_close(x.grad, 2 * output)
    assert 900 < (output == 0).sum().item() < 1100


def test_an_export_has_only_pytorchs_ops(device):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0).to(device)
    exported = torch.export.export(model, (torch.ones(4, 3, 16, device=device),))
    assert "teletensor" not in exported.run_decompositions().graph_module.code


def test_cuda_names_and_a_function_compiled_before_connecting_work_and_one_warning_comes(
    plain_server,
):
    script = """
        import torch, teletensor, warnings
        @torch.compile(fullgraph=True)
        def early(x):
            with torch.autocast("cuda", torch.bfloat16):
                y = x.cuda() @ torch.eye(2, device="cuda")
            return (y + x.to("cuda") * (y.dtype == torch.bfloat16)) * 3
        teletensor.use_as_cuda()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            print(early(torch.ones(2)).tolist(), early(torch.ones(2, 2).cuda()).sum().item())
        print(*(each.message for each in seen if "no speed" in str(each.message)), sep="|")
    """
    assert run_script(script, plain_server.link).splitlines() == [
        "[6.0, 6.0] 24.0",
        "torch.compile will bring no speed: the server of remote:0 has not compiled a graph, "
        "since its operator has set `compiler` to off",
    ]


def test_ddp_averages_the_gradients_of_a_model_that_it_has_cut_at_its_buckets(plain_server):
    script = Path(__file__).with_name("compiled_ddp.py")
    assert run_program(*torchrun(2, script), link=plain_server.link).split() == ["True"] * 2
