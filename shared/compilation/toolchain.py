"""Finds and tries what Inductor needs on a server. It is quick, since it doesn't import torch."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_TRY_SECONDS = 60
_PROGRAM = "#include <omp.h>\nint threads() { return omp_get_max_threads(); }\n"


class ToolchainError(Exception):
    """Says what the server lacks, and the remedy."""


def enter() -> None:
    """Keeps every library's files in the current folder, which is the only one to write in."""
    here = str(Path.cwd())
    for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = here
    os.environ["USER"] = "teletensor"  # The sandbox hides the list of accounts.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # An environment that was never activated has its compiler beside its Python.
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"
    if home := _cuda_home():
        os.environ["CUDA_HOME"] = str(home)
    if home := _rocm_home():
        os.environ["ROCM_HOME"] = str(home)


def _cuda_home() -> Path | None:
    """A CUDA toolkit that has the headers which a GPU's library needs. pip can install one."""
    nvcc = shutil.which("nvcc")
    homes = [
        *(Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.getenv(name))),
        *(home for folder in sys.path[1:] for home in Path(folder).glob("nvidia/cu[0-9]*")),
        *([Path(nvcc).parent.parent] if nvcc else []),
        Path("/usr/local/cuda"),
    ]
    return next((x for x in homes if os.access(x / "include/crt/host_config.h", os.R_OK)), None)


def _rocm_home() -> Path | None:
    """The same for AMD's GPUs."""
    homes = [
        *(Path(home) for name in ("ROCM_HOME", "ROCM_PATH") if (home := os.getenv(name))),
        *(Path(folder, "_rocm_sdk_devel") for folder in sys.path[1:]),
        *(Path("/opt/rocm"), Path("/usr")),
    ]
    return next((x for x in homes if os.access(x / "include/hip/hip_runtime.h", os.R_OK)), None)


def _compiler() -> Path:
    name = os.environ.get("CXX", "g++")
    if found := shutil.which(name):
        return Path(found)
    raise ToolchainError(f"it has no C++ compiler, {name}; install one there, or name it in CXX")


def folders() -> list[str]:
    """Those that the sandbox must let the helper read, and run programs from."""
    prefixes = [_compiler().parent.parent, _compiler().resolve().parent.parent]
    prefixes += filter(None, [_cuda_home(), _rocm_home()])
    parts = ("bin", "include", "lib", "lib64", "libexec", "llvm", "nvvm", "targets")
    return [
        *(sys.prefix, sys.base_prefix, *filter(None, sys.path[1:])),
        *(str(prefix / part) for prefix in prefixes for part in parts),
    ]


def check(kind: str, torch_version: str) -> str:
    """Returns what graphs for that kind of device would be compiled with."""
    found = importlib.metadata.version("torch") if importlib.util.find_spec("torch") else None
    if found is None or found.split(".")[:2] != torch_version.split(".")[:2]:
        raise ToolchainError(
            f"it runs PyTorch {torch_version}, but {sys.executable} has {found or 'none'}; "
            "set its `compiler` to a Python that has the same"
        )
    if kind != "cpu" and not importlib.util.find_spec("triton"):
        raise ToolchainError(f"{sys.executable} lacks triton; install the one that its torch names")
    if kind == "cuda" and not _cuda_home():
        raise ToolchainError("it lacks CUDA's headers; install the CUDA toolkit, or set CUDA_HOME")
    if kind == "rocm" and not _rocm_home():
        raise ToolchainError("it lacks HIP's headers; install ROCm, or set ROCM_PATH")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-fopenmp", "-shared", "-fPIC", "-xc++", "-", f"-o{folder}/a.so"]
        result = subprocess.run(
            [_compiler(), *flags],
            input=_PROGRAM,
            capture_output=True,
            text=True,
            timeout=_TRY_SECONDS,
            check=False,
        )
    if result.returncode != 0:
        why = result.stderr.strip().partition("\n")[0]
        raise ToolchainError(f"{_compiler()} fails ({why}); install g++ there, or name it in CXX")
    return f"graphs are compiled by {sys.executable}, with PyTorch {found} and {_compiler()}"
