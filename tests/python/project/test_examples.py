"""What a new user runs first. `./dev test packages` runs the README's commands that install."""

import os
import re
from pathlib import Path

import pytest

import network
import readme
from harness import ROOT, run_program, run_script

pytestmark = pytest.mark.usefixtures("known_values")
in_checkout = pytest.mark.skipif("TELETENSOR_DEV_CACHE" not in os.environ, reason="it needs ./dev")


def test_the_readme_example(shared_server):
    assert "round_trips=1" in run_script(readme.EXAMPLE, shared_server.link)


@pytest.mark.skipif(not network.available(), reason="it needs iproute2 and user namespaces")
def test_the_readmes_server_serves_another_host():
    assert "round_trips=1" in readme.serve_and_train(os.environ)


@in_checkout
@pytest.mark.parametrize("command", readme.starting("./dev run "))
def test_the_readmes_programs_learn(shared_server, command):
    link = "" if "torchrun" in command else shared_server.link
    losses = re.findall(r"loss:? +([\d.]+)", run_program(*command.split(), link=link))
    assert float(losses[-1]) < float(losses[0])


@in_checkout
@pytest.mark.pretrained
def test_the_demo_learns_on_the_server_that_it_is_given(server):
    (command,) = readme.starting("./dev demo")
    output = run_program(*command.split(), link=server.link)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 2
    assert "What crossed the wire" in output
    assert "of owner started" in (server.state / "server.log").read_text()


@in_checkout
@pytest.mark.pretrained
def test_the_tutorials_model_learns_its_lesson(server, tmp_path, monkeypatch):
    (program,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL
    )
    monkeypatch.chdir(tmp_path)
    assert "because its GPU is in another building" in run_script(program, server.link)
    assert (tmp_path / "tuned/model.safetensors").exists()


@in_checkout
def test_each_other_command_in_the_readme_is_run_somewhere():
    here = ("teletensor ", "./dev run ", "./dev demo")
    others = [c for c in readme.COMMANDS if not c.startswith(here)]
    tests, wheel, install, apt, source, smoke = others
    assert f"\n{tests} || " in (ROOT / ".ci/run").read_text()
    assert f'readme.starting("{smoke}")' in (ROOT / "tests/packages/test_gpu_smoke.py").read_text()
    installs = (ROOT / "tests/packages/conftest.py").read_text()
    for command in (wheel, install, source):
        assert f'readme.starting("{command[:15]}")' in installs
    image = Path(ROOT, "docker/Dockerfile").read_text().replace("\\", "")
    packages = re.search(r"--no-install-recommends(.*?)&&", image, re.DOTALL)[1]
    assert apt.split() == ["sudo", "apt", "install", *packages.split()]
