"""Watching a server, draining it, and checking a link."""

import json
import re
import shutil
import socket
import subprocess

import psutil
import pytest
import torch

import teletensor
from harness import (
    ROOT,
    command,
    edited,
    eventually,
    finish,
    get,
    gone,
    invite,
    metrics,
    parts,
    start_script,
    status,
    through_relay,
)


def test_metrics_and_top_show_users_memory_and_traffic(server):
    assert status(server.state)["metrics"].startswith("127.0.0.1:")
    assert get(server, "/health") == (200, "ok\n")
    assert get(server, "/other")[0] == 404
    x = torch.rand(1 << 20).to(teletensor.connect(invite(server.state, "ana"))).add_(1)
    eventually(lambda: metrics(server).get('ops_total{user="ana"}') == 1)
    device = status(server.state)["devices"][0]
    found = metrics(server)
    assert found[f'device_memory_bytes{{user="ana",device="{device}"}}'] == x.nbytes
    assert found['sessions{user="ana",state="connected"}'] == 1
    assert found['received_bytes_total{user="ana"}'] > x.nbytes
    assert re.search(rf"{device} +ana +4.0 MiB", command("top", "--state", server.state).stdout)
    command("kick", "all", "--state", server.state)
    after = metrics(server)
    assert (after['ops_total{user="ana"}'], after['sessions_total{user="ana"}']) == (1, 1)


@pytest.mark.parametrize("ending", ["exit", "kick"])
def test_metrics_count_what_a_session_did_just_before_its_end(server, ending):
    script = start_script(
        """
        import sys, torch, teletensor
        x = torch.rand(1 << 14).to(teletensor.connect())
        for _ in range(100):
            x.add_(1)
        x.cpu()
        print("done")
        sys.stdin.read()
        """,
        server.link,
    )
    assert script.stdout.readline() == "done\n"
    if ending == "kick":
        command("kick", "all", "--state", server.state)
    finish(script)
    eventually(lambda: not status(server.state)["sessions"])
    found = metrics(server)
    assert found['ops_total{user="owner"}'] == 100
    assert found['received_bytes_total{user="owner"}'] > 4 << 14
    assert found['sent_bytes_total{user="owner"}'] > 4 << 14


def test_every_line_of_a_json_log_is_json():
    with teletensor.local_server(log_format="JSON") as server:
        teletensor.connect(server.link)
        entries = [
            json.loads(line) for line in (server.state / "server.log").read_text().splitlines()
        ]
    assert all(entry.keys() == {"time", "level", "message"} for entry in entries)
    assert "of owner started" in entries[-1]["message"]


@pytest.mark.parametrize("heeds", [True, False])
def test_drain_warns_refuses_and_waits_up_to_its_deadline(server, heeds):
    script = start_script(
        """
        import torch, teletensor
        x = torch.ones(2, device=teletensor.connect())
        print("ready")
        input()
        try:
            print(x.sum().item())
        except teletensor.SessionEndedError as error:
            print(error)
        """,
        server.link,
    )
    script.stdout.readline()
    words = [
        "teletensor",
        "drain",
        f"--state={server.state}",
        f"--deadline={'1h' if heeds else '4s'}",
    ]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as drain:
        assert "it will stop within" in script.stderr.readline()
        assert get(server, "/health")[0] == 503
        with pytest.raises(teletensor.ConnectError, match="draining"):
            teletensor.connect(server.link)
        if not heeds:
            drain.wait(30)
        print(file=script.stdin, flush=True)
        assert ("2.0" if heeds else "shutting down") in finish(script)
        assert drain.wait(30) == 0
    eventually(lambda: gone(psutil.Process(server.pid)))


def steps(result):
    return [
        tuple(re.match(r"(\w+) +(.*?): ", line).groups()) for line in result.stdout.splitlines()
    ]


def test_doctor_takes_a_link_step_by_step(server):
    order = ["name", "port", "TLS", "versions", "token", "latency", "bandwidth"]
    result = command("doctor", through_relay(server.link, rtt_ms=30, mbit=200)[1])
    assert steps(result) == [("ok", step) for step in order]
    assert float(re.search(r"([\d.]+) ms", result.stdout)[1]) >= 30
    assert 0 < int(re.search(r"(\d+) Mbit/s up", result.stdout)[1]) <= 200
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for step, change in {
            "port": {"port": unused.getsockname()[1]},
            "TLS": {"pin": "0" * 64},
            "token": {"token": "0" * 32},
        }.items():
            result = command("doctor", edited(server.link, **change))
            assert result.returncode == 1
            assert steps(result) == [
                *(("ok", s) for s in order[: order.index(step)]),
                ("FAILED", step),
            ]
            assert parts(server.link).token not in result.stdout
    assert steps(command("doctor", "gpu:7447")) == [("FAILED", "link")]


def test_doctor_on_a_server_tries_its_peers(server, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        peers = [f"127.0.0.1:{port}" for port in (parts(server.link).port, unused.getsockname()[1])]
        result = command("doctor", "--state", tmp_path, "--peers", ",".join(peers))
    assert steps(result)[:2] == [("ok", f"peer {peers[0]}"), ("FAILED", f"peer {peers[1]}")]
    assert result.returncode == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="there is no openssl command")
def test_with_the_operators_certificate_links_need_no_pin_and_outlast_its_renewal(
    tmp_path, monkeypatch
):
    def make(name, *flags):
        words = ["req", "-x509", "-newkey", "ed25519", "-noenc", "-subj", f"/CN={name}", *flags]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        # The GPU check's libraries may be of another version than this machine's command.
        program = ["env", "-u", "LD_LIBRARY_PATH", "openssl"]
        subprocess.run([*program, *words, *files], cwd=tmp_path, check=True, capture_output=True)

    def issue(host):
        make("server", "-CA", "lab.pem", "-CAkey", "lab.key", "-addext", f"subjectAltName={host}")

    make("lab")
    issue("IP:127.0.0.1")
    files = {
        "certificate": str(tmp_path / "server.pem"),
        "private_key": str(tmp_path / "server.key"),
    }
    with teletensor.local_server(**files) as server:
        link = invite(server.state, "ana")
        assert link.endswith("#ca")
        assert server.link.endswith("#ca")
        assert "is not trusted" in command("doctor", link).stdout
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "lab.pem"))
        relay, relayed = through_relay(link)
        x = torch.ones(2, device=teletensor.connect(relayed))
        issue("DNS:localhost")
        relay.cut()
        assert x.sum().item() == 2
        assert "it is not for 127.0.0.1" in command("sessions", link).stderr
        assert "connected" in command("sessions", edited(link, host="localhost")).stdout


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="there is no systemd")
def test_the_systemd_unit_is_valid(tmp_path):
    unit = (ROOT / "deploy/teletensor.service").read_text()
    (tmp_path / "t.service").write_text(
        unit.replace("/usr/local/bin/teletensor", shutil.which("teletensor"))
    )
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "t.service"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
