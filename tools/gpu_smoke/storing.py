"""The smoke test's steps in which tensors go between the device and the server's disk."""

import json
import time
from typing import Any

from gpu_smoke.place import Place, require

LARGE_BYTES = 128 << 20


def store(place: Place) -> str:
    import torch

    import teletensor
    from teletensor import remote

    device = place.connect()
    values = torch.randn(1 << 10, LARGE_BYTES >> 12)
    rows = values.to(device)
    remote.synchronize()
    start = time.perf_counter()
    teletensor.save({"rows": rows.neg_()}, "rows")
    rows.zero_()
    remote.synchronize()
    saved = time.perf_counter()
    loaded = teletensor.load("rows", device)["rows"]
    seconds = saved - start, time.perf_counter() - saved
    require(loaded.cpu().equal(-values), "a save and a load have changed the values")

    loader = teletensor.DataLoader("rows", 4, device=device)
    require(loader.take([9, 2])["rows"].cpu().equal(-values[[9, 2]]), "a batch has other rows")
    total = torch.zeros_like(rows[:4])
    with remote.graph() as graph:
        total += loader.draw()["rows"].sin().cos().exp()
    graph.replay(times=4)
    expected = values[:16].sin().cos().exp().view(4, 4, -1).sum(0)
    torch.testing.assert_close(total.cpu(), expected)
    rates = [LARGE_BYTES / each / 1e9 for each in seconds]
    return f"values are kept; it saves at {rates[0]:.2f} GB/s and loads at {rates[1]:.2f}"


def parking(place: Place) -> str:
    """The server parks a session that has been idle for a second."""
    import torch
    from torch import nn

    import teletensor

    quota = f"--memory={LARGE_BYTES * 3 // 2}B"
    device, other = place.connect(quota), place.connect(quota)
    layer = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.2, batch_first=True).to(device)
    recurrent = nn.LSTM(64, 64, batch_first=True).to(device)
    large = torch.full((LARGE_BYTES // 4,), 7.0, device=device)

    def find_loss() -> Any:
        torch.manual_seed(0)
        return recurrent(layer(torch.randn(4, 16, 64, device=device)))[0].square().sum()

    def gradients(loss: Any) -> Any:
        weights = [*layer.parameters(), *recurrent.parameters()]
        return teletensor.to_cpu(torch.autograd.grad(loss, weights))

    expected, loss = gradients(find_loss()), find_loss()
    loss.item()
    time.sleep(2.5)
    start = time.perf_counter()
    require(torch.ones(LARGE_BYTES // 4, device=other)[0].item() == 1, "the other has no room")
    seconds = time.perf_counter() - start
    require(json.loads(place.teletensor("status", "--json"))["parked"], "nothing was parked")
    # A GPU's backward kernels may add in any order.
    torch.testing.assert_close(gradients(loss), expected, rtol=1e-3, atol=1e-4)
    require(large.min().item() == large.max().item() == 7, "a tensor has changed")
    return f"a session gives up its memory in {seconds:.2f} s, and goes on with its backward pass"
