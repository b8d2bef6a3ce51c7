"""`teletensor store` and `pull`, `from_pretrained`, and what a killed server leaves of them."""

import json
import random
import re
import signal
import subprocess
import threading
import time

import pytest
import safetensors.torch
import torch

import teletensor
from harness import (
    command,
    cost_of,
    eventually,
    free_port,
    invite,
    serving,
    stored_file,
    through_relay,
)
from mock_hub import COMMIT, Hub


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def server(hub):
    with teletensor.local_server(hub=hub.url) as server:
        yield server


def store(link, *words):
    result = command("store", *words, "--server", link)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(link, *words):
    result = command(*words, "--server", link)
    assert result.returncode == 1
    return result.stderr


def assert_holds(path, tensors):
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, rtol=0, atol=0)


def test_a_file_goes_in_is_listed_loads_and_comes_out(server, tmp_path):
    link = invite(server.state, "ana")
    tensors = {"w": torch.randn(900, 400), "b": torch.arange(3, dtype=torch.int8)}
    safetensors.torch.save_file(tensors, tmp_path / "my model.safetensors", {"note": "é"})
    store(link, "put", tmp_path / "my model.safetensors")
    assert re.search(r"1.4 MiB .* ago +my model\n.* of 256.* GiB", store(link, "list"))
    loaded = teletensor.load("my model", "cpu", server=teletensor.connect(link))
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)

    assert "pass --force" in refusal(link, "store", "get", "my model", tmp_path)
    store(link, "get", "my model", back := tmp_path / "back")
    assert_holds(back, tensors)
    assert safetensors.safe_open(back, "pt").metadata()["note"] == "é"
    store(link, "put", back, "copy")
    assert stored_file(server, "copy", "ana").read_bytes() == back.read_bytes()
    back.write_bytes(back.read_bytes()[:-1] + b"!")
    assert "it is damaged" in refusal(link, "store", "put", back, "copy")
    back.write_bytes(b"PK\3\4 is how torch.save's files start")
    assert "another format" in refusal(link, "store", "put", back)

    store(link, "remove", "copy")
    assert "the nearest is 'my model'" in refusal(link, "store", "remove", "my mode")
    assert "copy" not in store(link, "list")


def test_revoking_keeps_a_store_unless_it_is_asked_not_to(server):
    teletensor.save(7, "kept", device := teletensor.connect(invite(server.state, "bo")))
    torch.remote.synchronize(device)
    assert "kept the store" in command("revoke", "bo", "--state", server.state).stderr
    again = command("invite", "bo", "--state", server.state)
    assert "an earlier bo left" in again.stderr
    assert "kept\n" in store(again.stdout.strip(), "list")
    command("revoke", "bo", "--state", server.state)
    assert command("revoke", "bo", "--delete-store", "--state", server.state).returncode == 0
    assert not (server.state / "stores/bo").exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_put_and_get_go_on_after_an_interruption(server, tmp_path, how):
    tensors = {"x": torch.randn(3 << 20)}
    safetensors.torch.save_file(tensors, source := tmp_path / "source")
    relay, link = through_relay(server.link)
    name, target = f"large-{how}", tmp_path / "target"
    for words, counter in (
        (("put", source, name), "bytes_up"),
        (("get", name, target), "bytes_down"),
    ):
        relay.set_speed(0, 80)
        half = getattr(relay, counter) + (8 << 20)
        with subprocess.Popen(["teletensor", "store", *words, "--server", link]) as process:
            eventually(lambda: getattr(relay, counter) > half)  # noqa: B023
            process.send_signal(how)
        assert process.returncode != 0
        relay.cut()
        relay.set_speed(0, None)
        assert not target.exists()
        assert (words[0] == "put") == ("unfinished" in store(link, "list"))
        before = getattr(relay, counter)
        store(link, *words)
        assert getattr(relay, counter) - before < 8 << 20
    assert_holds(target, tensors)


def sharded(tensors):
    files = {f"part-{key}.safetensors": {key: tensor} for key, tensor in tensors.items()}
    index = {"weight_map": {key: f"part-{key}.safetensors" for key in tensors}}
    files = {name: safetensors.torch.save(part) for name, part in files.items()}
    return files | {"model.safetensors.index.json": json.dumps(index).encode()}


def test_a_gated_models_shards_become_one_entry_and_its_token_is_kept_nowhere(
    server, hub, monkeypatch
):
    tensors = {"a": torch.randn(400_000), "b": torch.randn(5, 7).half()}
    hub.repositories["org/gated"], hub.tokens["org/gated"] = sharded(tensors), "hf_TopSecret"
    monkeypatch.setenv("HF_TOKEN", "hf_TopSecret\n")
    assert "pass a token" in refusal(server.link, "pull", "org/gated")
    result = command("pull", "org/gated", "--send-token", "--server", server.link)
    assert result.stdout == f"org/gated@{COMMIT}\n", result.stderr
    assert_holds(stored_file(server, f"org%2fgated@{COMMIT}"), tensors)
    files = [
        path for path in server.state.rglob("*") if path.is_file() and path.suffix != ".chunks"
    ]
    assert not [path for path in files if b"TopSecret" in path.read_bytes()]


def test_what_a_hub_lacks_or_spoils_is_named(server, hub, monkeypatch):
    whole = safetensors.torch.save({"x": torch.ones(1000)})
    hub.repositories |= {
        "org/spoiled": {"model.safetensors": whole},
        "org/pickled": {"pytorch_model.bin": b""},
    }
    monkeypatch.setattr(hub, "on_send", lambda name, data: data[:-1] + b"!")
    for words, message in (
        (["org/spoiled"], "came damaged"),
        (["org/pickled"], "it has no model.safetensors"),
        (["org/spoiled", "--revision=v9"], "no such revision"),
    ):
        said = refusal(server.link, "pull", *words)
        assert message in said
        assert hub.url in said
    asked = len(hub.requests)
    for name in ("../api/whoami", f"{hub.url}/org/spoiled", "org/name?x=1", "a/b/c"):
        assert "not a repository" in refusal(server.link, "pull", name)
    assert len(hub.requests) == asked
    assert not list(server.state.glob("stores/owner/*spoiled*"))


def test_a_hub_that_is_down_or_off_is_named():
    down = f"http://127.0.0.1:{free_port()}"
    for setting, message in (
        (down, f"can't get it from the hub at {down}"),
        ("off", "`hub` to off"),
    ):
        with teletensor.local_server(hub=setting) as server:
            assert message in refusal(server.link, "pull", "org/name")


def test_from_pretrained_equals_the_librarys_and_the_laptop_gets_no_weights(
    server, hub, tmp_path, monkeypatch
):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=256, n_head=2, vocab_size=4000)
    original = transformers.GPT2LMHeadModel(config)
    original.generation_config.max_new_tokens = 3
    original.save_pretrained(folder := tmp_path / "model", max_shard_size="3MB")
    hub.repositories["org/tiny"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    device, auto = teletensor.connect(server.link), transformers.AutoModelForCausalLM
    for dtype in ("auto", torch.bfloat16):
        models = []
        hub.requests.clear()
        options = {"device": device, "dtype": dtype, "cache_dir": tmp_path / "cache"}
        cost = cost_of(
            device,
            lambda: models.append(teletensor.from_pretrained(auto, "org/tiny", **options)),  # noqa: B023
        )
        (model,), expected = models, auto.from_pretrained(folder, dtype=dtype)
        assert cost.bytes_sent + cost.bytes_received < 4 * expected.num_parameters() / 100
        assert any("safetensors" in name for _, name, _ in hub.requests) == (dtype == "auto")
        assert model.lm_head.weight is model.transformer.wte.weight
        assert (model.device, model.generation_config.max_new_tokens) == (device, 3)
        state = teletensor.to_cpu(model.state_dict())
        torch.testing.assert_close(dict(state), dict(expected.state_dict()), rtol=0, atol=0)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    for arguments in (("org/tiny", auto), (transformers.AutoTokenizer, "org/tiny")):
        with pytest.raises(TypeError, match="takes a model's class"):
            teletensor.from_pretrained(*arguments)


def test_killing_the_server_in_a_save_or_a_pull_leaves_the_old_version_or_the_new(hub, tmp_path):
    count, draw, port = 1 << 22, random.Random(0), free_port()
    pulled = {"a": torch.randn(count), "b": torch.randn(count)}
    hub.repositories["org/large"] = sharded(pulled)
    folder, link, versions = tmp_path / "stores/owner", invite(tmp_path, "owner"), {0.0}
    link = link.replace(":7447#", f":{port}#")
    saved, model = folder / "state.safetensors", folder / f"org%2flarge@{COMMIT}.safetensors"
    flags = (f"--listen=127.0.0.1:{port}", f"--hub={hub.url}")
    drafts_left = 0
    for turn in range(6):
        with serving(tmp_path, *flags) as process:
            device = teletensor.connect(link)
            if turn == 0:
                teletensor.save(torch.zeros(count, device=device), "state")
            assert teletensor.load("state", device).unique().item() in versions
            assert not list(folder.glob(".draft-*"))
            if turn % 2 == 0:
                versions |= {turn + each / 8 for each in range(8)}
                for each in range(8):
                    teletensor.save(torch.full((count,), turn + each / 8, device=device), "state")
            else:
                model.unlink(missing_ok=True)
                pull = ["teletensor", "pull", "org/large", "--server", link]
                threading.Thread(target=subprocess.run, args=(pull,), daemon=True).start()
            deadline = time.monotonic() + 60
            while not list(folder.glob(".draft-*")) and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(draw.uniform(0, 0.05))
            process.kill()
            process.wait()
        with pytest.raises(teletensor.SessionEndedError):
            torch.remote.synchronize(device)
        drafts_left += len(list(folder.glob(".draft-*")))
        assert safetensors.torch.load_file(saved)["tensor"].unique().item() in versions
        if model.exists():
            assert_holds(model, pulled)
    assert drafts_left > 0, "no kill came in the middle"
