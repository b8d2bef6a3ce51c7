"""Reads that the client answers itself: which they are, and that it is never wrong."""

import io
import random

import pytest
import torch

import teletensor
from harness import cost_of, through_relay

pytestmark = pytest.mark.usefixtures("known_values")


def read(tensor):
    """Its values, and the round trips that they took."""
    found = []
    trips = cost_of(tensor.device, lambda: found.append(tensor.tolist())).round_trips
    return found[0], trips


def test_a_growing_mask_is_checked_without_the_server(device):
    mask = torch.tensor([[0, 1, 1]]).to(device)
    for length in range(4, 8):
        mask = torch.cat([mask, mask.new_ones(1, 1)], -1)
        assert read(mask.bool().sum() == length) == (False, 0)
        assert read(mask[:, 1:].all()) == (True, 0)
        assert read(mask.cumsum(-1)[0, torch.arange(1, 3, device=device)]) == ([1, 2], 0)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda d: torch.ones(2, device=d), [1, 1]),
        (lambda d: torch.ones(2, device=d).long(), [1, 1]),
        (lambda d: torch.arange(2, device=d) > 0.5, [False, True]),
        (lambda d: torch.arange(2, device=d).add_(1), [1, 2]),
        (lambda d: torch.arange(4, device=d).view(torch.int32)[2], 1),
        (lambda d: torch.arange(16385, device=d)[-1], 16384),
        (lambda d: torch.randint(5, 6, (), device=d), 5),
    ],
)
def test_the_server_answers_for_the_rest(device, make, expected):
    assert read(make(device)) == (expected, 1)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * 77 - b,
    lambda a, b: torch.where(a > b, a, -b),
    lambda a, b: (a ^ b).t(),
    lambda a, b: a.cumsum(1).flip(0),
    lambda a, b: a[b.abs() % 4, 1],
    lambda a, b: a.to(torch.int8).long().tril(),
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: a.amax(0).expand(4, 4).clone(),
    lambda a, b: torch.full_like(a, 3).masked_fill(b != 0, -9),
    lambda a, b: torch.add(a, b, out=torch.empty_like(a)),
    lambda a, b: torch.mul(a, b, out=a.new_empty(0)),
    lambda a, b: torch.arange(16).view(4, 4).t().to(a.device),
    # Each way of changing what may already be known.
    lambda a, b: a.add_(1),
    lambda a, b: a.zero_(),
    lambda a, b: (a[1].copy_(torch.tensor([9, 8, 7, 6])), a)[1],
    lambda a, b: a.copy_(torch.eye(4, dtype=torch.int64)),
    lambda a, b: torch.sub(b.clone(), 2, out=a),
    lambda a, b: a.index_put_((torch.tensor([0]), torch.tensor([2])), torch.tensor(5).to(a.device)),
    lambda a, b: (torch._foreach_add_([a], 3), a)[1],
    lambda a, b: (a.view(torch.float64).zero_(), a)[1],
    lambda a, b: (a.untyped_storage().fill_(1), a)[1],
]


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_read_as_on_the_cpu(device, seed):
    draw = random.Random(seed)
    pools = [[torch.arange(-8, 8).view(4, 4).to(d)] for d in ("cpu", device)]
    answered_here = 0
    for _ in range(150):
        step = draw.choice(STEPS[: 13 if draw.random() < 0.7 else None])
        a, b, looked_at = (draw.randrange(len(pools[0])) for _ in range(3))
        for pool in pools:
            pool.append(step(pool[a], pool[b]))
        for position in (a, looked_at, -1):
            values, trips = read(pools[1][position])
            assert values == pools[0][position].tolist()
            answered_here += trips == 0
    assert 30 < answered_here < 450


def test_statistics_that_were_loaded_as_bytes_are_saved_as_they_have_become(device):
    def saved(value):
        file = io.BytesIO()
        torch.save(value, file)
        file.seek(0)
        return file

    state = torch.load(saved([torch.zeros(2), torch.ones(2)]), map_location=device)
    torch.nn.functional.batch_norm(torch.full((4, 2), 10.0).to(device), *state, training=True)
    assert torch.load(saved(state), map_location="cpu")[0].tolist() == pytest.approx([1, 1])


def test_a_failure_ends_what_was_known(device):
    kept = torch.arange(3, device=device)
    torch.zeros(3, device=device).take(torch.tensor([3], device=device))
    kept.copy_(torch.tensor([7, 8, 9]))
    with pytest.raises(IndexError):
        torch.remote.synchronize(device)
    assert read(kept) == ([0, 1, 2], 1)
    assert read(torch.arange(2, device=device)) == ([0, 1], 0)


def test_so_does_the_end_of_the_session(server):
    known = torch.arange(2, device=teletensor.connect(server.link))
    server.close()
    with pytest.raises(teletensor.SessionEndedError):
        torch.remote.synchronize(known.device)
    with pytest.raises(teletensor.SessionEndedError):
        known.tolist()


def test_a_copy_from_another_session_replaces_what_was_known(device, server):
    known = torch.arange(2, device=device)
    known.copy_(torch.tensor([7, 8]).to(teletensor.connect(server.link)))
    assert known.tolist() == [7, 8]


def test_a_known_read_still_completes_the_reads_before_it(server):
    device = teletensor.connect(through_relay(server.link, rtt_ms=100)[1])
    known = torch.arange(2, device=device)
    ahead = torch.ones(2, device=device).to("cpu", non_blocking=True)
    assert known.tolist() == [0, 1]
    assert ahead.tolist() == [1, 1]


def test_it_can_be_turned_off(shared_server, monkeypatch):
    monkeypatch.setenv("TELETENSOR_KNOWN_VALUES", ' "Off" ')
    assert read(torch.arange(2, device=teletensor.connect(shared_server.link))) == ([0, 1], 1)
    monkeypatch.setenv("TELETENSOR_KNOWN_VALUES", "maybe")
    with pytest.raises(ValueError, match="TELETENSOR_KNOWN_VALUES is 'maybe'"):
        teletensor.connect(shared_server.link)
