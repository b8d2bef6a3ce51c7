"""The config file of `teletensor serve`."""

import tomllib

import pytest

from harness import command, serving, status

CLEAN = (
    'listen = "127.0.0.1:0"\nmemory = "8GiB"\nthreads = 2\npeers = ["gpu2:7447", "10.0.0.0/24"]\n'
)


def settings_of(tmp_path, content, *flags):
    path = tmp_path / "my config.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return command("serve", "--print-config", "--config", path, *flags)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("memory", "MEMORY").replace("= 2", "= ' 2 '"),
        CLEAN.replace('["gpu2:7447", "10.0.0.0/24"]', '"gpu2:7447, 10.0.0.0/24"  # caf\u00e9'),
    ],
)
def test_files_as_people_type_them_read_like_clean_ones(tmp_path, text):
    assert tomllib.loads(settings_of(tmp_path, text).stdout) == tomllib.loads(CLEAN)


def test_flags_override_the_file(tmp_path):
    printed = settings_of(tmp_path, CLEAN, "--threads=3", "--peers=gpu9").stdout
    assert tomllib.loads(printed) == {**tomllib.loads(CLEAN), "threads": 3, "peers": ["gpu9"]}


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("\npeer = 'gpu2'", "line 2: peer: there is no such setting; the nearest is peers"),
        ("host_memroy = '1g'", "the nearest is host_memory"),
        ("\n\nmemory = 8", "line 3: memory: the size '8' has no unit"),
        ("[server]\nthreads = 2", "with no [section]"),
        ("peers = []\nPeers = []", "it is given twice"),
        ("peers = ['a']\npeers = ['b']", "line 2"),
        ("memory = 8GiB", 'with lines such as: key = "value"'),
        ("\nm\u00e9moire = '1g'", "line 2: Error while parsing"),
        ("[\n", "line 1: Error while parsing"),
        ("memory = 1.5", "write its value in quotes"),
        ("threads = 5000", "from 0 to 1024"),
        ("devices = 'tpu:0'", "line 1: devices: the device list"),
        ("peer_address = '0.0.0.0'", "nobody can dial 0.0.0.0"),
        ("peers = ['10.0.0.0/33']", "at most 32 bits"),
        ("peers = ['*']", "'*' is not a peer's address"),
        ("peers = ['teletensor://secret@gpu2:7447#pin']", "a link is not a peer's address"),
        (CLEAN.encode("utf-16"), "in UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, content, why):
    result = settings_of(tmp_path, content)
    assert result.returncode == 1
    assert "my config.toml" in result.stderr
    assert why in result.stderr
    assert "secret" not in result.stderr


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for path, why in ((tmp_path / "absent", "no such file"), (tmp_path, "is a directory")):
        assert why in command("serve", "--config", path).stderr


def test_the_state_folders_own_file_is_read_and_a_tunnel_is_no_peer_address(tmp_path):
    tmp_path.chmod(0o700)
    (tmp_path / "config.toml").write_text('listen = "127.0.0.1:0"\nadvertise = "tunnel:9"\n')
    with serving(tmp_path):
        now = status(tmp_path)
        assert now["address"] == "tunnel:9"
        assert now["peer_address"] == now["listen"] != "127.0.0.1:7447"


def test_the_environment_is_over_the_file_and_under_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("TELETENSOR_THREADS", "5")
    monkeypatch.setenv("TELETENSOR_MEMORY", ' "8 GB" ')
    printed = tomllib.loads(settings_of(tmp_path, CLEAN, "--threads=3").stdout)
    assert (printed["threads"], printed["memory"]) == (3, "8 GB")
    monkeypatch.setenv("TELETENSOR_LINGER", "soon")
    assert "TELETENSOR_LINGER: the time 'soon'" in settings_of(tmp_path, CLEAN).stderr


@pytest.mark.parametrize(
    "line", ["metrics = true", 'metrics = "Default"', 'peers = "none"', "peers = false"]
)
def test_a_word_for_the_default_is_the_default(tmp_path, line):
    def printed(text):
        (tmp_path / "config.toml").write_text(text)
        return command("serve", "--print-config", "--state", tmp_path).stdout

    assert printed(line) == printed("") != ""


@pytest.mark.parametrize(
    "line", ['advertise = "none"', "listen = true", 'peer_address = "auto:7447"', 'peers = ["all"]']
)
def test_a_word_is_never_taken_for_a_host(tmp_path, line):
    (tmp_path / "config.toml").write_text(line)
    result = command("serve", "--print-config", "--state", tmp_path)
    assert result.returncode != 0
    assert f"line 1: {line.split()[0]}" in result.stderr
    assert "is not an address" in result.stderr
