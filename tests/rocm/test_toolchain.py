"""The server and its plugins, built by AMD's compiler against AMD's libraries. No GPU is used."""

import functools
import os
import re
import subprocess
import sys

import pytest

import debian_root
import hipified_torch
from wheel_inputs import ROOT

pytestmark = pytest.mark.timeout(3600)

WAVEFRONTS = {"gfx90a": 64, "gfx1100": 32}
SERVER = "/build/command/teletensor"
KERNELS = "/build/shared/backends/rocm/libteletensor-rocm-kernels.so"
LIBTORCH = "/build/shared/backends/libtorch/libteletensor-libtorch.so"
PROBE = "/build/tests/rocm/compile-probe"
# No worker could use the stand-in for PyTorch.
WITHOUT_LIBTORCH = "--tmpfs", "/build/shared/backends/libtorch"


@functools.cache
def root():
    return debian_root.find_or_create()


def there(*command, mounts=(), status=0, text=""):
    done = subprocess.run(
        [*debian_root.entering(root(), *mounts), *command],
        input=text,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def build():
    if not (root() / "build/build.ninja").exists():
        there("rm", "-rf", "/torch", "/build")
        hipified_torch.make(root() / "torch")
        options = ["-Drocm=enabled", f"-Dgpu_architectures={','.join(WAVEFRONTS)}", "-Dwerror=true"]
        options += [f"-D{name}=disabled" for name in ("cuda", "cpu", "wgpu")]
        options += ["-Dlibtorch=enabled", f"-Dpython={sys.executable}", "-Dtorch=/torch"]
        there("meson", "setup", "/build", ROOT, *options)
    files = SERVER, KERNELS, KERNELS.replace("-kernels", ""), LIBTORCH, PROBE
    there("ninja", "-C/build", f"-j{os.cpu_count()}", *(x.removeprefix("/build/") for x in files))


@pytest.fixture
def driver_files(tmp_path):
    """Empty files in place of the driver's, so that AMD's libraries are loaded and find no GPU."""
    (tmp_path / "empty").touch()
    names = "/dev/kfd", "/dev/dri/renderD128"
    return [word for name in names for word in ("--bind", tmp_path / "empty", name)]


def serve(*flags, mounts=(), status=0):
    words = "serve", "--listen=127.0.0.1:0", "--stop-at-end-of-input", "--state=/tmp/state"
    return there(SERVER, *words, *flags, mounts=(*mounts, *WITHOUT_LIBTORCH), status=status)


def needed_by(file):
    return re.findall(r"NEEDED +lib(\w+)", there("objdump", "-p", file))


def test_the_plugin_has_code_for_both_gpus_and_every_symbol_that_it_needs():
    assert {"amdhip64", "rocblas", "hipfft", "rccl"} <= set(needed_by(KERNELS))
    assert not re.search("not found|undefined symbol", there("ldd", "-r", KERNELS))
    code = (root() / KERNELS[1:]).read_bytes()
    assert set(re.findall(rb"hipv4-amdgcn-amd-amdhsa--(gfx[0-9a-f]{3,4})", code)) == {
        target.encode() for target in WAVEFRONTS
    }


@pytest.mark.parametrize("target", ["gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100"])
def test_device_code_takes_a_wavefront_to_be_as_wide_as_the_compiler_makes_it(target):
    source = """
        #include "shared/backends/rocm/device_code.cuh"
        __global__ void kernel() {}
        __device__ char lanes[teletensor::gpu::kWarp];
    """
    flags = f"--offload-arch={target}", "--cuda-device-only", "-std=c++20", f"-I{ROOT}"
    script = 'cat > /tmp/a.hip && hipcc "$@" -S -o - /tmp/a.hip'
    assembly = there("sh", "-c", script, "sh", *flags, text=source)
    (real,) = set(re.findall(r"\.wavefront_size: +(\d+)", assembly))
    assert re.findall(r"\.size\s+lanes, (\d+)", assembly) == [real]
    assert int(real) == WAVEFRONTS.get(target, int(real))


def test_with_no_driver_the_server_starts_on_the_cpu_but_never_when_asked_for_rocm():
    assert not re.search("hip|roc|rccl|hsa", " ".join(needed_by(SERVER)))
    assert "serving cpu:0" in serve()
    assert "ROCm needs AMD's driver" in serve("--devices=rocm:all", status=1)


def test_a_worker_loads_amds_libraries_and_says_that_they_find_no_gpu(driver_files):
    output = serve("--devices=rocm:all", mounts=driver_files, status=1)
    assert "there is no rocm:0: HIP finds no GPU" in output
    assert "serving cpu:0" in serve(mounts=driver_files)


def test_a_sandboxed_worker_can_compile_kernels(driver_files):
    mounts = *driver_files, "--dir", "/tmp/own", *WITHOUT_LIBTORCH
    protections, outcome = there(PROBE, "/tmp/own", mounts=mounts).splitlines()[-2:]
    assert "seccomp" in protections
    assert outcome == "HIPRTC_SUCCESS"
    if "Landlock" not in protections:
        pytest.skip("this machine has no Landlock")


def test_the_libtorch_plugin_builds_against_pytorchs_headers_for_rocm():
    assert "torch_hip" in needed_by(LIBTORCH)
    wanted = there("nm", "--dynamic", "--undefined-only", "--demangle", LIBTORCH)
    assert "c10::cuda::getStreamFromExternal(ihipStream_t*" in wanted
