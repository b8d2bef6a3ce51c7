"""Whole random programs against the CPU; programs.py says what they are made of.

TELETENSOR_TEST_PROGRAMS is how many to run, and TELETENSOR_TEST_SEED draws others.
"""

import os

import pytest
import torch

import programs
import teletensor
from harness import ON_GPU, status, through_relay

COUNT = int(os.environ.get("TELETENSOR_TEST_PROGRAMS") or 1000)
SEED = int(os.environ.get("TELETENSOR_TEST_SEED") or 0)

pytestmark = [
    pytest.mark.usefixtures("known_values"),
    pytest.mark.skipif(ON_GPU, reason="a GPU's kernels refuse other things than the CPU's"),
]


@pytest.mark.timeout(300 + COUNT // 5)
def test_programs_do_what_they_do_on_the_cpu(server):
    relay, link = through_relay(server.link)
    device = teletensor.connect(link)
    (session,) = status(server.state)["sessions"]

    def difference(program):
        return programs.find_difference(program, teletensor.connect(link), relay.cut)

    for seed in range(SEED << 32, (SEED << 32) + COUNT):
        if found := difference(program := programs.draw(seed)):
            shortest = difference(programs.shrink(program, difference))
            pytest.fail(f"program {seed}:\n{shortest or found}", pytrace=False)
    assert teletensor.stats(device).ops > 5 * COUNT
    assert [each["pid"] for each in status(server.state)["sessions"]] == [session["pid"]]


def test_a_wrong_op_is_found_and_its_program_is_shrunk(device, monkeypatch):
    def wrong(x):
        return x.zero_() if x.is_cpu else x.fill_(1)

    monkeypatch.setattr(torch.Tensor, "sign_", wrong)

    def difference(program):
        return programs.find_difference(program, device, lambda: None)

    program = next(filter(difference, map(programs.draw, range(1000))))
    assert len(programs.shrink(program, difference)) <= 3 < len(program)
