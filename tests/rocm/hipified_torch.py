"""Stands in for a PyTorch for ROCm. It is this one, with the headers that PyTorch's own build would
make for ROCm, and two empty libraries."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils.hipify import hipify_python


def make(folder):
    headers = Path(sys.prefix, "include")
    shutil.copytree(headers / "c10", folder / "include/c10")
    for name in ("ATen", "torch", "caffe2", "pybind11"):
        (folder / "include" / name).symlink_to(headers / name)
    hipify_python.hipify(
        project_directory=str(folder / "include"),
        output_directory=str(folder / "include"),
        includes=[str(folder / "include/c10/cuda/*")],
        show_progress=False,
    )
    shutil.rmtree(folder / "include/c10/cuda")
    (folder / "include/c10/hip/impl/hip_cmake_macros.h").touch()
    shutil.copy(torch.version.__file__, folder)
    (folder / "lib").mkdir()
    for name in ("torch_cpu", "c10", "torch_python"):
        (folder / f"lib/lib{name}.so").symlink_to(Path(torch.__path__[0], f"lib/lib{name}.so"))
    for name in ("torch_hip", "c10_hip"):
        command = ["g++", "-shared", "-xc++", "/dev/null", "-o", folder / f"lib/lib{name}.so"]
        subprocess.run(command, check=True)
