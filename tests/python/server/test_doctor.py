"""What `serve`, `doctor` and `/health` say of a machine's GPUs. The driver is the simulator's."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest
import torch

import teletensor
from harness import (
    BUILD,
    SIMULATOR,
    command,
    eventually,
    get,
    invite,
    simulated_gpus,
    start_script,
    status,
    worker_of,
)
from starting import expect_refusal, run

PLUGIN = BUILD / "shared/backends/cuda/libteletensor-cuda-kernels.so"
needs_plugin = pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no CUDA")
needs_no_driver = pytest.mark.skipif(
    Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists(), reason="there is a driver"
)


def nvidia_driver():
    """The simulator's, beside the real kernels."""
    return {"LD_LIBRARY_PATH": simulated_gpus()["LD_LIBRARY_PATH"]}


@needs_no_driver
def test_with_no_driver_cuda_is_refused_and_the_default_is_the_cpu(tmp_path):
    expect_refusal(tmp_path, "cuda:0", "needs the NVIDIA driver.*install")
    assert "serving cpu:0" in run(tmp_path, "serve")[1]
    code, output = run(tmp_path, "doctor")
    assert code == 0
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
    expect_refusal(tmp_path, devices, cause, **nvidia_driver() | variables)


@needs_plugin
def test_a_missing_library_is_named(tmp_path):
    plugin = Path(shutil.copy(PLUGIN, tmp_path))
    plugin.write_bytes(plugin.read_bytes().replace(b"libnccl.so.2\0", b"libgone.so.2\0"))
    cause = "needs the library libgone.so.2, which is missing.*LD_LIBRARY_PATH"
    expect_refusal(
        tmp_path / "state", "cuda:0", cause, TELETENSOR_PLUGIN_PATH=tmp_path, **nvidia_driver()
    )


@needs_plugin
@pytest.mark.skipif(torch.version.cuda is not None, reason="this PyTorch has CUDA")
def test_a_pytorch_without_cuda_leaves_the_gpus_to_cpp_clients(tmp_path):
    shutil.copy(SIMULATOR / PLUGIN.name, tmp_path)
    machine = nvidia_driver() | {"SIMULATED_GPUS": 2, "TELETENSOR_PLUGIN_PATH": tmp_path}
    tmp_path /= "state"
    code, output = run(tmp_path, "serve", **machine)
    assert code == 0
    assert "serving cuda:0, cuda:1" in output
    assert re.search("PyTorch clients will be refused.*CUDA build of PyTorch", output)
    code, output = run(tmp_path, "doctor", **machine)
    assert code == 1
    assert "cuda:1 is Simulated GPU" in output
    assert "ok      C++ clients on cuda:1: an op runs" in output
    assert re.search("FAILED  PyTorch clients: .*CUDA build of PyTorch", output)


def test_doctor_checks_the_devices_of_the_config_file(tmp_path):
    (tmp_path / "config.toml").write_text('devices = "cpu:2"\n')
    code, output = run(tmp_path, "doctor")
    assert code == 0
    assert "ok      C++ clients on cpu:1" in output


@needs_plugin
def test_a_gpu_without_memory_pools_needs_no_pytorch(tmp_path):
    shutil.copy(SIMULATOR / PLUGIN.name, tmp_path)
    machine = simulated_gpus(gpus=1, memory_pools=0) | {"TELETENSOR_PLUGIN_PATH": tmp_path}
    output = run(tmp_path / "state", "doctor", **machine)[1]
    assert "ok      C++ clients on cuda:0: an op runs" in output


@needs_plugin
def test_the_drivers_device_file_is_made_before_a_worker_needs_it(tmp_path):
    machine = simulated_gpus(gpus=1, device_file=tmp_path / "nvidia-uvm")
    assert "serving cuda:0" in run(tmp_path / "state", "serve", **machine)[1]
    machine = simulated_gpus(gpus=1, device_file=tmp_path / "missing/nvidia-uvm")
    if not Path("/dev/nvidia-uvm").exists():
        expect_refusal(tmp_path / "state", "cuda:0", "nvidia-modprobe -u", **machine)


@contextlib.contextmanager
def simulated_server(monkeypatch, settings=None, **flags):
    for name, value in simulated_gpus(gpus=1, **settings or {}).items():
        monkeypatch.setenv(name, value)
    with teletensor.local_server("cuda:0", **flags) as server:
        yield server


@needs_plugin
def test_health_fails_while_the_gpus_are_gone(tmp_path, monkeypatch):
    loss = tmp_path / "loss"
    with simulated_server(monkeypatch, {"loss_file": loss}, metrics="127.0.0.1:0") as server:
        assert get(server, "/health")[0] == 200
        loss.touch()
        eventually(lambda: get(server, "/health")[0] == 503, 40)
        assert "no GPU" in get(server, "/health")[1]
        check = command("status", "--state", server.state)  # The images' health check.
        assert (check.returncode, "can't reach the GPUs" in check.stdout) == (1, True)
        loss.unlink()
        eventually(lambda: get(server, "/health")[0] == 200, 40)


@needs_plugin
def test_a_worker_pins_the_folder_in_which_the_driver_names_its_threads(monkeypatch):
    with simulated_server(monkeypatch) as server:
        teletensor.connect(server.link)
        if "Landlock" not in status(server.state)["isolation"]:
            pytest.skip("this machine has no Landlock")
        process = Path(f"/proc/{worker_of(server).pid}")
        if not os.access(process / "fd", os.R_OK):
            pytest.skip("only root may look into a worker")
        assert process / "task" in [each.readlink() for each in (process / "fd").iterdir()]


@needs_plugin
def test_compiled_kernels_are_kept_for_their_user_alone(monkeypatch):
    @contextlib.contextmanager
    def kernels_of(link):
        script = start_script("import teletensor; print(teletensor.connect()); input()", link)
        script.stdout.readline()
        worker = worker_of(server)
        (folder,) = [w.partition("=")[2] for w in worker.cmdline() if w.startswith("--own-folder=")]
        yield Path(folder, "kernels")
        script.communicate("\n", timeout=60)
        eventually(lambda: not Path(folder).exists())

    with simulated_server(monkeypatch, cache="1GiB") as server:
        ana, bo = invite(server.state, "ana"), invite(server.state, "bo")
        with kernels_of(ana) as folder:
            (folder / "erfinv").write_text("code")
        with kernels_of(bo) as folder:
            assert not (folder / "erfinv").exists()
        with kernels_of(ana) as folder:
            assert (folder / "erfinv").read_text() == "code"
        assert command("revoke", "ana", "--state", server.state).returncode == 0
        eventually(lambda: not list(Path(server.state).rglob("erfinv")))


def test_with_no_link_it_also_checks_the_one_in_the_environment(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TELETENSOR_SERVER", server.link)
    assert command("doctor", "--state", tmp_path).returncode == 0
    server.close()
    result = command("doctor", "--state", tmp_path)
    assert result.returncode == 1
    assert "can't reach" in result.stdout.partition("TELETENSOR_SERVER")[2]
