"""The process group under torchrun, and both examples of data-parallel training."""

import importlib.util

import pytest
import torch

import rank_checks
import teletensor
from harness import BUILD, ROOT, finish, run_program, run_script, start_script
from ranks_harness import assert_passed, launch_checks, torchrun

pytestmark = pytest.mark.usefixtures("known_values")


@pytest.fixture(scope="module")
def checked(servers, tmp_path_factory):
    """Three ranks on two servers, so that two of them form one node."""
    return launch_checks(rank_checks, tmp_path_factory.mktemp("reports"), servers)


@pytest.mark.parametrize("name", rank_checks.CHECKS)
def test_every_rank_finds_that(checked, name):
    assert_passed(checked, name)


def test_a_rank_that_just_exits_still_delivers_what_it_sent(checked):
    assert checked.result.returncode == 0, checked.result.stderr


def test_the_ddp_example_matches_one_process_on_the_joined_batch(servers, tmp_path):
    path = ROOT / "examples/ddp.py"
    run_program(*torchrun(2, path, "--save", tmp_path / "weights", *(s.link for s in servers)))
    specification = importlib.util.spec_from_file_location("ddp", path)
    example = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(example)
    torch.manual_seed(0)
    model = example.make_model()
    optimizer = example.make_optimizer(model)
    for step in range(20):
        x, y = example.make_batch(step, ranks=2)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    trained = torch.load(tmp_path / "weights")
    torch.testing.assert_close(trained, dict(model.state_dict()), rtol=0, atol=1e-5)


def test_the_cpp_example_matches_pytorch_on_the_joined_batch(servers, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    model = torch.nn.ModuleDict({"hidden": torch.nn.Linear(16, 64), "out": torch.nn.Linear(64, 1)})
    files.save_file(model.state_dict(), tmp_path / "start")
    flags = ["--from", tmp_path / "start", "--save", tmp_path / "end"]
    output = run_program(BUILD / "examples/data_parallel", *flags, *(s.link for s in servers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    batches = (torch.arange(20 * 64 * 16) ** 2 % 1009).sin().view(20, 64, 16)
    for x, line in zip(batches, output.splitlines(), strict=True):
        optimizer.zero_grad()
        loss = (model["out"](model["hidden"](x).tanh()) - x[:, :4].sum(1, True)).square().mean()
        loss.backward()
        optimizer.step()
        assert float(line.split()[-1]) == pytest.approx(loss.item(), rel=1e-4)
    trained = files.load_file(tmp_path / "end")
    torch.testing.assert_close(trained, dict(model.state_dict()), rtol=0, atol=1e-5)


INIT = """
import datetime, sys, torch, teletensor, torch.distributed as dist
def init(rank):
    limit = datetime.timedelta(seconds={seconds})
    try:
        dist.init_process_group("teletensor", "file://{store}", limit, 2, rank)
    except teletensor.PeerError as error:
        print(error)
"""


def test_a_rank_that_never_joins_is_named(servers, tmp_path):
    source = INIT.format(store=tmp_path / "store", seconds=1) + "init(0)"
    assert "rank 1 did not join the process group within 1 s" in run_script(source, servers[0].link)


def test_every_rank_is_told_the_config_line_that_a_server_lacks(servers, tmp_path):
    source = INIT.format(store=tmp_path / "store", seconds=60)
    with teletensor.local_server(peers="") as strict:
        links = [servers[0].link, strict.link]
        ranks = [start_script(f"{source}init({rank})", link) for rank, link in enumerate(links)]
        address = servers[0].link.split("@")[1].split("#")[0]
        for output in map(finish, ranks):
            assert output.startswith(f"rank 0 (on {address}) is not among the peers")
            assert f'peers = ["{address}"]' in output


def test_one_group_can_take_cpu_tensors_through_gloo(servers, tmp_path):
    source = f"""
        import torch, teletensor, torch.distributed as dist
        backend, store = "cpu:gloo,remote:teletensor", "file://{tmp_path}/store"
        dist.init_process_group(backend, store, rank=0, world_size=1)
        for device in ("cpu", "remote"):
            x = torch.zeros(1, device=device)
            dist.all_gather_into_tensor(x, torch.ones(1, device=device))
            print(x.item())
    """
    assert run_script(source, servers[0].link).split() == ["1.0", "1.0"]


def test_importing_leaves_the_default_backend_alone(tmp_path):
    source = f"""
        import torch, teletensor, torch.distributed as dist
        dist.init_process_group(init_method="file://{tmp_path}/store", rank=0, world_size=1)
        x = torch.ones(1)
        dist.all_reduce(x)
        print(x.item(), dist.get_backend_config())
    """
    assert run_script(source).startswith("1.0 cpu:gloo")
