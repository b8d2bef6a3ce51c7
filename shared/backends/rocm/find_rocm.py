"""Prints what the build needs of ROCm, as lines of "KIND VALUE", or says what is missing.

PyTorch's own copy of a library comes first, since a process must hold only one.
"""

import os
import re
import shutil
import sys
from pathlib import Path

HEADERS = ("hipcub", "rocblas", "hipfft", "rccl")
LIBRARIES = ("amdhip64", "rocblas", "hipfft", "rccl")


def first(folders: list[Path], name: str) -> Path:
    if found := [folder / name for folder in folders if (folder / name).exists()]:
        return found[0]
    sys.exit(f"{name} is missing; install it, or set ROCM_PATH to a ROCm that has it")


def main() -> None:
    homes = [
        *map(Path, filter(None, [os.environ.get("ROCM_PATH")])),
        *(Path(entry, "_rocm_sdk_devel") for entry in sys.path),
        Path("/opt/rocm"),
        *(Path(program).resolve().parents[1] for program in filter(None, [shutil.which("hipcc")])),
    ]
    hipcc = first([home / "bin" for home in homes], "hipcc")
    home = hipcc.parents[1]
    for name in HEADERS:
        first([home / "include"], name)
    text = first([home / "include"], "hip/hip_version.h").read_text()
    major, minor = map(int, re.findall(r"define HIP_VERSION_M\w+ (\d+)", text))
    if (major, minor) < (5, 7):
        sys.exit(f"the HIP in {home} is older than 5.7; set ROCM_PATH to a newer ROCm")
    own = [*home.glob("lib/*-linux-gnu"), home / "lib64", home / "lib"]
    folders = [*(Path(entry, "torch/lib") for entry in sys.path), *own]
    libraries = [first(folders, f"lib{name}.so") for name in LIBRARIES]
    print("version", f"{major}.{minor}")
    print("hipcc", hipcc)
    print("include", home / "include")
    # AMD's wheels have what runs in packages of its own.
    for folder in home.parent.glob("_rocm_sdk_[cl]*/lib"):
        print("folder", folder)
    print("folder", first(own, "libamdhip64.so").parent)
    for library in libraries:
        print("library", library)


if __name__ == "__main__":
    main()
