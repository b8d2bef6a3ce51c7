"""Ctrl-C leaves little work queued, and every tensor whole."""

import contextlib
import signal
import threading

import pytest
import torch

import teletensor
from harness import ON_GPU, cost_of, eventually, status, through_relay, worker_of

MIB = 1 << 20


@contextlib.contextmanager
def ctrl_c_when(condition):
    """The block must be interrupted."""

    def press():
        eventually(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job ignores it.
    thread = threading.Thread(target=press)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            thread.start()
            yield
    finally:
        thread.join()
        signal.signal(signal.SIGINT, handler)


def ctrl_c_soon():
    due = threading.Event()
    threading.Timer(1, due.set).start()
    return ctrl_c_when(due.is_set)


@contextlib.contextmanager
def stalled(server):
    (worker := worker_of(server)).suspend()
    try:
        yield
    finally:
        worker.resume()


def test_few_heavy_ops_are_queued_and_those_that_were_all_take_effect(server):
    device = teletensor.connect(server.link)
    x = torch.eye(16384 if ON_GPU else 1500, device=device)
    count = torch.zeros((), device=device)
    torch.remote.synchronize(device)
    issued = 0
    with stalled(server), ctrl_c_soon():
        for issued in range(100_000):  # noqa: B007
            x = x @ x
            count += 1
    assert 1 <= issued <= 4
    assert (count.item() in (issued, issued + 1), x[0, 0].item()) == (True, 1)


def test_many_light_ops_are_queued_without_waiting(server):
    x = torch.zeros(8, device=teletensor.connect(server.link))
    torch.remote.synchronize(x.device)
    with stalled(server):
        for _ in range(20_000):
            x += 1
    assert x[0].item() == 20_000


@pytest.mark.parametrize("link_is_known_fast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_interrupted_upload_into_a_row_is_whole_or_undone(server, link_is_known_fast, dtype):
    device = teletensor.connect(server.link)
    table = torch.ones(2, 40 * MIB, dtype=dtype, device=device)
    source = torch.full([40 * MIB], 2.0)
    for _ in range(link_is_known_fast):
        source.to(device)
    torch.remote.synchronize(device)
    with stalled(server), ctrl_c_soon():
        table[0].copy_(source)
    source.fill_(3)
    ranges = [tuple(each.item() for each in row.aminmax()) for row in table]
    assert ranges in ([(1, 1), (1, 1)], [(2, 2), (1, 1)])
    assert table[0].copy_(source).min().item() == 3


@pytest.mark.parametrize("link_is_known_fast", [False, True])
def test_an_interrupted_download_into_a_tensor_is_whole_or_undone(server, link_is_known_fast):
    relay, link = through_relay(server.link)
    remote = torch.ones(50 * MIB, device=teletensor.connect(link))
    local = torch.zeros(50 * MIB)
    for _ in range(link_is_known_fast):
        remote.cpu()
    relay.set_speed(0, 800)
    start = relay.bytes_down
    with ctrl_c_when(lambda: relay.bytes_down > start + 5 * MIB):
        local.copy_(remote)
    assert tuple(map(float, local.aminmax())) in ((0, 0), (1, 1))


def test_an_upload_that_is_staged_in_pieces_arrives_whole(server):
    _, link = through_relay(server.link, mbit=200)
    source = torch.arange(3 * 4 * MIB + 15, dtype=torch.int32).view(3, -1).t()
    table = torch.zeros_like(source, device=teletensor.connect(link))
    assert torch.equal(table.copy_(source).cpu(), source)


def test_little_of_an_interrupted_transfer_is_left_on_a_slow_link(server):
    relay, link = through_relay(server.link, mbit=20)
    device = teletensor.connect(link)
    remote, local = torch.ones(16 * MIB, device=device), torch.zeros(16 * MIB)
    for to, source in ((remote, local), (local, remote)):
        start = relay.bytes_up + relay.bytes_down
        with ctrl_c_when(lambda start=start: relay.bytes_up + relay.bytes_down > start + 3 * MIB):
            to.copy_(source)
        interrupted = relay.bytes_up + relay.bytes_down
        assert (remote.min().item(), local.max().item()) == (1, 0)
        assert relay.bytes_up + relay.bytes_down - interrupted < 5 * MIB  # Two seconds' worth.


def test_being_held_back_is_no_round_trip_and_keeps_the_server_busy(server):
    device = teletensor.connect(server.link)
    x = torch.eye(1000, device=device)
    assert cost_of(device, lambda: [x @ x for _ in range(30)]).round_trips == 0
    eventually(lambda: status(server.state)["sessions"][0]["ops"] >= 30)
