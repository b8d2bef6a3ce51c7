"""Training loops wait only to log, and give the results that they give with their stock waits."""

import json
import math
import os
import sys
from pathlib import Path

import pytest
import torch

import teletensor
from harness import cost_of, run_program
from teletensor._pacing import switch

pytestmark = pytest.mark.usefixtures("known_values")


def printed_by(script, link):
    """A trainer gives the server CUDA's name for good, so it needs a process of its own."""
    output = run_program(sys.executable, Path(__file__).with_name(script), link=link)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def trainer(shared_server, known_values):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    if not switch.knows("transformers"):
        pytest.skip("this version isn't paced")
    return printed_by("trainer_waits.py", shared_server.link)


@pytest.mark.parametrize("arguments", ["default", "fp16", "unfiltered"])
def test_trainer_waits_once_for_each_log_and_logs_the_same(trainer, arguments):
    stock, paced = trainer[arguments]["0"], trainer[arguments]["1"]
    assert repr(paced["results"]) == repr(stock["results"])
    assert math.isfinite(paced["results"][0]) == (arguments != "unfiltered")
    assert paced["waits"] == [0, 0, 0, 1, 0, 0, 0]
    assert sum(stock["waits"]) > (1 if arguments == "unfiltered" else 7)


def test_trainer_raises_a_failure_long_before_its_next_log(trainer):
    assert 1 <= trainer["failure"] < 1000  # A program is at most 32,768 ops ahead.


def test_lightning_waits_only_for_loggers_and_for_code_that_asks(shared_server, monkeypatch):
    if not (folder := os.environ.get("TELETENSOR_TEST_REFERENCES")):
        pytest.skip("./dev test installs Lightning")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ.get('PYTHONPATH', '')}:{folder}")
    stock, paced, with_default_bar = printed_by("lightning_waits.py", shared_server.link)
    assert min(stock["waits"]) >= 4
    for run in (paced, with_default_bar):
        assert run["results"] == stock["results"]
        # The bar's first values, the loggers' steps, and the step in which the model asks. A read
        # that has come back before the program gets to its wait is not counted.
        assert {step for step, waits in enumerate(run["waits"]) if waits} <= {0, 4, 8, 9}
        assert max(run["waits"]) <= 1
    assert len(paced["shown"]) == len(stock["shown"])
    assert all(loss in stock["shown"][: step + 1] for step, loss in enumerate(paced["shown"]))
    assert paced["shown"][-1] == stock["shown"][-1]


@pytest.mark.parametrize(("fused", "waits"), [(True, 0), (False, 1)])
def test_a_scaler_waits_only_without_a_fused_optimizer_and_clipping_never(device, fused, waits):
    def trained(where):
        weight = torch.ones(4, device=where, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(torch.device(where).type)
        for factor in (1, math.inf, 2):
            optimizer.zero_grad()
            scaler.scale((weight * factor).square().sum()).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_([weight], 1)
            torch.nn.utils.clip_grad_value_([weight], 0.4)
            scaler.step(optimizer)
            scaler.update()
        return weight.detach(), optimizer.state[weight]["step"]

    found = []
    with teletensor.explain() as explanation:
        assert cost_of(device, lambda: found.extend(trained(device))).round_trips == 3 * waits
    torch.testing.assert_close(found, list(trained("cpu")), check_device=False)
    assert any("fused=True" in cost.cure for cost in explanation.costs) != fused
