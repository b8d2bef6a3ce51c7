"""When an op, a process or the link fails."""

import threading
import time

import psutil
import pytest
import torch

import teletensor
from harness import (
    eventually,
    finish,
    gone,
    invite,
    keep_busy,
    parts,
    run_script,
    start_script,
    worker_of,
)


def out_of_range(device):
    return torch.zeros(3, device=device)[torch.tensor([7], device=device)]


def test_a_bad_index_is_raised_once_and_harms_nothing_else(device, server):
    other_session = torch.ones(2, device=teletensor.connect(server.link))
    bystander = torch.ones(2, device=device)
    bad = out_of_range(device)
    derived = bad + 1
    bystander.add_(1)
    assert other_session.tolist() == [1, 1]
    with pytest.raises(
        IndexError, match=r"(?s)index 7 is out of bounds.*aten::index.*float32\[3\]"
    ):
        bystander.cpu()
    assert bystander.tolist() == [1, 1]
    for poisoned in (bad, derived, derived.clone(), derived.double(), derived.repeat(2)):
        with pytest.raises(IndexError, match="earlier error"):
            poisoned.cpu()


def test_skipped_updates_are_counted_and_keep_their_values(device):
    momentum, weights = torch.ones(1, device=device), torch.ones(1, device=device)
    bad = out_of_range(device)
    weights.sub_(momentum.add_(bad))
    with pytest.raises(IndexError, match="2 tensors were skipped"):
        torch.remote.synchronize(device)
    assert (momentum.item(), weights.item()) == (1, 1)
    weights.add_(bad)
    with pytest.raises(IndexError, match="1 tensor were skipped"):
        torch.remote.synchronize(device)


@pytest.mark.parametrize("cure", [lambda x: x.fill_(5), lambda x: x.copy_(torch.full((2,), 5))])
def test_only_overwriting_all_of_a_poisoned_tensor_cures_it(device, cure):
    bad = out_of_range(device).repeat(2)
    bad[0] = 1
    for _ in range(2):
        with pytest.raises(IndexError):
            bad.cpu()
    assert cure(bad).tolist() == [5, 5]


def test_an_impossible_allocation_is_an_ordinary_error(device):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 50, dtype=torch.uint8, device=device)
    assert torch.ones(2, device=device).sum().item() == 2


def test_freed_tensors_return_the_servers_memory(server):
    device = teletensor.connect(invite(server.state, "ana", "--memory", "3MiB"))
    assert sum(torch.ones(1 << 19, device=device).sum() for _ in range(50)).item() == 50 << 19


@pytest.mark.parametrize("victim", ["supervisor", "worker"])
def test_a_kill_during_a_readback_names_the_server(server, victim):
    device = teletensor.connect(server.link)
    worker = worker_of(server)
    pending = keep_busy(device)
    threading.Timer(
        0.3, (worker if victim == "worker" else psutil.Process(server.pid)).kill
    ).start()
    with pytest.raises(teletensor.SessionEndedError, match=f"127.0.0.1:{parts(server.link).port}"):
        pending.cpu()
    with pytest.raises(teletensor.SessionEndedError):
        pending + 1
    eventually(lambda: gone(worker))


def test_a_new_session_replaces_a_dead_one_and_old_tensors_stay_dead(server):
    device = teletensor.connect(server.link)
    old = torch.ones(2, device=device)
    worker_of(server).kill()
    with pytest.raises(teletensor.SessionEndedError):
        old.cpu()
    assert teletensor.connect(server.link) == device
    new = torch.full((2,), 3, device=device)
    with pytest.raises(teletensor.SessionEndedError):
        new + old
    del old
    assert new.tolist() == [3, 3]


def test_a_second_client_is_served_while_the_first_computes(server):
    done = torch.remote.current_stream(
        keep_busy(teletensor.connect(server.link)).device
    ).record_event()
    second = teletensor.connect(invite(server.state, "ben"))
    assert torch.arange(4, device=second).sum().item() == 6
    assert not done.query()


def test_a_frozen_worker_is_reported_and_may_come_back(server):
    x = torch.ones(2, device=teletensor.connect(server.link, timeout=2))
    worker = worker_of(server)
    worker.suspend()
    with pytest.raises(teletensor.ServerSilentError, match="silent for 2 s"):
        x.cpu()
    worker.resume()
    time.sleep(1.5)
    assert x.tolist() == [1, 1]


def test_long_work_is_not_silence_and_other_threads_run_meanwhile(server):
    device = teletensor.connect(server.link, timeout=2)
    pending = keep_busy(device)
    threading.Timer(4, server.close).start()  # Needs the GIL while the readback blocks.
    with pytest.raises(teletensor.SessionEndedError, match="shutting down"):
        pending[0, 0].item()


@pytest.mark.parametrize("ending", ["up", "dead", "frozen"])
def test_exit_with_live_tensors_is_clean(server, ending):
    script = start_script(
        """
        import torch, teletensor
        x = torch.ones(3, device=teletensor.connect(timeout=1000), requires_grad=True)
        (x * x).sum().backward()
        print(x.grad.sum().item())
        input()
        """,
        server.link,
    )
    assert script.stdout.readline() == "6.0\n"
    worker = worker_of(server)
    if ending == "dead":
        psutil.Process(server.pid).kill()
    elif ending == "frozen":
        worker.suspend()
    print(file=script.stdin, flush=True)
    assert finish(script) == ""
    if ending != "frozen":
        eventually(lambda: gone(worker))


def test_a_forked_child_leaves_its_parents_session_alone(shared_server):
    output = run_script(
        """
        import os, torch, teletensor
        x = torch.ones(3, device=teletensor.connect())
        if os.fork() == 0:
            try:
                x + 1
            except NotImplementedError as error:
                print("forked" in str(error))
            del x
            raise SystemExit
        print(os.wait()[1], x.sum().item())
        """,
        shared_server.link,
    )
    assert output.split() == ["True", "0", "3.0"]
