"""The first release's client works with this server, and this client with that release's server.

The release is built from the repository's history, once, and kept beside the other caches.
"""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness import BUILD, ROOT, run_program, serving
from places import DEV_CACHE

pytestmark = pytest.mark.timeout(3600)
RELEASE = "90dd6ac"

TRAINING = """
    import copy, sys, pytest, torch, teletensor
    from torch import nn

    assert teletensor.__file__.startswith(sys.argv[1])
    device = teletensor.connect(sys.argv[2])
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(2)]
    model = nn.Sequential(*layers, nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True))
    images = torch.randn(3, 2, 6, 6)

    def losses(where):
        own = copy.deepcopy(model).to(where)
        optimizer = torch.optim.SGD(own.parameters(), lr=0.1, momentum=0.9)
        for _ in range(4):
            optimizer.zero_grad()
            loss = own(images.to(where)).sin().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(device)) == pytest.approx(list(losses("cpu")), abs=1e-4)
    large = torch.randn(3 << 20)
    assert large.to(device).cpu().equal(large)
    with pytest.raises(Exception, match="out of"):
        large.to(device)[torch.tensor([1 << 30], device=device)].cpu()
    assert (torch.ones(2, device=device) * 3).tolist() == [3, 3]
    print(teletensor.stats(device).ops > 100)
"""

EXCHANGE = """
    import sys, torch, teletensor

    first, second = map(teletensor.connect, sys.argv[2:])
    values = torch.randn(1 << 20)
    print(values.to(first).to(second).neg().to(first).cpu().equal(-values))
"""


@pytest.fixture(scope="module")
def builds():
    source = DEV_CACHE / f"release-{RELEASE}-{Path(sys.prefix).name}"
    build = source / "build"
    if not (build / "build.ninja").exists():
        source.mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        options = ["-Dtests=disabled", "-Dcpu=disabled", "-Dcuda=disabled", "-Doptimization=0"]
        variables = ["CXX=g++", f"LDFLAGS=-Wl,-rpath,{sys.prefix}/lib"]
        run_program("env", *variables, "meson", "setup", build, source, *options)
    run_program("ninja", "-C", build, f"-j{len(os.sched_getaffinity(0))}", seconds=3000)
    return {"old": build, "new": BUILD}


@pytest.fixture(scope="module")
def links(builds, tmp_path_factory):
    programs = {"old": builds["old"] / "server/teletensor", "new": "teletensor"}
    flags = ["--listen=127.0.0.1:0", "--peers=127.0.0.1"]
    with contextlib.ExitStack() as stack:
        servers = {
            age: stack.enter_context(serving(tmp_path_factory.mktemp(age), *flags, program=program))
            for age, program in programs.items()
        }
        yield {age: server.stdout.readline().strip() for age, server in servers.items()}


def run_client(build, source, *links):
    python = ["env", f"PYTHONPATH={build}/client/python", sys.executable]
    return run_program(*python, "-c", textwrap.dedent(source), build, *links)


@pytest.mark.parametrize(("client", "server"), [("old", "new"), ("new", "old")])
def test_a_model_trains_and_an_error_passes(builds, links, client, server):
    assert run_client(builds[client], TRAINING, links[server]) == "True"


@pytest.mark.parametrize("client", ["old", "new"])
def test_an_old_server_and_a_new_one_exchange_tensors(builds, links, client):
    assert run_client(builds[client], EXCHANGE, links["old"], links["new"]) == "True"
