"""`teletensor.later` gives the values of the moment of the call, and never waits for them."""

import asyncio
import concurrent.futures
import threading

import pytest
import torch

import teletensor
from harness import cost_of, eventually, keep_busy, run_script, worker_of
from teletensor._pacing import futures


def test_it_copies_a_nest_as_it_is_at_the_call_without_a_wait(device):
    def nest(where):
        grid = torch.arange(12.0).view(3, 4).to(where)
        waves = torch.complex(grid, -grid)
        return {
            "views": (grid, grid.T, grid[1:, ::2], grid[0].expand(2, 4), grid[:0], grid[2, 3]),
            "kinds": [grid.bfloat16(), grid > 4, grid.long(), waves.conj(), waves.conj().imag],
            "large": torch.arange(700_000, device=where),
            "others": [torch.ones(2), grid.clone().requires_grad_() * 2, "text", None],
        }

    tensors, started = nest(device), []
    assert cost_of(device, lambda: started.append(teletensor.later(tensors))).round_trips == 0
    for tensor in (tensors["views"][0], tensors["large"], tensors["others"][0]):
        tensor.zero_()
    tensors.clear()
    (future,) = started
    assert not future.cancel()
    assert concurrent.futures.wait([future], timeout=60).done == {future}
    copies, expected = future.result(), nest("cpu")
    assert copies["others"][2:] == ["text", None]
    assert not copies["others"][1].requires_grad
    del copies["others"][2:], expected["others"][2:]
    torch.testing.assert_close(copies, expected, rtol=0, atol=0)
    assert copies["large"].resize_(800_000)[699_999] == 699_999


def test_a_nest_with_nothing_remote_is_done_at_once():
    assert teletensor.later([torch.ones(()), 3]).result(timeout=0) == [1, 3]


def test_asyncio_can_await_it(device):
    async def read():
        return await asyncio.wrap_future(teletensor.later(torch.ones(3, device=device).sum()))

    assert asyncio.run(read()) == 3


@pytest.mark.usefixtures("known_values")
def test_known_values_go_on_and_a_result_that_is_not_there_is_a_wait(server):
    device = teletensor.connect(server.link)
    future = teletensor.later(keep_busy(device))
    before = teletensor.stats(device)
    assert torch.arange(3, device=device).sum().item() == 3
    explanation = teletensor.explain()
    with pytest.raises(TimeoutError):
        future.result(timeout=0.05)
    explanation.stop()
    assert (teletensor.stats(device) - before).round_trips == 1
    worker_of(server).kill()
    assert isinstance(future.exception(timeout=60), teletensor.SessionEndedError)
    assert [(cost.cause, cost.file) for cost in explanation.costs] == [("result", __file__)]
    with pytest.raises(teletensor.SessionEndedError):
        future.result()


def test_a_failure_reaches_the_future_and_still_stops_the_program(device):
    weight = torch.ones(3, device=device)
    earlier = teletensor.later(weight)
    weight[torch.tensor([7], device=device)]
    weight += 1
    future = teletensor.later(weight)
    assert isinstance(future.exception(timeout=60), IndexError)
    weight += 1  # It is skipped too, since the program has not been told.
    assert earlier.result().tolist() == [1, 1, 1]
    with pytest.raises(IndexError):
        torch.remote.synchronize(device)
    assert weight.tolist() == [1, 1, 1]


def test_a_result_that_raises_tells_the_program(device):
    weight = torch.ones(3, device=device)
    future = teletensor.later(weight[torch.tensor([7], device=device)])
    with pytest.raises(IndexError):
        future.result()
    assert (weight + 1).tolist() == [2, 2, 2]


def test_callbacks_run_in_order_and_may_wait_for_the_device_and_other_futures(device):
    seen = []
    one = torch.ones((), device=device)

    def note(future):
        inner = teletensor.later(one * future.result().item())
        seen.append((inner.result(timeout=60).item(), (one + 1).item()))

    with futures._courier._changed:  # So that none is done before it has its callback.
        for number in range(20):
            teletensor.later(one * number).add_done_callback(note)
    eventually(lambda: len(seen) == 20)
    assert seen == [(number, 2) for number in range(20)]


def test_a_slow_callback_holds_the_program_back_at_the_bound(device, monkeypatch):
    monkeypatch.setattr(futures, "_MOST_FUTURES", 4)
    one, gate, made = torch.ones((), device=device), threading.Event(), []
    with futures._courier._changed:
        teletensor.later(one).add_done_callback(lambda _: gate.wait(60))
    thread = threading.Thread(target=lambda: [made.append(teletensor.later(one)) for _ in range(9)])
    thread.start()
    eventually(lambda: len(made) >= 3)
    thread.join(0.2)
    assert len(made) == 3
    gate.set()
    thread.join()
    assert [future.result() for future in made] == [1] * 9


def test_a_callback_that_never_returns_is_an_error_at_the_bound(device, monkeypatch):
    monkeypatch.setattr(futures, "_MOST_BYTES", 8)
    monkeypatch.setattr(futures, "_CALLBACK_SECONDS", 0.05)
    pair, gate = torch.ones(2, device=device), threading.Event()
    eventually(lambda: not futures._courier._pending)
    with futures._courier._changed:
        teletensor.later(pair).add_done_callback(lambda _: gate.wait(60))
    with pytest.raises(teletensor.Error, match="hand slow work to another thread"):
        teletensor.later(pair)
    gate.set()


def test_the_last_callbacks_run_before_the_program_ends(shared_server):
    script = """
        import time, torch, teletensor
        one = torch.ones((), device=teletensor.connect())
        for number in range(3):
            future = teletensor.later(one * number)
            future.add_done_callback(lambda done: (time.sleep(0.1), print(done.result().item())))
    """
    assert sorted(run_script(script, shared_server.link).split()) == ["0.0", "1.0", "2.0"]
