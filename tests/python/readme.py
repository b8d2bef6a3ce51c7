"""The README's commands and code, as it has them."""

import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import network
from harness import ROOT, finish

TEXT = (ROOT / "README.md").read_text()
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)
_LINES = "".join(re.findall(r"```sh\n(.*?)```", TEXT, re.DOTALL)).replace("\\\n", "").splitlines()
_LINES += re.findall(r"`((?:\./dev|teletensor|pip) [^`]+)`", TEXT)
COMMANDS = [" ".join(shlex.split(line, comments=True)) for line in _LINES]


def starting(prefix):
    return [command for command in COMMANDS if command.startswith(prefix)]


def serve_and_train(variables, on_server=(), on_laptop=()):
    """Runs each `teletensor` command and the example, on two hosts. Returns the example's output.

    The last two arguments go before each command on that host.
    """
    with tempfile.TemporaryDirectory() as folder, network.Network(hosts=1) as hosts:
        variables = {name: value for name, value in variables.items() if name != "TELETENSOR_STATE"}

        def start(enter, words):
            home = f"{folder}/{'box' if enter is box else 'laptop'}"
            more = {"XDG_STATE_HOME": f"{home}/state", "XDG_CONFIG_HOME": f"{home}/config"}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = subprocess.Popen([*enter, *words], env=variables | more, **pipes)
            hosts.enter_context(process)
            hosts.callback(process.kill)
            return process

        box, laptop = [*hosts.hosts[0].enter, *on_server], [*hosts.hub.enter, *on_laptop]
        serve, invite, doctor, login, top, check_link, bench, run = map(
            str.split, starting("teletensor ")
        )
        server = start(box, serve)
        assert server.stdout.readline().startswith("teletensor://"), server.stderr.read()
        link = finish(start(box, invite))
        assert "seccomp" in finish(start(box, doctor))
        finish(start(laptop, [link if word == "LINK" else word for word in login]))
        for words, finding in ((top, "8.0 GiB"), (check_link, "bandwidth"), (bench, "small ops")):
            assert finding in finish(start(laptop, words))
        Path(folder, run[-1]).write_text("import torch; print(torch.ones(2).cuda().sum())")
        script = start(laptop, ["env", f"--chdir={folder}", *run])
        assert finish(script) == "tensor(2., device='remote:0')"
        return finish(start(laptop, ["python", "-c", EXAMPLE]))
