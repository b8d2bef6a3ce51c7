"""Ways to drive and observe real processes."""

import contextlib
import ctypes
import functools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import types
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import simulators
import teletensor
from slow_link import SlowLink

ROOT = Path(__file__).parents[2]
BUILD = Path(shutil.which("teletensor")).parents[1]
SIMULATOR = BUILD / "tests/cuda/simulator"
ON_GPU = os.environ.get("TELETENSOR_TEST_DEVICES", "").startswith(("cuda", "rocm"))


simulated_gpus = functools.partial(simulators.nvidia, BUILD)


def fake_cuda():
    """A mode whose tensors PyTorch takes for CUDA's. They have shapes and no values."""
    if not torch.cuda.is_available():
        ctypes.CDLL(BUILD / "tests/libfake-cuda.so").teletensor_fake_cuda()
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def run_program(*words, link="", seconds=200):
    """What a program printed, once it has exited with status 0."""
    result = subprocess.run(
        list(map(str, words)),
        cwd=ROOT,
        env={**os.environ, "TELETENSOR_SERVER": link},
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def command(*arguments):
    return subprocess.run(
        ["teletensor", *map(str, arguments)], capture_output=True, text=True, timeout=60
    )


def invite(state, name, *flags):
    result = command("invite", name, "--state", state, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def status(state):
    return json.loads(command("status", "--json", "--state", state).stdout)


def get(server, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{status(server.state)['metrics']}{path}", timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def metrics(server):
    lines = get(server, "/metrics")[1].splitlines()
    samples = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert all(re.fullmatch(r'teletensor_\w+(\{(\w+="[^"]*",?)+\})?', name) for name in samples)
    return {name.removeprefix("teletensor_"): int(value) for name, value in samples.items()}


def stored_file(server, encoded_name, user="owner"):
    return server.state / "stores" / user / f"{encoded_name}.safetensors"


def worker_of(server):
    (session,) = status(server.state)["sessions"]
    return psutil.Process(session["pid"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(state, *flags, program="teletensor", devices=1, before=()):
    """`teletensor serve` as an operator runs it, once it is listening."""
    names = f"cpu:{devices}" if isinstance(devices, int) else devices
    process = subprocess.Popen(
        [*before, program, "serve", "--state", str(state), "--devices", names, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with process:
        try:
            for line in process.stderr:
                if "link follows" in line or "still work" in line:
                    break
            else:
                raise AssertionError("the server did not start")
            yield process
        finally:
            process.terminate()


def parts(link):
    token, host, port, pin = re.fullmatch(r"teletensor://(.*)@(.*):(\d+)#(.*)", link).groups()
    return types.SimpleNamespace(token=token, host=host, port=int(port), pin=pin)


def edited(link, **changes):
    link = types.SimpleNamespace(**{**vars(parts(link)), **changes})
    return f"teletensor://{link.token}@{link.host}:{link.port}#{link.pin}"


def start_script(source, link=""):
    return subprocess.Popen(
        [sys.executable, "-u", "-c", textwrap.dedent(source)],
        env={**os.environ, "TELETENSOR_SERVER": link},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What a script printed, once it has exited with status 0."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_script(source, link=""):
    return finish(start_script(source, link))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def cost_of(device, action):
    before = teletensor.stats(device)
    action()
    return teletensor.stats(device) - before


def through_relay(link, **speed):
    """The relay, and the link by way of it."""
    relay = SlowLink(parts(link).port, **speed)
    return relay, edited(link, port=relay.port)


def keep_busy(device):
    """Starts one op that takes far longer than any test waits."""
    one = torch.ones((), device=device)
    return one.expand(1 << 23, 1 << 23).sum().view(1, 1)
