"""The memory that a session holds of its device is what it is told, and it comes back."""

import pytest
import torch

import teletensor
from harness import invite, worker_of

MIB = 1 << 20


def test_the_figures_follow_a_tensor_and_empty_cache_returns_it(server):
    device = teletensor.connect(invite(server.state, "ana", "--memory", "1GiB"))
    kept = torch.ones(3, device=device)
    large = torch.ones(64 * MIB, device=device)
    assert 256 * MIB < torch.remote.memory_reserved(device) < 280 * MIB
    assert torch.remote.mem_get_info(device) == pytest.approx((768 * MIB, 1024 * MIB), abs=MIB)
    resident = worker_of(server).memory_info().rss
    del large
    assert torch.remote.mem_get_info(device)[0] == pytest.approx(1024 * MIB, abs=MIB)
    torch.remote.empty_cache()
    assert torch.remote.memory_reserved(device) < 24 * MIB
    assert torch.remote.max_memory_reserved(device) > 256 * MIB
    torch.remote.reset_peak_memory_stats(device)
    assert torch.remote.memory_stats(device)["reserved_bytes.all.peak"] < 24 * MIB
    if torch.remote.get_device_name(device).startswith("cpu"):
        assert worker_of(server).memory_info().rss < resident - 200 * MIB
    assert kept.sum().item() == 3
