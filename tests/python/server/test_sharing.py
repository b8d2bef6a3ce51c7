"""Several users on one server."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

import teletensor
from harness import (
    BUILD,
    ON_GPU,
    command,
    eventually,
    gone,
    invite,
    keep_busy,
    parts,
    run_program,
    serving,
    status,
    through_relay,
    worker_of,
)

MIB = 1 << 20


def another_session(link, **options):
    return teletensor.connect(through_relay(link)[1], **options)


def hold(size_mib, device):
    tensor = torch.ones(size_mib * MIB, dtype=torch.uint8, device=device)
    torch.remote.synchronize(device)
    return tensor


def test_a_quota_covers_all_of_a_users_sessions_and_names_the_holder(server):
    link = invite(server.state, "ana", "--memory", "10MiB")
    first, second = another_session(link), another_session(link)
    bystander = hold(20, teletensor.connect(server.link))
    held = hold(6, first)
    assert torch.remote.mem_get_info(second) == (4 * MIB, 10 * MIB)
    holder = status(server.state)["sessions"][0]["id"]
    with pytest.raises(torch.OutOfMemoryError, match=f"other session {holder} holds 6.0 MiB"):
        hold(5, second)
    del held
    assert torch.remote.mem_get_info(first)[0] == 10 * MIB
    held = hold(5, second)
    # A killed worker's share comes back too.
    psutil.Process(status(server.state)["sessions"][1]["pid"]).kill()
    eventually(lambda: torch.remote.mem_get_info(first)[0] == 10 * MIB)
    with pytest.raises(teletensor.SessionEndedError, match="killed"):
        held.cpu()
    assert bystander.sum().item() == 20 * MIB
    free, total = torch.remote.mem_get_info(bystander.device)
    assert 0 < free < total
    assert ON_GPU or total == psutil.virtual_memory().total


def test_users_list_and_end_their_own_sessions_and_no_others(server):
    link = invite(server.state, "ana", "--sessions", "2")
    others = hold(1, teletensor.connect(server.link))
    own = [hold(size, another_session(link)) for size in (2, 3)]
    with pytest.raises(teletensor.ConnectError, match="2 of your 2 sessions"):
        another_session(link)
    foreign, first, second = (session["id"] for session in status(server.state)["sessions"])
    listing = command("sessions", link).stdout
    assert [line.split()[0] for line in listing.splitlines()] == ["SESSION", first, second]
    assert "3.0 MiB" in listing
    assert "no session's id starts" in command("sessions", link, "--end", foreign).stderr
    assert first not in command("sessions", link, "--end", first[:8].upper()).stdout
    with pytest.raises(teletensor.SessionEndedError, match="you ended it"):
        own[0].cpu()
    assert hold(1, another_session(link))[0] == others[0].item() == own[1][0].item()


@pytest.mark.parametrize("how", ["kick", "revoke"])
def test_the_operator_ends_a_session_in_the_middle_of_an_op(server, how):
    pending = keep_busy(teletensor.connect(invite(server.state, "ana")))
    worker = worker_of(server)
    target = "ana" if how == "revoke" else status(server.state)["sessions"][0]["id"][:6]
    assert command(how, target, "--state", server.state).returncode == 0
    with pytest.raises(teletensor.SessionEndedError, match="the operator"):
        pending.cpu()
    eventually(lambda: gone(worker), seconds=5)


def test_an_invitation_expires_and_can_be_renewed(server):
    link = invite(server.state, "ana", "--expires", "2s")
    x = hold(1, teletensor.connect(link))
    eventually(lambda: not status(server.state)["sessions"])
    with pytest.raises(teletensor.SessionEndedError, match="invitation has expired"):
        x.cpu()
    with pytest.raises(teletensor.ConnectError, match="has expired"):
        teletensor.connect(link)
    assert "expired" in command("status", "--state", server.state).stdout
    invite(server.state, "ana", "--expires", "30 Days")
    assert hold(1, teletensor.connect(link))[0] == 1


def test_an_idle_session_ends_and_a_busy_one_does_not(server):
    link = invite(server.state, "ana", "--idle", "3s")
    keep_busy(another_session(link))
    idle = hold(1, another_session(link))
    eventually(lambda: len(status(server.state)["sessions"]) == 1)
    with pytest.raises(teletensor.SessionEndedError, match="idle for 3 s"):
        idle.cpu()


@pytest.mark.skipif(ON_GPU, reason="its tensors must be in host memory")
def test_the_largest_session_of_a_user_over_the_host_limit_ends(server):
    link = invite(server.state, "ana", "--host-memory", "600MiB")
    small, large = hold(1, another_session(link)), another_session(link)
    held = torch.ones(600 * MIB, dtype=torch.uint8, device=large)
    eventually(lambda: len(status(server.state)["sessions"]) == 1)
    with pytest.raises(teletensor.SessionEndedError, match=r"over your limit of 600\.0 MiB"):
        held[0].item()
    assert small[0] == 1


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one core")
def test_a_users_sessions_share_the_cores_of_a_thread_limit(server):
    link = invite(server.state, "ana", "--threads", "1")
    for _ in range(2):
        hold(64, another_session(link))
    narrowest = [
        min((os.sched_getaffinity(t.id) for t in psutil.Process(s["pid"]).threads()), key=len)
        for s in status(server.state)["sessions"]
    ]
    assert narrowest[0] == narrowest[1]
    assert len(narrowest[0]) == 1


def test_the_first_device_is_the_least_loaded_unless_the_invitation_names_them():
    def names(link, count):
        first = another_session(link)
        assert torch.remote.device_count() >= first.index + count
        return first, [
            torch.remote.get_device_name(first.index + i).split()[0] for i in range(count)
        ]

    with teletensor.local_server(3) as server:
        device, order = names(server.link, 3)
        assert order == ["cpu:0", "cpu:1", "cpu:2"]
        held = hold(100, device)
        # The ranks of one job start together, and agree.
        assert names(server.link, 3)[1] == order
        assert names(invite(server.state, "ana"), 3)[1] == ["cpu:1", "cpu:2", "cpu:0"]
        device, order = names(invite(server.state, "ben", "--devices", "CPU:2, cpu:0"), 2)
        assert order == ["cpu:2", "cpu:0"]
        more = hold(1, device)
        by_device = [s["memory_bytes_by_device"] for s in status(server.state)["sessions"]]
        assert by_device == [{"cpu:0": held.nbytes}, {}, {}, {"cpu:2": more.nbytes}]
        assert (
            "has no cuda:1"
            in command("invite", "cy", "--devices", "1", "--state", server.state).stderr
        )


ESCAPES = {
    *("key", "cache", "listing", "chmod", "read", "write", "memory", "peek", "signal", "fork"),
    *("exec", "network", "operator"),
}


@pytest.mark.parametrize("mode", ["auto", "uid"])
def test_the_sandbox_stops_what_works_without_it(server, tmp_path, mode):
    hold(1, teletensor.connect(server.link))
    (tmp_path / "notes").write_text("the operator's")

    def attempt(mode):
        words = [server.state, tmp_path / "notes", worker_of(server).pid, parts(server.link).port]
        protections, _, worked = run_program(BUILD / "tests/sandbox-probe", mode, *words).partition(
            "\n"
        )
        return protections, set(worked.split())

    # Some systems keep one of an account's processes out of another's memory anyway.
    assert attempt("off")[1] >= ESCAPES - {"memory", "peek"}
    protections, worked = attempt(mode)
    if "Landlock" not in protections and "uid" not in protections:
        pytest.skip(f"this machine allows only {protections}")
    assert worked == set()


@pytest.mark.parametrize("mode", ["auto", "uid"])
def test_real_workers_are_in_it_and_hold_no_secret(mode, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hidden")
    monkeypatch.setenv("MY_LINK", "teletensor://hidden")
    with teletensor.local_server(isolation=mode) as server:
        x = torch.rand(64, 64, device=teletensor.connect(server.link))
        assert (x @ x).shape == x.cpu().shape
        worker = worker_of(server)
        for thread in worker.threads():
            text = Path(f"/proc/{worker.pid}/task/{thread.id}/status").read_text()
            assert all(
                line in text for line in ("NoNewPrivs:\t1", "Seccomp:\t2", "CapPrm:\t" + "0" * 16)
            )
        said = status(server.state)["isolation"]
        assert f"isolated by: {said}" in (server.state / "server.log").read_text()
        assert ("uid" in said) == (worker.uids().real != os.getuid())
        doctor = command("doctor", "--isolation", mode, "--state", server.state)
        assert f"isolation: {said}" in doctor.stdout
        if os.getuid() == 0:
            assert not any("hidden" in value for value in worker.environ().values())
            assert [Path(file.path).name for file in worker.open_files() if file.fd > 2] == [
                "owner.chunks"
            ]


def test_a_server_whose_workers_could_read_its_key_admits_only_its_owner(tmp_path):
    # With `uid` it leaves Landlock out, and only root can give a worker a uid of its own.
    not_root = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] * (os.getuid() == 0)
    if subprocess.run([*not_root, "true"], check=False).returncode != 0:
        pytest.skip("this machine has no user namespaces")
    flags = ("--listen", "127.0.0.1:0", "--isolation")
    with serving(tmp_path, *flags, "uid", before=not_root) as process:
        assert torch.ones(1, device=teletensor.connect(process.stdout.readline())).item() == 1
        with pytest.raises(teletensor.ConnectError, match=r"could read its key.*--isolation off"):
            teletensor.connect(invite(tmp_path, "ana"))
    with serving(tmp_path, *flags, "off", before=not_root):
        assert torch.ones(1, device=teletensor.connect(invite(tmp_path, "ana"))).item() == 1
