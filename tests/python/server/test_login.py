"""Servers that are saved under names, and what a user sees of one from a laptop."""

import json
import re
import stat
import subprocess

import pytest
import torch

import teletensor
from harness import SIMULATOR, command, edited, eventually, free_port, invite, parts, simulated_gpus


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Of a user on a machine that has never served."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "my config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("TELETENSOR_SERVER", raising=False)
    return tmp_path / "my config/teletensor/servers"


def output(*words):
    result = command(*words)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*words):
    result = command(*words)
    assert result.returncode != 0
    return result.stdout + result.stderr


def test_a_name_serves_for_its_link_and_the_only_one_needs_no_naming(server, folder, tmp_path):
    output("login", "Lab", f" '{server.link}'. ")
    assert stat.S_IMODE((folder / "lab.toml").stat().st_mode) == 0o600
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert teletensor.connect("lab") == teletensor.connect() == teletensor.connect(server.link)
    (script := tmp_path / "script.py").write_text("import torch; print(torch.ones(2).cuda().sum())")
    assert output("run", "--server", "lab", script) == "tensor(2., device='remote:0')\n"
    for words in (["sessions"], ["sessions", "lab"], ["status"], ["status", "--server", "LAB"]):
        assert "connected" in output(*words)
    assert output("store", "list", "--server", "lab") == output("store", "list")


def test_an_unknown_name_lists_the_known_ones(server):
    with pytest.raises(teletensor.LinkError, match="none is saved"):
        teletensor.connect("lab")
    for name in ("rented", "lab"):
        output("login", name, server.link)
    with pytest.raises(teletensor.LinkError, match="the saved servers are lab, rented"):
        teletensor.connect("lob")
    assert "the saved servers are lab, rented" in refusal("top", "lob")
    assert "several servers are saved: lab, rented" in refusal("sessions")
    output("logout", "lab")
    assert re.findall(r"^\w+", output("login"), re.MULTILINE) == ["NAME", "rented"]


def test_a_saved_link_is_replaced_only_on_request_and_by_one_that_is_not_refused(server, folder):
    output("login", "lab", server.link)
    other = invite(server.state, "ana")
    assert "--force" in refusal("login", "lab", other)
    assert "Nothing was saved" in refusal("login", "--force", "lab", edited(other, token="0" * 32))
    assert server.link in (folder / "lab.toml").read_text()
    subprocess.run(
        ["teletensor", "login", "--force", "lab"], input=f"{other}\r\n", text=True, check=True
    )
    assert other in (folder / "lab.toml").read_text()
    away = command("login", "away", edited(other, port=free_port()))
    assert (away.returncode, "untried" in away.stderr) == (0, True)


def test_no_token_is_printed(server, folder):
    link, token = server.link, parts(server.link).token
    texts = [output("login", "lab", link), output("login"), output("status", "--json")]
    for words in (
        *(["login", link], ["login", link, "lab"], ["login", "new", link, link], ["logout", link]),
        *(["login", "new", link[:-3]], ["login", "new", token], ["status", token], [link]),
        *(["store", "put", link], ["run", link], ["run", f"--sever={link}", "script.py"]),
        *(["doctor", link.replace("teletensor:", "https:")], ["top", "--server", link, link]),
    ):
        texts.append(refusal(*words))
    for damaged in (
        f"link = {link}",
        f'link = "{link}',
        f'"{link}" = 1',
        link,
        f'version = "{link}"',
    ):
        (folder / "lab.toml").write_text(damaged)
        texts += [refusal("status", "lab"), output("login")]
        assert "login --force lab" in texts[-1]
        with pytest.raises(teletensor.LinkError) as caught:
            teletensor.connect("lab")
        texts.append(str(caught.value))
    assert [text for text in texts if token[:16] in text or token[16:] in text] == []


def test_files_from_an_editor_open_and_those_from_a_later_release_say_so(server, folder):
    folder.mkdir(parents=True)
    (folder / "lab.toml").write_bytes(f"\ufeffversion = 1\r\nlink = '{server.link}'\r\n".encode())
    (folder / "._lab.toml").write_bytes(b"\0")
    assert "cpu:0" in output("status")
    (folder / "lab.toml").write_text(f"version = 2\nlink = '{server.link}'")
    assert "upgrade" in refusal("status")


def test_help_puts_users_commands_first():
    text = output("--help")
    places = [text.index(f"  {name} ") for name in ("login", "run", "top", "serve", "invite")]
    assert places == sorted(places)


def test_a_user_sees_the_devices_and_their_own_share_and_no_other_name():
    with teletensor.local_server(2) as server:
        links = {
            "ana": invite(server.state, "ana", "--memory=1GiB", "--devices=cpu:1"),
            "other": invite(server.state, "somebody-else"),
        }
        kept = [
            torch.ones(size, device=teletensor.connect(links[name]))
            for name, size in (("ana", 1 << 20), ("other", 1 << 22))
        ]
        assert [each.sum().item() for each in kept] == [1 << 20, 1 << 22]
        seen = json.loads(output("status", "--json", links["ana"]))
        (device,) = seen["devices"]
        assert (device["name"], device["own_bytes"], seen["quota_bytes"]) == (
            "cpu:1",
            4 << 20,
            1 << 30,
        )
        assert 0 <= device["utilization"] <= 100
        assert 20 << 20 < device["used_bytes"] < device["total_bytes"]
        assert [each["memory_bytes"] for each in seen["sessions"]] == [4 << 20]
        for words in (["top"], ["status"], ["status", "--json"]):
            text = output(*words, links["ana"])
            assert "somebody" not in text
            assert seen["sessions"][0]["id"] in text
        command("revoke", "ana", "--state", server.state)
        assert "does not accept the link's token" in refusal("top", links["ana"])


@pytest.mark.skipif(not SIMULATOR.exists(), reason="this build has no CUDA")
def test_a_gpus_figures_are_nvmls(monkeypatch):
    for name, value in simulated_gpus(gpus=2, utilization=41).items():
        monkeypatch.setenv(name, value)
    with teletensor.local_server("cuda:0,1") as server:
        eventually(lambda: "41%" in output("status", server.link))
        devices = json.loads(output("status", "--json", server.link))["devices"]
        assert [(each["name"], each["utilization"]) for each in devices] == [
            ("cuda:0", 41),
            ("cuda:1", 42),
        ]
        assert devices[0]["used_bytes"] * 4 == devices[0]["total_bytes"]
        assert re.search(r"cuda:1 +42%", output("top", "--state", server.state))
