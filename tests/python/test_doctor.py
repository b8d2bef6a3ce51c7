"""What `serve` and `doctor` say of a machine's GPUs. The driver is the simulator's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from harness import BUILD

PLUGIN = BUILD / "shared/backends/cuda/libteletensor-cuda.so"
SIMULATOR = BUILD / "tests/cuda/simulator"
needs_plugin = pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no CUDA")
needs_no_driver = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a driver")


def run(state, *words, **variables):
    if variables:
        variables["LD_LIBRARY_PATH"] = f"{SIMULATOR}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    flags = ["--listen=127.0.0.1:0", "--stop-at-end-of-input"] if words[0] == "serve" else []
    result = subprocess.run(
        ["teletensor", *words, *flags, f"--state={state}"],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        input="",
        capture_output=True,
        text=True,
        timeout=120,
    )
    return result.returncode, result.stdout + result.stderr


def expect_refusal(state, devices, cause, **variables):
    for command in ("serve", "doctor"):
        status, output = run(state, command, f"--devices={devices}", **variables)
        assert status == 1
        assert re.search(cause, output), output
        assert "serving" not in output


@needs_no_driver
def test_with_no_driver_cuda_is_refused_and_the_default_is_the_cpu(tmp_path):
    expect_refusal(tmp_path, "cuda:0", "needs the NVIDIA driver.*install")
    assert "serving cpu:0" in run(tmp_path, "serve")[1]
    status, output = run(tmp_path, "doctor")
    assert status == 0
    assert "ok      PyTorch clients on cpu:0: an op runs" in output


@needs_plugin
@pytest.mark.parametrize(
    ("devices", "variables", "cause"),
    [
        ("cuda:0", {"SIMULATED_CUDA_VERSION": 11040}, "too old: it supports CUDA 11.4.*upgrade"),
        ("auto", {"SIMULATED_CUDA_VERSION": 11040}, "too old.*--devices cpu:1"),
        ("cuda:0,2", {"SIMULATED_GPUS": 2}, "no cuda:2.*only cuda:0 to cuda:1"),
        ("cuda:0", {"SIMULATED_GPUS": 0, "CUDA_VISIBLE_DEVICES": "\x1b"}, r"no GPU.*is '\\"),
        ("cuda:0", {"SIMULATED_INIT_STATUS": 803}, "driver doesn't work.*reboot"),
        ("cuda:0", {"SIMULATED_ARCHITECTURE": 70}, "no code for cuda:0.*sm_70.*sm_75 or later"),
    ],
)
def test_each_fault_of_a_gpu_host_has_its_own_message(tmp_path, devices, variables, cause):
    expect_refusal(tmp_path, devices, cause, **variables)


@needs_plugin
def test_a_missing_library_is_named(tmp_path):
    plugin = Path(shutil.copy(PLUGIN, tmp_path))
    plugin.write_bytes(plugin.read_bytes().replace(b"libnccl.so.2\0", b"libgone.so.2\0"))
    cause = "needs the library libgone.so.2, which is missing.*LD_LIBRARY_PATH"
    expect_refusal(tmp_path / "state", "cuda:0", cause, TELETENSOR_PLUGIN_PATH=tmp_path)


@needs_plugin
@pytest.mark.skipif(torch.version.cuda is not None, reason="this PyTorch has CUDA")
def test_a_pytorch_without_cuda_leaves_the_gpus_to_cpp_clients(tmp_path):
    machine = {"SIMULATED_GPUS": 2, "TELETENSOR_PLUGIN_PATH": SIMULATOR}
    status, output = run(tmp_path, "serve", **machine)
    assert status == 0
    assert "serving cuda:0, cuda:1" in output
    assert re.search("PyTorch clients will be refused.*CUDA build of PyTorch", output)
    status, output = run(tmp_path, "doctor", **machine)
    assert status == 1
    assert "cuda:1 is Simulated GPU" in output
    assert "ok      C++ clients on cuda:1: an op runs" in output
    assert re.search("FAILED  PyTorch clients on cuda:0.*CUDA build of PyTorch", output)


def test_doctor_checks_the_devices_of_the_config_file(tmp_path):
    (tmp_path / "config.toml").write_text('devices = "cpu:2"\n')
    status, output = run(tmp_path, "doctor")
    assert status == 0
    assert "ok      C++ clients on cpu:1" in output
