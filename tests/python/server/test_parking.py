"""Sessions on the server's disk, and those that run with no client."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import teletensor
from harness import (
    BUILD,
    ROOT,
    SIMULATOR,
    command,
    eventually,
    finish,
    free_port,
    gone,
    invite,
    metrics,
    run_program,
    serving,
    simulated_gpus,
    start_script,
    status,
    through_relay,
)


class Restartable(contextlib.ExitStack):
    """A server that can be stopped and started again on the same folder and port."""

    def __init__(self, state, *flags, devices=1):
        super().__init__()
        self.devices = devices
        port = free_port()
        self.state, self.flags = state, (f"--listen=127.0.0.1:{port}", "--park-after=1s", *flags)
        self.start()
        self.link = invite(state, "ana")

    def start(self):
        self.process = self.enter_context(serving(self.state, *self.flags, devices=self.devices))

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.communicate(timeout=100)

    def restart(self):
        self.stop()
        self.start()

    def sessions(self, link=None):
        return command("sessions", link or self.link).stdout

    def __exit__(self, *exception):
        command("kick", "all", "--state", self.state)
        return super().__exit__(*exception)


@pytest.fixture
def box(tmp_path):
    with Restartable(tmp_path) as server:
        yield server


def same_bits(ours, theirs):
    torch.testing.assert_close(teletensor.to_cpu(ours), teletensor.to_cpu(theirs), rtol=0, atol=0)


def transformer(device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.2, batch_first=True)
    model = torch.nn.ModuleList([layer, torch.nn.LSTM(32, 32, batch_first=True)]).to(device)
    return model, torch.optim.AdamW(model.parameters(), capturable=True)


def loss_of(model, batch):
    return model[1](model[0](batch))[0].square().mean()


def test_restarts_in_the_middle_of_steps_give_the_bits_of_an_unbroken_run(box, device):
    def train(place, interrupt):
        model, optimizer = transformer(place)
        for step in range(40):
            optimizer.zero_grad()
            loss = loss_of(model, torch.randn(4, 8, 32, device=place))
            if step == 5:  # Attention and the LSTM are keeping their state for the backward pass.
                loss.item()
                interrupt()
            loss.backward()
            if step == 20:  # This one comes while ops are on their way.
                (restarting := threading.Thread(target=interrupt)).start()
            optimizer.step()
        restarting.join()
        return model.state_dict()

    far = teletensor.connect(through_relay(box.link, rtt_ms=40, mbit=100)[1])
    same_bits(train(far, box.restart), train(device, lambda: None))


@pytest.mark.parametrize("devices", ["cpu:1", "wgpu:0", "cuda:0"])
def test_a_cpp_program_trains_to_the_same_bits_across_a_restart(tmp_path, monkeypatch, devices):
    needed = {"wgpu:0": BUILD / "shared/backends/wgpu/libteletensor-wgpu.so", "cuda:0": SIMULATOR}
    if not needed.get(devices, BUILD).exists():
        pytest.skip("this build lacks that backend")
    for name, value in simulated_gpus().items() if devices == "cuda:0" else ():
        monkeypatch.setenv(name, value)
    train, whole, broken = BUILD / "examples/train", tmp_path / "whole", tmp_path / "broken"
    with Restartable(tmp_path / "state", devices=devices) as box:
        run_program(train, "remote", whole, link=box.link)
        eventually(lambda: not status(box.state)["sessions"])
        environment = os.environ | {"TELETENSOR_SERVER": through_relay(box.link, rtt_ms=400)[1]}
        program = box.enter_context(subprocess.Popen([train, "remote", broken], env=environment))
        box.callback(program.kill)
        eventually(lambda: any(each["ops"] for each in status(box.state)["sessions"]))
        box.stop()
        assert list(box.state.glob("parked/*.safetensors"))
        box.start()
        assert program.wait(100) == 0
    assert broken.read_bytes() == whole.read_bytes()


def test_a_failure_an_open_loader_and_a_compiled_graph_outlast_a_restart(box):
    device = teletensor.connect(box.link)
    teletensor.save(torch.arange(10.0), "rows", device)
    teletensor.save(torch.arange(10.0), "replaced", device)
    loader, stale = (teletensor.DataLoader(name, device=device) for name in ("rows", "replaced"))
    teletensor.save(torch.zeros(10), "replaced", device)
    function = torch.compile(lambda x: (x * 2 + 1).relu())
    x = torch.ones(4, device=device)
    assert function(x).tolist() == [3] * 4
    bad = x[torch.tensor([9], device=device)]
    x += 1
    teletensor.later(x).exception()
    box.restart()
    with pytest.raises(IndexError, match="out of bounds"):
        x.tolist()
    assert function(x).tolist() == [3] * 4
    with pytest.raises(IndexError, match="has no values"):
        bad.tolist()
    assert loader.take([7]).item() == 7
    with pytest.raises(RuntimeError, match="replaced while this session was parked"):
        stale.take([7]).item()


def test_a_session_is_parked_while_its_laptop_is_away_and_wakes_only_for_work(box):
    relay, link = through_relay(box.link)
    x = torch.arange(1000.0, device=teletensor.connect(link))
    garbage = x + 1
    assert garbage[0].item() == 1
    worker = psutil.Process(status(box.state)["sessions"][0]["pid"])
    relay.down = True
    relay.cut()
    eventually(lambda: gone(worker) and "parked" in box.sessions())
    assert metrics(box)['sessions{user="ana",state="parked"}'] == 1
    relay.down = False
    connections = relay.connections
    del garbage
    eventually(lambda: relay.connections > connections)
    time.sleep(0.5)
    assert "parked" in box.sessions()
    assert x.sum().item() == 999 * 500
    assert "connected" in box.sessions()
    assert not list(box.state.glob("parked/*"))


def test_a_parked_session_can_be_copied_to_and_can_form_a_group(box):
    here, there = (teletensor.connect(link) for link in (box.link, invite(box.state, "bo")))
    x, y = torch.arange(4.0, device=here), torch.ones(4, device=there)
    teletensor.to_cpu([x, y])
    box.restart()
    assert x.sum().item() == 6
    assert "parked" in box.sessions(invite(box.state, "bo"))
    assert (x.to(there) + y).tolist() == [1, 2, 3, 4]

    script = f"""
        import sys, torch, teletensor, torch.distributed as dist
        x = torch.ones(2, device=teletensor.connect())
        print(x.sum().item())
        rank = int(sys.stdin.readline())
        dist.init_process_group("teletensor", "file://{box.state}/ranks", rank=rank, world_size=2)
        dist.all_reduce(x)
        print(x.tolist())
    """
    with start_script(script, box.link) as first, start_script(script, box.link) as second:
        assert first.stdout.readline() == second.stdout.readline() == "2.0\n"
        box.restart()
        for rank, process in enumerate((first, second)):
            print(rank, file=process.stdin, flush=True)
        assert first.stdout.readline() == second.stdout.readline() == "[2.0, 2.0]\n"


HOLDER = """
    import sys, torch, teletensor
    x = torch.full((6 << 20,), 7.0, device=teletensor.connect())
    print(x[0].item())
    for line in sys.stdin:
        print(x.min().item(), x.max().item())
"""


def test_an_idle_or_killed_session_gives_its_memory_up_and_waits_to_get_it_back(box):
    holder_link, link = (invite(box.state, "bo", "--memory=32MiB") for _ in range(2))
    device = teletensor.connect(link)
    with start_script(HOLDER, holder_link) as holder:
        try:
            assert holder.stdout.readline() == "7.0\n"
            with pytest.raises(torch.OutOfMemoryError):  # It could never fit, so nobody is parked.
                torch.ones(9 << 20, device=device)
            assert "parked" not in box.sessions(link)
            time.sleep(2.5)
            own = torch.ones(6 << 20, device=device)
            assert "parked" in box.sessions(link)

            print(file=holder.stdin, flush=True)
            eventually(lambda: own.sum().item() and "waking" in box.sessions(link))
            assert "is waiting for 24" in holder.stderr.readline()
            own = None
            assert holder.stdout.readline() == "7.0 7.0\n"
        finally:
            holder.kill()
    eventually(lambda: re.search("disconnected|parked", box.sessions(link)))
    assert torch.ones(6 << 20, device=device).sum().item() == 6 << 20
    assert "parked" in box.sessions(link)
    assert "parked" not in command("sessions", link, "--end", "all").stdout
    assert not list(box.state.glob("parked/*"))


def test_a_session_that_cant_be_parked_stays_and_a_program_that_exits_leaves_nothing(box):
    link = invite(box.state, "small", "--store=1MiB")
    relay, relayed = through_relay(link)
    x = torch.ones(1 << 20, device=teletensor.connect(relayed))
    x.sum().item()
    relay.down = True
    relay.cut()
    assert any("can't be parked: it takes 4" in line for line in box.process.stderr)
    relay.down = False
    assert (x + 1).sum().item() == 2 << 20

    with start_script(HOLDER, box.link) as holder:
        holder.stdout.readline()
        box.restart()
        assert "parked" in box.sessions()
        finish(holder)
    assert "no sessions" in box.sessions()


def test_a_damaged_session_is_reported_and_a_revoked_users_is_deleted(box):
    x = torch.ones(1 << 20, device=teletensor.connect(box.link))
    x.sum().item()
    box.stop()
    (path,) = box.state.glob("parked/*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    box.start()
    with pytest.raises(teletensor.SessionEndedError, match="can't be woken: it is damaged"):
        x.sum().item()
    assert path.exists()
    command("revoke", "ana", "--state", box.state)
    assert not list(box.state.glob("parked/*"))


def test_killing_the_server_as_it_parks_loses_the_session_whole_or_keeps_it_whole(box):
    draw, outcomes = random.Random(1), set()
    for delay in (0, draw.uniform(0, 0.05), draw.uniform(0.05, 0.2), None):
        x = torch.arange(1 << 24, device=teletensor.connect(box.link), dtype=torch.int32)
        x[0].item()
        box.process.terminate()
        while not list(box.state.glob("parked/*")) and box.process.poll() is None:
            time.sleep(0.001)
        box.process.wait() if delay is None else time.sleep(delay)
        box.stop(signal.SIGKILL)
        box.start()
        assert not list(box.state.glob("parked/*.part"))
        try:
            assert x.cpu().equal(torch.arange(1 << 24, dtype=torch.int32))
            outcomes.add("kept")
        except teletensor.SessionEndedError:
            outcomes.add("lost")
        del x
    assert outcomes == {"kept", "lost"}


def captured_training(device):
    torch.manual_seed(1)
    teletensor.save(torch.randn(50, 8, 32), "sequences", device)
    model, optimizer = transformer(device)
    loader = teletensor.DataLoader("sequences", 4, shuffle=True, device=device)

    def step():
        optimizer.zero_grad()
        loss_of(model, loader.draw()).backward()
        optimizer.step()

    step()
    with torch.remote.graph() as graph:
        step()
    return model, graph, (optimizer, loader)


def test_a_detached_run_across_a_restart_gives_the_bits_of_an_attached_one(box, device):
    far = teletensor.connect(through_relay(box.link, rtt_ms=40, mbit=100)[1])
    model, graph, _kept = captured_training(far)
    for name in ("halfway", "trained"):
        graph.replay(times=500)
        teletensor.save(model.state_dict(), name)
    session = teletensor.detach(far)
    with pytest.raises(teletensor.SessionEndedError, match=f"{session} .* was detached"):
        graph.replay()
    assert re.search(rf"{session} .* detached .*\n +\d+ of 1000 replays", box.sessions())
    box.stop()
    assert list(box.state.glob("parked/*.safetensors")), "it finished before the stop"
    box.start()

    expected, graph, _kept = captured_training(device)
    graph.replay(times=1000)
    eventually(lambda: "finished" in box.sessions(), seconds=200)
    assert "1000 of 1000 replays" in box.sessions()
    same_bits(teletensor.load("trained", teletensor.connect(box.link)), expected.state_dict())


def test_a_detached_sessions_failure_is_listed_and_its_later_save_is_skipped(box):
    device = teletensor.connect(box.link)
    table, index = torch.zeros(300, device=device), torch.zeros(1, dtype=torch.long, device=device)
    work = torch.ones(300, 300, device=device)
    teletensor.save("old", "result", device)
    with torch.remote.graph() as graph:
        index += 1
        table.index_select(0, index) + work @ work
    graph.replay(times=1000)
    teletensor.save("new", "result", device)
    session = teletensor.detach(device)
    eventually(lambda: "failed" in box.sessions())
    box.restart()
    assert re.search(r"failed .*\n +(299|300) of 1000 replays; .*out of", box.sessions())
    assert teletensor.load("result", teletensor.connect(box.link)) == "old"
    assert session not in command("sessions", box.link, "--end", session).stdout


def test_a_detached_session_that_a_crash_has_ended_is_listed_as_failed(box):
    device = teletensor.connect(box.link)
    count = torch.zeros(1, device=device)
    with torch.remote.graph() as graph:
        count += 1
    graph.replay(times=1 << 40)
    session = teletensor.detach(device)
    eventually(lambda: list(box.state.glob("parked/*.json")))
    assert re.search(rf"{session} .* detached", box.sessions())
    box.stop(signal.SIGKILL)
    box.start()
    assert re.search(rf"{session} .* failed .*\n +the server crashed", box.sessions())


def test_the_example_learns_with_its_client_gone(box):
    example = (sys.executable, ROOT / "examples/detached.py")
    assert "teletensor sessions" in run_program(*example, "start", "--steps=300", link=box.link)
    eventually(lambda: "finished" in box.sessions(), seconds=100)
    assert (
        float(re.findall(r"accuracy ([\d.]+)", run_program(*example, "check", link=box.link))[0])
        > 0.9
    )
