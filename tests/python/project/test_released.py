"""What users stored with the first release opens whole.

The files in `released` were written by a build of commit 90dd6ac, and must never be written again.
The key among them serves only this test.
"""

import gzip
import shutil
from pathlib import Path

import pytest
import torch

import teletensor
from harness import BUILD, cost_of, edited, run_program, serving, status

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def state(tmp_path):
    folder = Path(shutil.copytree(RELEASED / "state", tmp_path / "state"))
    for packed in folder.rglob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()
    return folder


def test_a_link_its_limits_and_its_cache_still_work(state):
    weights = (torch.arange(1 << 18) % 251).float()
    with serving(state, "--listen=127.0.0.1:0"):
        users = {user["name"]: user for user in status(state)["users"]}
        assert set(users) == {"owner", "ana"}
        port = int(status(state)["address"].rpartition(":")[2])
        link = (RELEASED / "link").read_text().strip()
        device = teletensor.connect(edited(link, port=port))
        assert torch.remote.mem_get_info(device)[1] == 64 << 20
        moved = []
        cost = cost_of(device, lambda: moved.append(weights.to(device).cpu()))
        assert torch.equal(moved[0], weights)
        assert cost.bytes_sent < weights.nbytes / 100


def test_a_graph_and_a_sharded_checkpoint_still_load():
    """The graph is x * [2, 3] + 0.5, and the checkpoint was saved by two ranks."""
    output = run_program(
        BUILD / "tests/probe", "stored", RELEASED / "graph", RELEASED / "checkpoint"
    )
    rows = [[float(word) for word in line.split()] for line in output.splitlines()]
    assert rows == [[2.5, 30.5], [1, 2, 3, 4, 5, 6], [7, 8]]
