"""Prints what the build needs of CUDA, as lines of "KIND PATH", or says what is missing.

NVIDIA's wheels in this Python come first. A CUDA build of PyTorch loads those, and a process can
hold only one cuDNN and one NCCL.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

HEADERS = ("cuda_runtime_api.h", "cublasLt.h", "cufft.h", "cudnn.h", "nccl.h")
LIBRARIES = ("cublasLt", "cufft", "cudnn", "nccl")
SYSTEM = Path("/usr")


def first(roots: list[Path], folders: tuple[str, ...], pattern: str) -> Path:
    for root in roots:
        for folder in folders:
            if found := sorted(root.glob(f"{folder}/{pattern}"), key=lambda path: len(path.name)):
                return found[0]
    sys.exit(f"{pattern} is missing; install it, or set CUDA_HOME to a toolkit that has it")


def toolkits() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home)
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield Path("/usr/local/cuda")


def main() -> None:
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]
    nvcc = first([*wheels, *toolkits()], ("bin",), "nvcc")
    toolkit = nvcc.parent.parent
    headers = ("include", "targets/*/include", "include/*-linux-gnu")
    libraries = ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu")
    # The runtime must be the compiler's own.
    runtime = first([toolkit], libraries, "libcudart_static.a")
    roots = [*wheels, toolkit, SYSTEM]
    folders = [first([toolkit], headers, HEADERS[0]).parent]
    folders += [first(roots, headers, name).parent for name in HEADERS[1:]]
    shared = [first(roots, libraries, f"lib{name}.so.[0-9]*") for name in LIBRARIES]
    print("nvcc", nvcc)
    print("runtime", runtime)
    print("stub", runtime.parent / "stubs/libcuda.so")
    # A toolkit may have a cuDNN or an NCCL of its own, so the folders of just those come first. The
    # compiler searches the system's folders last, and naming one would break that order.
    for folder in sorted(dict.fromkeys(folders), key=lambda each: (each / HEADERS[0]).exists()):
        if not folder.is_relative_to(SYSTEM / "include"):
            print("include", folder)
    for library in shared:
        print("library", library)


if __name__ == "__main__":
    main()
