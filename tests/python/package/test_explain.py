import heapq
import inspect

import torch

import teletensor
from harness import through_relay


def test_each_wait_and_transfer_is_put_down_to_its_line(server, capsys):
    _relay, link = through_relay(server.link, rtt_ms=20)
    device = teletensor.connect(link)
    before = teletensor.stats(device)
    with teletensor.explain() as explanation:
        first = inspect.currentframe().f_lineno + 1
        x = torch.ones(1000).to(device)
        sums = [(x * i).sum().item() for i in range(5)]
        x[x > 0]
        torch.remote.synchronize(device)
        x.half().cpu()
        waits = (teletensor.stats(device) - before).round_trips
    x.cpu()
    assert sums == [0, 1000, 2000, 3000, 4000]
    costs = explanation.costs
    assert {cost.file for cost in costs} == {__file__}
    assert sorted((c.line - first, c.cause, c.round_trips, c.bytes) for c in costs) == [
        (0, "upload", 0, 4000),
        (1, "item", 5, 20),
        (2, "aten::index.Tensor", 1, 0),
        (3, "synchronize", 1, 0),
        (4, "download", 1, 2000),
    ]
    assert waits == 8
    assert costs[0].cause == "item"
    assert 5 * 0.020 <= costs[0].lost_seconds <= costs[0].seconds
    table = capsys.readouterr().err.splitlines()
    assert f"test_explain.py:{first + 1}: sums = " in table[1]
    assert "teletensor.later" in table[2]
    assert "teletensor.to_cpu" in table[2]


def test_a_librarys_wait_is_put_down_to_the_line_that_called_it(device):
    explanation = teletensor.explain()
    assert heapq.nlargest(2, torch.arange(3, device=device), key=float)[0].device == device
    explanation.stop()
    assert {cost.file for cost in explanation.costs} == {__file__}
    assert any(cost.by_way_of.startswith("heapq:") for cost in explanation.costs)
