"""What the smoke test's steps share."""

import dataclasses
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

# This is the archive `run`, or a checkout's `tools`.
PACKAGE_ROOT = Path(__file__).resolve().parents[1]


def gpu_kind() -> str:
    """That which this Python's torch is for. Importing it would take seconds."""
    torch = importlib.util.find_spec("torch")
    library = torch and Path(str(torch.origin)).with_name("lib").joinpath("libtorch_hip.so")
    return "rocm" if library and library.exists() else "cuda"


@dataclasses.dataclass
class Place:
    """The steps pass things on through files in the folder."""

    folder: Path
    on_gpu: bool

    @property
    def native_device(self) -> str:
        """A PyTorch for ROCm has the same name for it."""
        return "cuda:0" if self.on_gpu else "cpu"

    @property
    def devices_flag(self) -> str:
        return f"--devices={gpu_kind()}:all" if self.on_gpu else "--devices=cpu:2"

    def command_for(self, step: str) -> list[str]:
        flags = [f"--step={step}", f"--folder={self.folder}", *([] if self.on_gpu else ["--cpu"])]
        start = f"import sys; sys.path.append({str(PACKAGE_ROOT)!r}); import gpu_smoke.__main__"
        return [sys.executable, "-u", "-X", "faulthandler", "-c", start, *flags]

    def teletensor(self, *words: str) -> str:
        command = ["teletensor", *words, f"--state={self.folder / 'state'}"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def invite(self, *limits: str) -> str:
        """Each step has a user of its own."""
        return self.teletensor("invite", f"step-{os.getpid()}", *limits)

    def connect(self, *limits: str) -> Any:
        import teletensor

        return teletensor.connect(self.invite(*limits))


def require(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(what)
