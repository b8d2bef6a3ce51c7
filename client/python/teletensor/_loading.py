"""Loads the extension that fits this torch and this Python, or says why there is none."""

import importlib
import platform
import sys

import torch

from teletensor._build import find_build_for

_folder = find_build_for(torch.__version__)
if str(_folder) not in (_folders := sys.modules["teletensor"].__path__):
    _folders.append(str(_folder))
try:
    importlib.import_module("teletensor._C")
except ModuleNotFoundError:
    _built = sorted(path.name.split(".")[1] for path in _folder.glob("_C.*.so"))
    raise ImportError(
        f"this teletensor has no build for this Python {platform.python_version()}, only for "
        f"{', '.join(_built)}; use one of those, or build teletensor from source"
    ) from None
except ImportError as error:
    raise ImportError(
        f"teletensor can't be loaded beside this build of torch {torch.__version__}. Install the "
        "torch that it was built for, which for a wheel is PyPI's, or build teletensor from "
        f"source. The loader said: {error}"
    ) from None
