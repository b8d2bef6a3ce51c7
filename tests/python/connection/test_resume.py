"""A session outlives its connections."""

import os
import random
import signal
import subprocess
import time
import types

import pytest
import torch

import teletensor
from harness import (
    BUILD,
    edited,
    eventually,
    finish,
    gone,
    invite,
    parts,
    start_script,
    status,
    through_relay,
    worker_of,
)
from slow_link import SlowLink

# Uploads and downloads of several chunks, shapes that depend on values, and updates in place.
TRAINING = """
    import hashlib, torch, teletensor
    device = teletensor.connect()
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 600), torch.nn.Dropout(0.2), torch.nn.Linear(600, 1)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    seen = hashlib.sha256()
    print("ready")
    input()
    model.to(device)
    for step in range(30):
        y = model(torch.randn(64 if step % 5 else 1200, 512).to(device))
        loss = y[y > -0.5].square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.update((layers[0].weight if step % 4 == 0 else loss).detach().cpu().numpy().tobytes())
        if step == 10:
            print("under way")
    print(seen.hexdigest())
"""


def start_training(link):
    return start_script(TRAINING, link)


def run_with_cuts(start, link, cuts, total_bytes=0):
    """What the program printed last, and how many bytes crossed once it was ready."""
    relay, relayed = through_relay(link)
    process = start(relayed)
    assert process.stdout.readline() == "ready\n"
    before = relay.bytes_up + relay.bytes_down
    relay.cut_points = sorted(random.Random(7).sample(range(before, before + total_bytes), cuts))
    print(file=process.stdin, flush=True)
    result = finish(process).splitlines()[-1]
    assert not relay.cut_points
    assert relay.connections > cuts / 2
    return result, relay.bytes_up + relay.bytes_down - before


@pytest.fixture(scope="module")
def uncached():
    with teletensor.local_server(
        os.environ.get("TELETENSOR_TEST_DEVICES", 1), cache="off"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def uncut(uncached):
    return run_with_cuts(start_training, uncached.link, 0)


def test_training_that_is_cut_100_times_gives_the_same_bits(uncached, uncut):
    digest, total_bytes = uncut
    assert run_with_cuts(start_training, uncached.link, 100, total_bytes)[0] == digest


def test_so_does_cpp_training_with_collectives(uncached, server):
    def start(link):
        return subprocess.Popen(
            [BUILD / "tests/probe", "train", server.link],
            env={**os.environ, "TELETENSOR_SERVER": link},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    digest, total_bytes = run_with_cuts(start, uncached.link, 0)
    assert run_with_cuts(start, uncached.link, 100, total_bytes)[0] == digest


def test_so_does_a_client_that_is_stopped(uncached, uncut):
    process = start_training(uncached.link)
    print(file=process.stdin, flush=True)
    assert [process.stdout.readline() for _ in range(2)] == ["ready\n", "under way\n"]
    process.send_signal(signal.SIGSTOP)
    # Long enough for the server to take it for disconnected. TELETENSOR_TEST_PAUSE makes it longer.
    eventually(lambda: not any(each["connected"] for each in status(uncached.state)["sessions"]))
    time.sleep(float(os.environ.get("TELETENSOR_TEST_PAUSE", "0")))
    process.send_signal(signal.SIGCONT)
    assert finish(process) == uncut[0]


class DamagingLink(SlowLink):
    """Flips a bit in each direction of each connection, once that has carried 3 MiB."""

    @staticmethod
    def _deliver(sink, in_flight):
        place = 3 << 20

        def damaged():
            nonlocal place
            due, chunk = in_flight.get()
            if 0 <= place < len(chunk):
                chunk = chunk[:place] + bytes([chunk[place] ^ 1]) + chunk[place + 1 :]
            place -= len(chunk)
            return due, chunk

        SlowLink._deliver(sink, types.SimpleNamespace(get=damaged))


def test_bits_that_change_on_the_way_never_reach_a_tensor(uncached):
    relay = DamagingLink(parts(uncached.link).port)
    device = teletensor.connect(edited(uncached.link, port=relay.port))
    values = torch.arange(1 << 20)
    counts = [relay.connections]
    remote = values.to(device).add_(1)
    assert remote.sum().item() == (1 << 19) * ((1 << 20) + 1)
    counts.append(relay.connections)
    assert torch.equal(remote.cpu(), values + 1)
    assert counts[0] < counts[1] < relay.connections


def test_a_link_that_dies_unannounced_is_replaced_with_a_line_each_way(server, capsys):
    relay, link = through_relay(server.link)
    x = torch.ones(2, device=teletensor.connect(link))
    for drop in (relay.blackhole, relay.cut):
        assert x.sum().item() > 0
        drop()
        x.add_(1)
        assert x.tolist() == ([2, 2] if drop == relay.blackhole else [3, 3])
    time.sleep(0.2)
    lines = [line for line in capsys.readouterr().err.splitlines() if str(relay.port) in line]
    assert ["lost the link" in line for line in lines] == [True, False] * 2
    assert "up to 12 h" in lines[0]
    assert "is back" in lines[1]


def test_with_a_timeout_a_wait_gives_up_and_the_session_still_comes_back(server):
    relay, link = through_relay(server.link)
    x = torch.ones(2, device=teletensor.connect(link, timeout=2))
    relay.down = True
    relay.cut()
    x.add_(1)
    with pytest.raises(teletensor.ServerSilentError):
        x.cpu()
    relay.down = False
    eventually(lambda: relay.connections > 3 and status(server.state)["sessions"][0]["connected"])
    time.sleep(0.3)
    assert x.tolist() == [2, 2]


def test_a_killed_clients_memory_returns_at_its_linger_time(server):
    script = start_script(
        """
        import torch, teletensor
        x = torch.ones(1 << 20, device=teletensor.connect())
        print(x.sum().item())
        input()
        """,
        invite(server.state, "ana", "--linger", "4s"),
    )
    script.stdout.readline()
    worker = worker_of(server)
    script.kill()
    script.communicate()
    eventually(lambda: not status(server.state)["sessions"][0]["connected"])
    assert status(server.state)["sessions"][0]["memory_bytes"] == 4 << 20
    eventually(lambda: gone(worker))
    eventually(lambda: "session expired" in (server.state / "server.log").read_text())


def test_a_client_that_comes_back_too_late_hears_that_its_session_has_expired(server):
    script = start_script(
        """
        import torch, teletensor
        old = torch.ones(2, device=teletensor.connect())
        print(old.sum().item())
        input()
        try:
            old.cpu()
        except teletensor.SessionEndedError as error:
            print(error)
        new = torch.full((2,), 3, device=teletensor.connect())
        del old
        print(new.tolist())
        """,
        (route := through_relay(invite(server.state, "ana", "--linger", "3s")))[1],
    )
    script.stdout.readline()
    script.send_signal(signal.SIGSTOP)
    route[0].cut()
    eventually(lambda: not status(server.state)["sessions"])
    script.send_signal(signal.SIGCONT)
    print(file=script.stdin, flush=True)
    why, values = finish(script).splitlines()
    assert "session expired" in why
    assert values == "[3, 3]"


def test_an_exit_behind_a_long_upload_still_ends_the_session(server):
    _, link = through_relay(server.link, mbit=8)
    assert (
        finish(
            start_script(
                "import torch, teletensor; torch.rand(1 << 22).to(teletensor.connect())", link
            )
        )
        == ""
    )
    eventually(lambda: not status(server.state)["sessions"], seconds=10)


def test_a_tunnel_that_is_restarted_ends_nothing(server):
    relay, link = through_relay(server.link)
    x = torch.ones(3, device=teletensor.connect(link))
    relay.close()
    time.sleep(1)  # Its port refuses several attempts meanwhile.
    SlowLink(parts(server.link).port, port=relay.port)
    assert x.sum().item() == 3
