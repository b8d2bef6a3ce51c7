"""The packed smoke test, on a machine like the one that it is for, though with no GPU."""

import os
import shutil
from pathlib import Path

import pytest

import readme
from gpu_smoke.steps import STEPS
from harness import run_program
from places import USERS_PATH, Place, make_python

pytestmark = pytest.mark.timeout(600, func_only=True)
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")).resolve()
LAZY_LIBRARIES = (
    *("libnvrtc.so.13", "libnvrtc-builtins.so.13.0", "libtorch_cuda_linalg.so"),
    *(f"libcudnn_{part}.so.9" for part in ("graph", "ops", "cnn", "adv", "heuristic")),
    *(f"libcudnn_engines_{kind}.so.9" for kind in ("precompiled", "runtime_compiled")),
)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """It has Python 3.12, torch 2.11 for CUDA and transformers, and no network or compiler."""
    folder = tmp_path_factory.mktemp("smoke")
    (command,) = readme.starting("./dev gpu-smoke")
    run_program(*command.split(), f"--into={folder}/smoke", seconds=3600)
    place = Place(folder, python=make_python(folder, "3.12"))
    place.run("pip", "install", "torch==2.11.*", "transformers")
    for name in ("gcc", "g++", "cc", "c++"):
        if program := shutil.which(name, path=USERS_PATH):
            place.enter += ["--ro-bind", "/dev/null", Path(program).resolve()]
    # The toolkit's libraries would stand in for any of PyTorch's that a worker can't find.
    place.enter += ["--unshare-net", "--tmpfs", TOOLKIT]
    return place


def test_every_step_passes_with_the_sandbox_on(machine):
    assert sum(path.stat().st_size for path in machine.folder.glob("smoke/*")) < 60 << 20
    machine.run("smoke/run", "--cpu")
    report = (machine.folder / "report.txt").read_text()
    print(report)
    assert f"{len(STEPS)} passed, 0 failed" in report
    assert "with torch 2.11.0+cu130" in report
    assert "seccomp" in report


def test_a_worker_loads_every_library_that_pytorch_opens_late(machine):
    machine.run("pip", "install", "--no-index", *machine.folder.glob("smoke/*.whl"))
    findings = machine.run("teletensor", "doctor")
    assert [name for name in LAZY_LIBRARIES if name not in findings] == []

    # The last of them is linked to the driver, which NVIDIA's stub stands in for.
    (driver := machine.folder / "driver").mkdir()
    shutil.copy(TOOLKIT / "lib64/stubs/libcuda.so", driver / "libcuda.so.1")
    findings = machine.run("teletensor", "doctor", "--devices=cpu:1", LD_LIBRARY_PATH=str(driver))
    assert "libcaffe2_nvrtc.so" in findings

    (builtins,) = machine.site_packages().glob("nvidia/*/lib/libnvrtc-builtins.so.*")
    builtins.unlink()
    findings = machine.attempt("teletensor", "doctor").stdout
    assert f"can't load {builtins.name}" in findings
    assert "reinstall PyTorch" in findings
