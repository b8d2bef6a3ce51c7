"""FSDP2 and torch.distributed.checkpoint, with two ranks on two servers."""

import re

import pytest
import torch
import torch.distributed.checkpoint as checkpoint

import fsdp_checks
import teletensor
from harness import ROOT, run_program, through_relay
from ranks_harness import assert_passed, launch_checks, torchrun

pytestmark = pytest.mark.usefixtures("known_values")


@pytest.fixture(scope="module")
def checked(servers, tmp_path_factory):
    return launch_checks(fsdp_checks, tmp_path_factory.mktemp("fsdp"), servers)


@pytest.mark.parametrize("name", fsdp_checks.CHECKS)
def test_every_rank_finds_that(checked, name):
    assert_passed(checked, name)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_checkpoint_loads_on_one_cpu(checked):
    weights = fsdp_checks.new_net(seed=1).state_dict()
    checkpoint.load({"model": weights}, checkpoint_id=checked.folder / "saved")
    expected = fsdp_checks.trained_alone(3).state_dict()
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


def test_the_example_learns_and_resumes_with_more_ranks(servers, tmp_path):
    def losses(ranks, *links):
        words = [ROOT / "examples/fsdp.py", "--checkpoint", tmp_path, *links]
        output = run_program(*torchrun(ranks, *words))
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]

    first, second = losses(2), losses(3, *(server.link for server in servers))
    assert second[-1] < second[0] < first[-1] < first[0]


def test_streams_and_events_only_wait_when_asked_to(server):
    # On loopback the answer can come before the wait begins, which is then no round trip.
    device = teletensor.connect(through_relay(server.link, rtt_ms=300)[1])
    side, done = torch.remote.Stream(device), torch.remote.Event()
    before = teletensor.stats(device).round_trips
    with torch.remote.stream(side):
        x = torch.ones(3, device="remote")
        done.record(side)
    x.record_stream(side)
    torch.remote.current_stream(device).wait_event(done)
    assert x.device == device
    assert teletensor.stats(device).round_trips == before
    done.synchronize()
    assert teletensor.stats(device).round_trips == before + 1
    assert done.query()
