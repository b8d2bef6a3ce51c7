"""Running out of memory raises at the call that allocates, as it does on a local GPU."""

import copy
from pathlib import Path

import pytest
import torch
from accelerate.utils import find_executable_batch_size
from torch import nn

import teletensor
from harness import ON_GPU, cost_of, eventually, invite, worker_of

MIB = 1 << 20


@pytest.fixture
def link(server):
    return invite(server.state, "ana", "--memory", "40MiB")


def of_size(size_bytes, device):
    return torch.empty(size_bytes, dtype=torch.uint8, device=device)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: of_size(21 * MIB, x.device),
        lambda x: torch.zeros(21 * MIB, dtype=torch.uint8).to(x.device),
        lambda x: x.repeat(2),
        lambda x: x.resize_(21 * MIB),
        lambda x: torch.cat([x, x], out=x[:0].clone()),
        lambda x: x.nonzero(),
    ],
)
def test_the_call_that_allocates_raises_and_changes_nothing(link, allocate):
    device = teletensor.connect(link)
    x = of_size(20 * MIB, device).fill_(1)
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory\. Asked .* of your 40.0 MiB"):
        allocate(x)
    assert torch.remote.memory_allocated(device) == torch.remote.max_memory_allocated(device)
    assert (len(x), x.add_(1).min().item()) == (20 * MIB, 2)


def test_a_conversion_that_does_not_fit_keeps_every_weight(link):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(7)))
    expected = copy.deepcopy(model)
    model.to(teletensor.connect(link))
    with pytest.raises(torch.OutOfMemoryError):
        model.double()
    assert {each.dtype for each in model.parameters()} == {torch.float32, torch.float64}
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert torch.equal(ours.cpu().float(), theirs)


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_batch_that_is_too_large_costs_no_weights_and_no_later_round_trips(link, earlier_steps):
    device = teletensor.connect(link)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)

    def step(rows):
        optimizer.zero_grad()
        loss = (model(torch.ones(rows, 8, device=device)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(earlier_steps):
        step(4)
    before = teletensor.to_cpu([each.detach() for each in model.parameters()])
    with pytest.raises(torch.OutOfMemoryError):
        step(4096)  # Two activations of 16 MiB fit, and their gradient doesn't.
    assert all(map(torch.equal, (each.cpu() for each in model.parameters()), before))
    losses = [step(3200)]  # This takes nearly all of the quota.
    assert cost_of(device, lambda: losses.extend(step(3200) for _ in range(5))).round_trips == 0
    assert losses[-1] < losses[0]


def test_accelerate_knows_the_error_and_finds_a_batch_that_fits(link):
    device = teletensor.connect(link)

    @find_executable_batch_size(starting_batch_size=48)
    def fit(size_mib):
        return len(of_size(size_mib * MIB, device)) // MIB

    assert 20 <= fit() <= 40


def test_it_hears_of_what_the_users_other_session_takes_and_frees(server, link):
    device, other = teletensor.connect(link), teletensor.connect(invite(server.state, "ana"))

    def raises_at_once():
        try:
            of_size(20 * MIB, device)
        except torch.OutOfMemoryError:
            return True
        with pytest.raises(torch.OutOfMemoryError):
            torch.remote.synchronize(device)
        return False

    taken = of_size(30 * MIB, other)
    torch.remote.synchronize(other)
    eventually(raises_at_once)
    del taken
    torch.remote.synchronize(other)
    assert of_size(20 * MIB, device).fill_(1)[-1].item() == 1


@pytest.mark.skipif(ON_GPU, reason="it is about the host's memory")
def test_with_no_quota_a_session_gets_no_more_than_the_machine_has(server):
    device = teletensor.connect(server.link)
    free_bytes = torch.remote.mem_get_info(device)[0]
    # Neither of these is ever touched, so Linux itself would grant both.
    most = of_size(free_bytes - 500 * MIB, device)
    with pytest.raises(torch.OutOfMemoryError, match=r"of the server's .* free"):
        of_size(free_bytes // 2 + 500 * MIB, device)
    with pytest.raises(torch.OutOfMemoryError):
        most[:1].expand(2000 * MIB).median().item()  # Its kernel first copies all of that.
    del most
    assert torch.ones(100 * MIB, device=device)[-1].item() == 1

    def score(pid):
        return int(Path(f"/proc/{pid}/oom_score").read_text())

    assert score(worker_of(server).pid) > score(server.pid) + 500
