"""Weights cross the link once."""

import contextlib
import random
import re
import resource
import subprocess
import time

import pytest
import torch
from safetensors.torch import save_file

import teletensor
from harness import (
    command,
    cost_of,
    edited,
    eventually,
    invite,
    parts,
    serving,
    status,
    through_relay,
)

MIB = 1 << 20


def weights(seed=0, sizes=(5 * MIB + 70_000, 3 * MIB, 100_000)):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (size,), dtype=torch.uint8, generator=generator) for size in sizes]


@contextlib.contextmanager
def session(link):
    """Each relay makes the link a new one, and so the session."""
    device = teletensor.connect(through_relay(link)[1])
    yield device
    assert command("sessions", link, "--end", "all").returncode == 0


def share_sent(device, tensors):
    moved = []
    cost = cost_of(device, lambda: [moved.append(tensor.to(device)) for tensor in tensors])
    assert cost.round_trips == 0
    assert all(torch.equal(a.cpu(), b) for a, b in zip(moved, tensors, strict=True))
    for tensor in moved:
        tensor.add_(1)  # As training would. That waits for the cache.
    torch.remote.synchronize(device)
    return teletensor.stats(device).bytes_sent / sum(tensor.nbytes for tensor in tensors)


def run(link, tensors):
    with session(link) as device:
        return share_sent(device, tensors)


def chunks_of(state, user="owner"):
    rows = [line.split() for line in command("cache", "list", "--state", state).stdout.splitlines()]
    return {row[0]: row[1] for row in rows}[user]


def test_a_second_run_sends_next_to_nothing_even_after_a_restart(tmp_path):
    with serving(tmp_path, "--listen", "127.0.0.1:0") as process:
        link = process.stdout.readline().strip()
        assert run(link, weights()) > 1
        assert run(link, weights()) < 0.01
    assert chunks_of(tmp_path) == "10"
    with serving(tmp_path, "--listen", "127.0.0.1:0"):
        link = edited(link, port=status(tmp_path)["listen"].split(":")[1])
        assert run(link, weights()) < 0.01
        # One byte that no sample sees.
        changed = weights()
        changed[1][MIB + 100] += 1
        assert 0.1 < run(link, changed) < 0.15


def test_a_repeat_within_a_session_and_a_widened_upload_are_cached_too(server):
    narrow = [torch.randn(1 << 20).bfloat16() for _ in range(4)]
    with session(server.link) as device:
        wide = [torch.empty(1 << 20, device=device) for _ in narrow]

        def load():
            for to, source in zip(wide, narrow, strict=True):
                to.copy_(source)
            torch.remote.synchronize(device)

        assert cost_of(device, load).bytes_sent > 8 * MIB
        eventually(lambda: cost_of(device, load).bytes_sent < MIB / 10)
        assert torch.equal(wide[3].cpu(), narrow[3].float())


def test_users_share_nothing_and_a_revoked_ones_cache_goes(server):
    ana, ben = (invite(server.state, name) for name in ("ana", "ben"))
    run(ana, weights())
    with session(ben) as device:
        welcome_bytes = teletensor.stats(device).bytes_received
        assert share_sent(device, weights()) > 1
    with session(server.link) as device:
        assert abs(teletensor.stats(device).bytes_received - welcome_bytes) < 100
    command("revoke", "ana", "--state", server.state)
    assert run(invite(server.state, "ana"), weights()) > 1


def test_batches_do_not_evict_weights_but_newer_weights_do(server):
    link = invite(server.state, "ana", "--cache", "24MiB")
    run(link, weights(1))
    with session(link) as device:
        model = torch.randn(512, 512).to(device)
        for step in range(100):
            batch = torch.randn(512, 512).to(device)
            for _ in range(10):
                model.add_(batch)
            if step % 10 == 0:
                model.sum().item()
        torch.remote.synchronize(device)
    assert run(link, weights(1)) < 0.01
    for seed in (2, 3, 4):
        run(link, weights(seed))
    assert run(link, weights(4)) < 0.01
    assert run(link, weights(1)) > 1
    assert chunks_of(server.state, "ana") == "24"
    assert (server.state / "cache/ana.chunks").stat().st_blocks * 512 < 25 * MIB


def test_an_interrupted_upload_keeps_its_finished_chunks(server):
    (tensor,) = weights(sizes=[16 * MIB])
    relay, link = through_relay(server.link, mbit=100)
    kept = torch.empty_like(tensor, device=teletensor.connect(link, timeout=2))
    relay.down, relay.cut_points = True, [int(8.5 * MIB)]
    with pytest.raises(teletensor.ServerSilentError):
        kept.copy_(tensor).cpu()
    eventually(lambda: chunks_of(server.state) == "8")
    command("kick", "all", "--state", server.state)
    torch.remote.empty_cache()  # It neither waits for that session nor raises its silence.
    relay.down = False
    assert 0.5 < run(server.link, [tensor]) < 0.51


def test_cache_add_takes_a_real_hub_cache_whole_and_names_what_it_skips(server, tmp_path):
    model, elsewhere = tmp_path / "hub/models--some--model", tmp_path / "elsewhere"
    for folder in (model / "blobs", model / ".no_exist/a", model / "snapshots/a", elsewhere):
        folder.mkdir(parents=True)
    scales = torch.ones(64, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    save_file({"weight": torch.randn(1 << 18), "scales": scales}, model / "blobs/1f")
    save_file({"weight": torch.randn(1 << 19)}, elsewhere / "model.safetensors")
    (model / ".no_exist/a/adapter.safetensors").touch()
    for name in ("model.safetensors", "same.safetensors"):
        (model / "snapshots/a" / name).symlink_to("../../blobs/1f")
    (model / "snapshots/a/encoder").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(tmp_path / "hub")

    def add():
        return command("cache", "add", tmp_path / "hub", "--state", server.state)

    whole = add()
    assert (whole.returncode, whole.stderr) == (0, "")
    assert re.findall(r"added ([\d.]+)", whole.stdout) == ["2.0", "1.0"]
    (model / "snapshots/a/a-dangling.safetensors").symlink_to("../../blobs/gone")
    (model / "snapshots/a/a-pointer.safetensors").write_text("version https://git-lfs.example/v1")
    partial = add()
    assert (partial.returncode, partial.stdout.count("added")) == (1, 2)
    assert re.findall(r"skipped: .*/(a-\w+)", partial.stderr) == ["a-dangling", "a-pointer"]


def test_cache_add_spares_even_the_first_upload_and_clear_undoes_it(server, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    tensors = [*weights(), torch.randn(700, 900), torch.randn(9)]
    folder = tmp_path / "my model"
    (folder / "nested").mkdir(parents=True)
    assert "no .safetensors file" in command("cache", "add", folder, "--state", server.state).stderr
    safetensors.save_file(
        {str(i): t for i, t in enumerate(tensors)}, folder / "nested/a.safetensors"
    )
    assert "added 10.6 MiB" in command("cache", "add", folder, "--state", server.state).stdout
    assert run(server.link, tensors) < 0.01
    invite(server.state, "ana", "--cache", "2MiB")
    full = command("cache", "add", folder, "--user", "Ana", "--state", server.state)
    assert "the cache is full" in full.stderr
    # A session that has been told of the chunks falls back on sending them.
    with session(server.link) as device:
        assert command("cache", "clear", "--state", server.state).returncode == 0
        assert chunks_of(server.state) == "0"
        assert share_sent(device, tensors) > 0.99


@pytest.mark.parametrize("damage", ["truncate", "flip", "table", "header", "version"])
def test_a_damaged_cache_serves_no_wrong_byte_and_mends(server, damage):
    run(server.link, weights())
    with (server.state / "cache/owner.chunks").open("r+b") as file:
        if damage == "truncate":
            file.truncate(int(24.5 * MIB))
        else:
            file.seek(
                {"flip": 22 * MIB + 5, "table": 4096 + 30, "header": 0, "version": 16}[damage]
            )
            file.write(random.Random(0).randbytes(60 if damage == "table" else 4))
    assert run(server.link, weights()) > 0.1
    mended = run(server.link, weights()) < 0.01
    assert mended == (damage != "version")


def test_a_cache_that_cannot_grow_lets_the_upload_go_on():
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(23.5 * MIB), usual[1]))
    try:
        server = teletensor.local_server()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    with server:
        assert run(server.link, weights()) > 1
        assert 0.5 < run(server.link, weights()) < 1
        assert chunks_of(server.state) == "2"


def test_killing_the_server_while_it_writes_leaves_state_and_cache_usable(tmp_path):
    delays = random.Random(0)
    link = invite(tmp_path, "ana")
    tensors = weights(sizes=[48 * MIB])
    for _ in range(6):
        with serving(tmp_path, "--listen", "127.0.0.1:0") as process:
            eventually(lambda: status(tmp_path)["address"] == status(tmp_path)["listen"])
            link = edited(link, port=status(tmp_path)["listen"].split(":")[1])
            assert parts(link).port != 0
            moved = tensors[0].to(teletensor.connect(link))
            assert torch.equal(moved[::4099].cpu(), tensors[0][::4099])
            inviting = subprocess.Popen(
                ["teletensor", "invite", "ben", f"--state={tmp_path}"], stdout=subprocess.DEVNULL
            )
            time.sleep(delays.uniform(0, 0.01))
            for victim in (inviting, process):
                victim.kill()
                victim.wait()
    with serving(tmp_path, "--listen", "127.0.0.1:0"):
        link = edited(link, port=status(tmp_path)["listen"].split(":")[1])
        assert run(link, tensors) < 1
        assert run(link, tensors) < 0.01
