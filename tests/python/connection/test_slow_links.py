"""What crosses a distant link, counted by the relay, and `teletensor bench`."""

import re

import torch
from torch.testing import assert_close

import teletensor
from harness import command, cost_of, edited, through_relay


def steps(x, count):
    """Each keeps a tensor, so no two use the same ids. Its 2,000 ops take 8 raw bytes each."""
    kept = []
    for _ in range(count):
        for number in range(1000):
            x = (x + number / 7).sin()
        kept.append(x)
    return torch.stack(kept).cpu()


def test_a_repeated_op_costs_under_two_bytes(server):
    relay, link = through_relay(server.link, rtt_ms=20)
    x = torch.zeros(4, dtype=torch.float64, device=teletensor.connect(link))
    steps(x, 1)
    start = relay.bytes_up
    assert_close(steps(x, 10), steps(x.cpu(), 10))
    # Each batch has framing of its own, and their number depends on the machine's speed.
    batches = relay.bytes_down / 80
    assert relay.bytes_up - start - 250 * batches < 2 * 20_000


def test_compressed_steps_go_on_across_cuts(server):
    relay, link = through_relay(server.link, rtt_ms=4)
    x = torch.zeros(4, dtype=torch.float64, device=teletensor.connect(link))
    so_far = relay.bytes_up + relay.bytes_down
    relay.cut_points = [so_far + 1500, so_far + 7000]
    assert_close(steps(x, 10), steps(x.cpu(), 10))
    assert relay.connections >= 4


def test_reads_that_are_asked_for_together_share_a_round_trip(server):
    device = teletensor.connect(through_relay(server.link, rtt_ms=20)[1])

    def nest(d):
        x = torch.arange(12.0).view(3, 4).to(d)
        return {
            "losses": [x.sum() * i for i in range(50)],
            "odd": (x.t()[1:], x[:0], x > 4),
            "n": 3,
        }

    tensors, found = nest(device), []
    assert cost_of(device, lambda: found.append(teletensor.to_cpu(tensors))).round_trips == 1
    assert_close(found[0], nest("cpu"))
    assert teletensor.to_cpu([]) == []


def test_bench_measures_a_link(server):
    result = command("bench", through_relay(server.link, rtt_ms=30, mbit=200)[1])
    assert result.returncode == 0, result.stderr
    figures = {
        name: float(value)
        for name, value in re.findall(r"^([a-z ]+?)  +([\d.]+)", result.stdout, re.M)
    }
    assert list(figures) == ["connect", "round trip", "small ops", "upload", "download"]
    assert figures["connect"] > figures["round trip"] >= 30
    assert 0 < figures["upload"] <= 200
    assert 0 < figures["download"] <= 200
    assert "read results back every few steps" in result.stdout

    refused = command("bench", edited(server.link, token="0" * 32))
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "token" in refused.stderr
