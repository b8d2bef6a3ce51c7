"""Copies to, from and between remote devices."""

import random

import pytest
import torch

import teletensor
from harness import cost_of, edited, parts
from slow_link import SlowLink

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32]


def random_view(generator, shape):
    """A function that makes a base of zeros on a device, and a strided view of it."""
    order = generator.sample(range(len(shape)), len(shape))
    steps = [generator.choice([1, 1, 2]) for _ in shape]
    starts = [generator.choice([0, 0, 1]) for _ in shape]
    dtype = generator.choice(DTYPES)

    def make(device):
        sizes = [starts[axis] + shape[axis] * steps[axis] for axis in order]
        base = torch.zeros(sizes, dtype=dtype, device=device)
        cuts = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
        return base, base.permute([order.index(axis) for axis in range(len(shape))])[cuts]

    return make


@pytest.mark.parametrize("seed", range(40))
def test_copies_between_any_layouts_and_dtypes(device, seed):
    generator = random.Random(seed)
    shape = [
        generator.randint(0 if seed % 8 == 0 else 1, 4) for _ in range(generator.randint(0, 4))
    ]
    values = torch.randint(0, 100, shape, generator=torch.Generator().manual_seed(seed))
    source, target = random_view(generator, shape), random_view(generator, shape)

    def copy(start, end):
        base, view = target(end)
        view.copy_(source(start)[1].copy_(values))
        return base.cpu()

    for start, end in [("cpu", device), (device, "cpu"), (device, device)]:
        assert torch.equal(copy(start, end), copy("cpu", "cpu"))


def test_a_strided_download_leaves_the_gaps_alone(device):
    base = torch.zeros(8)
    base[::2].copy_(torch.arange(8, device=device)[::2])
    assert base.tolist() == [0, 0, 2, 0, 4, 0, 6, 0]


def test_copies_that_are_staged_in_pieces(device):
    values = torch.arange(3000 * 6000, dtype=torch.int32).view(3000, 6000)
    remote = values[:, ::2].to(device, torch.float64)
    assert torch.equal(remote.t().to("cpu", torch.int32), values[:, ::2].t())


def test_a_broadcast_crosses_once(device):
    target = torch.empty(1000, 1000, device=device)
    row = torch.arange(1000.0)
    assert cost_of(device, lambda: target.copy_(row).sum().item()).bytes_sent < 10_000
    assert torch.equal(target.cpu(), row.expand(1000, 1000))


@pytest.mark.parametrize("count", [10, 20_000_000])
def test_an_upload_takes_the_values_at_the_time_of_the_call(device, count):
    source = torch.ones(count, dtype=torch.int32)
    before = teletensor.stats(device)
    remote = source.to(device, non_blocking=True)
    source.fill_(7)
    assert (teletensor.stats(device) - before).round_trips == 0
    assert remote.sum().item() == count


def test_tensors_past_32_bit_sizes(spare_gibibytes, server):
    """Its offsets pass both 2**31 and 2**32, if the machine has the memory for that."""
    gibibytes = max((size for size in (2, 4) if spare_gibibytes > 2 * size + 2), default=0)
    if gibibytes == 0:
        pytest.skip("not enough memory")
    device = teletensor.connect(server.link)
    count, step = (gibibytes << 27) + 3, 1 << 20

    def values(start, stop):
        return torch.arange(start, min(stop, count)).mul_(0x9E3779B97F4A7C1)

    remote = values(0, count).view(torch.uint8).to(device)
    assert torch.equal(remote[-9:].cpu(), values(count - 2, count).view(torch.uint8)[-9:])
    parts = remote.cpu().view(torch.int64).split(step)
    assert len(parts) == count // step + 1
    assert all(part.equal(values(i * step, (i + 1) * step)) for i, part in enumerate(parts))


def test_a_transposed_tensor_moves_between_servers(device, server):
    values = torch.arange(12.0).view(3, 4).t()
    assert torch.equal(values.to(device).to(teletensor.connect(server.link)).cpu(), values)


def test_a_copy_within_a_server_stays_there():
    with teletensor.local_server(devices=2) as server:
        first = teletensor.connect(server.link)
        second = torch.device("remote", first.index + 1)
        x = torch.arange(1e6, device=first)
        cost = cost_of(first, lambda: x.to(second).sum().item())
        assert cost.bytes_sent + cost.bytes_received < 5000
        assert torch.equal(x.to(second).cpu(), torch.arange(1e6))
        with pytest.raises(RuntimeError, match="same device"):
            x + x.to(second)


def test_a_copy_between_servers_does_not_pass_through_the_client(device, server):
    other = teletensor.connect(server.link)
    source = torch.arange(4e6, device=device)
    source[:1].to(other)
    costs = [cost_of(end, lambda: source.to(other)) for end in (device, other)]
    assert [cost.round_trips for cost in costs] == [0, 0]
    for end in (device, other):
        cost = cost_of(end, lambda: source.to(other).to(device).sum().item())
        assert cost.bytes_sent + cost.bytes_received < 5000
    assert torch.equal(source.to(other).cpu(), torch.arange(4e6))


def test_memory_that_is_freed_while_it_is_being_sent_does_not_run_a_session_out(device):
    with teletensor.local_server(memory="20MiB") as small:
        source = teletensor.connect(small.link)
        total = torch.zeros((), device=device)
        for _ in range(10):
            total += torch.ones(3 << 20, device=source).to(device)[-1]
        assert total.item() == 10


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64])
def test_a_copy_between_servers_rearranges_and_converts_like_a_local_one(device, server, dtype):
    other = teletensor.connect(server.link)
    views = [
        lambda x: x,
        lambda x: x.t(),
        lambda x: x.flatten()[:8:2],
        lambda x: x[:1].expand(4, 4),
        lambda x: torch.complex(x, -x).conj() if dtype.is_complex else x[1],
    ]
    for view in views:
        for place in (lambda y: y[:4], lambda y: y[::2], lambda y: y[4:].t()):
            results = []
            for here, there in ((device, other), ("cpu", "cpu")):
                base = torch.zeros(8, 4, dtype=dtype, device=there)
                place(base).copy_(view(torch.arange(16.0, device=here).view(4, 4)))
                results.append(base.cpu())
            assert torch.equal(*results)


def test_stats_agree_with_a_relays_count(server):
    relay = SlowLink(parts(server.link).port, rtt_ms=5)
    device = teletensor.connect(edited(server.link, port=relay.port))
    torch.ones(500_000).to(device).cpu()
    stats = teletensor.stats(device)
    assert stats.bytes_sent == pytest.approx(relay.bytes_up, abs=1000)
    assert stats.bytes_received == pytest.approx(relay.bytes_down, abs=1000)
    assert 2_000_000 < stats.bytes_sent < 2_030_000
