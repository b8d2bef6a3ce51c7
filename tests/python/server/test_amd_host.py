"""What `serve`, `doctor`, `top` and the metrics say of AMD's GPUs, which are the simulator's."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import simulators
import teletensor
from harness import BUILD, command, eventually, get, invite
from starting import expect_refusal, run

SIMULATOR = BUILD / "tests/rocm/simulator"
NVIDIAS = BUILD / "tests/cuda/simulator"
KERNELS = "libteletensor-rocm-kernels.so"

pytestmark = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="NVIDIA's GPUs come first")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def machine(root):
    return simulators.amd(BUILD, root, gpus=2)


def needing(library, target, old, new):
    """A copy of the library that needs another in place of one whose name is as long."""
    assert len(old) == len(new)
    assert old.encode() + b"\0" in library.read_bytes()
    target.write_bytes(library.read_bytes().replace(old.encode() + b"\0", new.encode() + b"\0"))


def test_they_are_served_by_default_and_doctor_runs_an_op_on_each(machine, state):
    output = run(state, "serve", **machine)[1]
    assert "serving rocm:0, rocm:1" in output
    assert re.search("PyTorch clients will be refused.*a ROCm build of PyTorch", output)
    code, output = run(state, "doctor", **machine)
    assert code == 1
    assert "AMD's driver, with HIP 7.2" in output
    assert "rocm:1 is Simulated GPU, gfx90a, with 2.0 GiB" in output
    assert "ok      C++ clients on rocm:1: an op runs" in output
    assert re.search("FAILED  PyTorch clients: .*without ROCm", output)


@pytest.mark.skipif(not NVIDIAS.exists(), reason="this build has no CUDA")
def test_nvidias_come_first_but_not_a_driver_of_theirs_with_no_gpu(machine, state):
    assert "serving cuda:0" in run(state, "serve", **simulators.nvidia(BUILD, machine))[1]
    no_device = simulators.nvidia(BUILD, machine, loss_file="/dev/null")
    assert "serving rocm:0" in run(state, "serve", **no_device)[1]


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="there is a driver")
def test_with_no_driver_rocm_is_refused(state):
    expect_refusal(state, "rocm:all", "needs AMD's driver.*amdgpu.*--device /dev/kfd")


@pytest.mark.parametrize(
    ("devices", "variables", "cause"),
    [
        ("rocm:0,2", {}, "no rocm:2.*only rocm:0 to rocm:1; check rocminfo"),
        ("rocm:all", {"SIMULATED_GPUS": 0, "HIP_VISIBLE_DEVICES": "\x1b"}, r"no GPU.*HIP_.*is '\\"),
        ("rocm:all", {"SIMULATED_TARGET": "gfx1036"}, "no code for rocm:0.*=gfx1036"),
        ("auto", {"SIMULATED_TARGET": "gfx90"}, "only for gfx90a,gfx1100.*--devices cpu:1"),
    ],
)
def test_each_fault_of_the_gpus_has_its_own_message(machine, state, devices, variables, cause):
    expect_refusal(state, devices, cause, **machine | variables)


# A worker has no capabilities, so the modes hold for root too.
@pytest.mark.parametrize("devices", ["auto", "rocm:all"])
@pytest.mark.parametrize("name", ["kfd", "dri/renderD128"])
def test_a_device_file_that_is_shut_names_the_group(machine, root, state, name, devices):
    (root / "dev" / name).chmod(0)
    cause = f"can't open /dev/{name[:8]}.*permission denied.*usermod -aG render"
    expect_refusal(state, devices, cause, **machine)


def test_a_container_with_only_dev_kfd_is_told_of_dev_dri(machine, root, state):
    shutil.rmtree(root / "dev/dri")
    expect_refusal(state, "rocm:all", "/dev/dri has no GPU.*--device /dev/dri", **machine)


def with_plugins_of(root, machine):
    shutil.copy(SIMULATOR / "libteletensor-rocm.so", root)
    return machine | {"TELETENSOR_PLUGIN_PATH": root}


def test_a_missing_library_is_named(machine, root, state):
    needing(SIMULATOR / KERNELS, root / KERNELS, "libstdc++.so.6", "librocblas.so5")
    cause = "needs the library librocblas.so5, which is missing.*LD_LIBRARY_PATH"
    expect_refusal(state, "rocm:all", cause, **with_plugins_of(root, machine))


def test_a_build_without_rocm_says_so_and_by_default_still_serves_the_cpu(machine, root, state):
    machine = with_plugins_of(root, machine)
    expect_refusal(state, "rocm:all", "no code for AMD's GPUs.*-Drocm=enabled", **machine)
    assert "serving cpu:0" in run(state, "serve", **machine)[1]
    code, output = run(state, "doctor", **machine)
    assert code == 0
    assert re.search("warning +AMD's GPUs: their driver is here, but", output)


def test_a_pytorch_for_the_other_vendor_is_named(machine, root, state):
    plugin = BUILD / "shared/backends/libtorch/libteletensor-libtorch.so"
    needing(plugin, root / plugin.name, "libstdc++.so.6", "libc10_cuda.so")
    cause = "built against a PyTorch for CUDA, and the one here has no libc10_cuda.so"
    expect_refusal(state, "rocm:all", cause, **machine)


def test_two_copies_of_hip_in_one_process_are_refused(machine, root, state):
    copies = [root / f"libamdhip64.so.{major}" for major in (6, 7)]
    for library in copies:
        subprocess.run(["g++", "-shared", "-xc++", "/dev/null", "-o", library], check=True)
    machine["LD_PRELOAD"] = ":".join(map(str, copies))
    output = run(state, "doctor", **machine)[1]
    assert re.search(
        "FAILED  PyTorch clients: .*different copies of HIP, .*so.6 and .*so.7", output
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a worker a uid")
def test_a_uid_of_its_own_is_no_isolation_for_amds_libraries(machine, state):
    output = run(state, "doctor", "--isolation=uid", **machine)[1]
    assert re.search("could not reach the files of the GPU's libraries.*Landlock", output)
    assert re.search("invited users: they are refused", output)


@pytest.fixture
def amd_server(machine, root, monkeypatch):
    for bus, busy in (("c1", 41), ("c2", 7)):
        device = root / f"sys/bus/pci/devices/0000:{bus}:00.0"
        device.mkdir(parents=True)
        (device / "gpu_busy_percent").write_text(f"{busy}\n")
        (device / "mem_info_vram_used").write_text(f"{busy << 20}\n")
        (device / "mem_info_vram_total").write_text(f"{2 << 30}\n")
    for name, value in machine.items():
        monkeypatch.setenv(name, value)
    with teletensor.local_server("rocm:all", metrics="127.0.0.1:0") as server:
        yield server


def test_top_has_the_drivers_figures(amd_server):
    seen = json.loads(command("status", "--json", amd_server.link).stdout)
    assert [(each["name"], each["utilization"]) for each in seen["devices"]] == [
        ("rocm:0", 41),
        ("rocm:1", 7),
    ]
    assert re.search(r"rocm:1 +7% +7.0 MiB", command("top", "--state", amd_server.state).stdout)


@pytest.mark.skipif(not NVIDIAS.exists(), reason="this build has no CUDA")
def test_the_metrics_count_a_sessions_memory_on_them(machine, monkeypatch):
    # This brings the stand-in for LibTorch, whose ops only leave zeros.
    for name, value in simulators.nvidia(BUILD, machine).items():
        monkeypatch.setenv(name, value)
    with teletensor.local_server("rocm:1", metrics="127.0.0.1:0") as server:
        held = torch.empty(1 << 20, dtype=torch.uint8).to(teletensor.connect(server.link))
        torch.remote.synchronize(held.device)
        eventually(lambda: re.search('device="rocm:1"} 1048576', get(server, "/metrics")[1]))


def test_health_fails_while_the_driver_is_gone(amd_server, root):
    assert get(amd_server, "/health")[0] == 200
    (root / "dev/kfd").unlink()
    eventually(lambda: get(amd_server, "/health")[0] == 503, 40)
    assert "no /dev/kfd" in get(amd_server, "/health")[1]


def test_an_invitations_bare_numbers_are_of_the_servers_gpus(amd_server):
    invite(amd_server.state, "ana", "--devices", "1")
    assert "rocm:1" in (Path(amd_server.state) / "state.json").read_text()
    refusal = command("invite", "bo", "--devices", "2", "--state", amd_server.state).stderr
    assert "has no rocm:2" in refusal
