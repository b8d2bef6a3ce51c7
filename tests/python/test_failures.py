"""When an op, a process or the link fails."""

import signal
import threading
import time

import psutil
import pytest
import torch

import teletensor
from harness import (
    ON_GPU,
    eventually,
    finish,
    gone,
    invite,
    parts,
    run_script,
    start_script,
    status,
    worker_of,
)


def out_of_range(device):
    return torch.zeros(3, device=device)[torch.tensor([7], device=device)]


def keep_busy(device):
    """Queues far more work than any test waits for."""
    x = torch.eye(8192 if ON_GPU else 1500, device=device)
    for _ in range(5000):
        x = x @ x
    return x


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
    assert bystander.tolist() == [2, 2]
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
    huge = torch.empty(1 << 50, dtype=torch.uint8, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        huge[:1].cpu()
    assert torch.ones(2, device=device).sum().item() == 2


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_running_out_of_memory_in_backward_costs_no_weights(server, earlier_steps):
    device = teletensor.connect(invite(server.state, "ana", "--memory", "40MiB"))
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)

    def step(rows):
        optimizer.zero_grad()
        loss = (model(torch.ones(rows, 8, device=device)) - 1).square().mean()
        value = loss.item()  # The forward pass fits.
        loss.backward()
        optimizer.step()
        return value

    for _ in range(earlier_steps):
        step(4)
    before = [p.detach().cpu() for p in model.parameters()]
    step(4096)  # Two activations of 16 MiB fit; their gradient doesn't.
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)of your 40.0 MiB.*skipped"):
        torch.remote.synchronize(device)
    assert all(torch.equal(p.cpu(), b) for p, b in zip(model.parameters(), before, strict=True))
    losses = [step(4) for _ in range(30)]
    assert min(losses[1:]) < losses[0]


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
    keep_busy(teletensor.connect(server.link))
    second = teletensor.connect(invite(server.state, "ben"))
    assert torch.arange(4, device=second).sum().item() == 6
    assert status(server.state)["sessions"][0]["ops"] < 5000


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


@pytest.mark.parametrize("transfer", ["remote.copy_(local)", "local.copy_(remote)"])
def test_ctrl_c_interrupts_a_transfer_and_the_session_goes_on(server, transfer):
    script = start_script(
        f"""
        import signal, torch, teletensor
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        device = teletensor.connect(timeout=30)
        local, remote = torch.zeros(1 << 25), torch.ones(1 << 25, device=device)
        torch.remote.synchronize(device)
        print("ready")
        input()
        try:
            print("copying")
            {transfer}
        except KeyboardInterrupt:
            print("interrupted")
        input()
        torch.remote.synchronize(device)
        try:
            print(remote[-1].item(), local.sum().item())
        except RuntimeError as error:
            print(error)
        """,
        server.link,
    )
    assert script.stdout.readline() == "ready\n"
    worker = worker_of(server)
    worker.suspend()
    print(file=script.stdin, flush=True)
    assert script.stdout.readline() == "copying\n"
    time.sleep(0.5)
    script.send_signal(signal.SIGINT)
    assert script.stdout.readline() == "interrupted\n"
    worker.resume()
    print(file=script.stdin, flush=True)
    outcome = "upload was interrupted" if transfer.startswith("remote") else "1.0 0.0"
    assert outcome in finish(script)


@pytest.mark.parametrize("fate", ["up", "dead", "frozen"])
def test_exit_with_live_tensors_is_clean(server, fate):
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
    if fate == "dead":
        psutil.Process(server.pid).kill()
    elif fate == "frozen":
        worker.suspend()
    print(file=script.stdin, flush=True)
    assert finish(script) == ""
    if fate != "frozen":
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
