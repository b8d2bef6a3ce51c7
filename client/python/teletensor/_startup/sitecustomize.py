"""`teletensor run` puts this folder on the PYTHONPATH, so each Python that it starts runs this.

Only one that imports torch is changed. It connects when it first uses a device.
"""

import importlib.machinery
import importlib.util
import runpy
import sys
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).parent


def _load_teletensor(_torch: ModuleType) -> None:
    if "teletensor" not in sys.modules and not importlib.util.find_spec("teletensor"):
        sys.exit(
            f"teletensor: `teletensor run` has started {sys.executable}, which lacks teletensor "
            "and would compute on this machine; install teletensor for that Python too"
        )
    importlib.import_module("teletensor")


def _run_the_hidden_one() -> None:
    """Python runs only the first module of this name, and the system may have one of its own."""
    others = [folder for folder in sys.path if Path(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_hidden_one()
# Importing the package would import torch, which takes seconds.
_when_imported = runpy.run_path(str(_HERE.parent / "_imports.py"))["when_imported"]
_when_imported("torch", _load_teletensor)
_when_imported("teletensor", lambda package: package._cuda.patch())
