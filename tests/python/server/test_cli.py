"""The `teletensor` command, as an operator uses it."""

import hashlib
import json
import signal
import socket
import stat

import psutil
import pytest
import torch

import teletensor
from harness import command, edited, eventually, gone, invite, parts, serving, status


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def failure(*arguments):
    result = command(*arguments)
    assert result.returncode != 0
    assert result.stdout == ""
    return result.stderr


def test_state_is_private_hashed_and_outlives_the_server(tmp_path):
    state = tmp_path / ("a folder with a long name " * 6)
    listen = f"127.0.0.1:{free_port()}"
    with serving(state, "--listen", listen) as first:
        link = first.stdout.readline().strip()
        files = [path for path in state.rglob("*") if not path.is_dir()]
        assert stat.S_IMODE(state.stat().st_mode) == 0o700
        assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    stored = "".join(file.read_text() for file in files if file.is_file())
    assert parts(link).token not in stored
    assert hashlib.sha256(bytes.fromhex(parts(link).token)).hexdigest() in stored
    with serving(state, "--listen", listen) as second:
        assert torch.ones(2, device=teletensor.connect(link)).sum().item() == 2
        second.terminate()
        assert second.stdout.read() == ""


def test_a_link_made_before_the_first_start_works(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    link = invite(tmp_path, "ana", "--advertise", address)
    with serving(tmp_path, "--listen", address):
        assert torch.ones(2, device=teletensor.connect(link)).sum().item() == 2


def test_before_the_first_start_links_follow_the_servers_settings(tmp_path):
    (tmp_path / "config.toml").write_text('listen = "0.0.0.0:7500"\nadvertise = "gpu.example"')
    assert "@gpu.example:7500#" in invite(tmp_path, "owner")
    assert "@other:9#" in invite(tmp_path, "ana", "--advertise=other:9")
    with serving(tmp_path, "--listen=127.0.0.1:0") as process:
        process.terminate()
        assert process.stdout.read() == ""


def test_a_signal_drains_if_so_set_and_a_second_one_stops_the_server(tmp_path):
    with serving(tmp_path, "--listen=127.0.0.1:0", "--drain=1h") as process:
        ones = torch.ones(2, device=teletensor.connect(process.stdout.readline()))
        process.terminate()
        eventually(lambda: status(tmp_path)["draining"])
        assert ones.sum().item() == 2
        process.terminate()
        assert process.wait(30) == 0


def test_inviting_again_changes_the_limit_and_keeps_links(server):
    first = invite(server.state, "ana", "--memory", "1 gb")
    invite(server.state, "Ana", "--memory", "2g")
    _, ana = status(server.state)["users"]
    assert (ana["name"], ana["links"], ana["memory_limit_bytes"]) == ("ana", 2, 2 << 30)
    assert torch.ones(2, device=teletensor.connect(first)).sum().item() == 2


def test_status_shows_sessions_and_their_memory(server, tmp_path):
    held = torch.ones(1 << 20, device=teletensor.connect(invite(server.state, "ana")))
    eventually(lambda: status(server.state)["sessions"][0]["memory_bytes"] == held.nbytes)
    table = command("status", "--state", server.state).stdout
    assert "ana" in table
    assert "4.0 MiB" in table
    stopped = command("status", "--state", tmp_path / "none")
    assert stopped.returncode == 1
    assert "no server is running" in stopped.stdout
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_supervisor(tmp_path, number):
    park = "--park=7d" if number == signal.SIGTERM else "--park=off"
    with serving(tmp_path, "--listen", "127.0.0.1:0", park) as process:
        teletensor.connect(process.stdout.readline())
        supervisor = psutil.Process(process.pid)
        eventually(lambda: len(supervisor.children()) == 2)  # The session's, and the next spare.
        workers = supervisor.children()
        psutil.Process(status(tmp_path)["sessions"][0]["pid"]).suspend()
        process.send_signal(number)
        assert process.wait(60) == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: all(gone(worker) for worker in workers))


def test_a_dead_spare_is_replaced(server):
    (spare,) = psutil.Process(server.pid).children()
    spare.kill()
    eventually(lambda: not psutil.pid_exists(spare.pid))
    assert torch.ones(2, device=teletensor.connect(server.link)).sum().item() == 2


def test_a_taken_port_and_a_taken_folder_are_refused(server, tmp_path):
    taken = f"127.0.0.1:{parts(server.link).port}"
    assert "already in use" in failure("serve", "--state", tmp_path, "--listen", taken)
    assert "another server" in failure("serve", "--state", server.state, "--listen", "127.0.0.1:0")
    with serving(tmp_path, "--listen", "127.0.0.1:0") as process:  # Still its first start.
        assert process.stdout.readline().startswith("teletensor://")


def test_links_carry_an_address_that_others_can_dial():
    with teletensor.local_server(listen="0.0.0.0:0") as server:
        assert parts(server.link).host not in ("0.0.0.0", "127.0.0.1")
        teletensor.connect(edited(server.link, host="127.0.0.1"))
    with teletensor.local_server(advertise="GPU.example:9000") as server:
        assert "@gpu.example:9000#" in invite(server.state, "ana")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--listen", "7447"], "HOST:PORT"),
        (["serve", "--listen", "127.0.0.1:99999"], "port"),
        (["serve", "--advertise", "0.0.0.0"], "nobody can dial"),
        (["serve", "--devices", "tpu:1"], "cpu:N"),
        (["serve", "--listen", "127.0.0.1:0", "--devices", "cuda:63"], "NVIDIA driver"),
        (["invite", "../\x1b[2J"], "letters"),
        (["invite", "ana", "--memory", "8"], "no unit"),
        (["revoke", "nobody"], "no user nobody"),
        (["invite", 'a"b'], "letters"),
        (["invite", "ana", "--linger", "15"], "--linger: the time '15' has no unit"),
        (["invite", "ana", "--linger", "none"], "3s or more"),
        (["invite", "ana", "--expires", "2 fortnights"], "unknown unit"),
        (["invite", "ana", "--devices", "cuda:0,0"], "different devices"),
        (["serve", "--drain", "10"], "no unit"),
        (["serve", "--log-format", "xml"], "text or json"),
        (["serve", "--listen", "127.0.0.1:0", "--certificate", "absent.pem"], "no such file"),
        (["kick", "abc"], "no server is running"),
        (["cache", "add", "model.safetensors", "--user", "nobody"], "no user nobody"),
    ],
)
def test_bad_arguments_name_their_cause(tmp_path, arguments, cause):
    message = failure(*arguments, "--state", tmp_path)
    assert cause in message
    assert "\x1b" not in message


def test_an_unknown_command_is_named_after_one_prefix():
    message = failure("sevre")
    assert "sevre" in message
    assert message.count("teletensor: ") == 1


def test_a_state_file_is_read_as_editors_save_it_and_never_overwritten_if_unreadable(tmp_path):
    invite(tmp_path, "ana")
    file = tmp_path / "state.json"
    clean = file.read_bytes()
    file.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"))
    assert status(tmp_path)["users"][0]["name"] == "ana"
    newer = json.dumps({**json.loads(clean), "version": 3}).encode()
    for content, cause in [(clean[:40], "damaged"), (newer, "upgrade")]:
        file.write_bytes(content)
        assert cause in failure("invite", "ben", "--state", tmp_path)
        assert file.read_bytes() == content
