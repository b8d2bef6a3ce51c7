"""Loads the extension, or says why it doesn't fit this torch."""

import importlib

import torch

from teletensor._build import TORCH_VERSION, check_torch

check_torch(torch.__version__)
try:
    importlib.import_module("teletensor._C")
except ImportError as error:
    raise ImportError(
        f"teletensor was built for torch {TORCH_VERSION}, and can't be loaded beside this build of "
        f"torch {torch.__version__}. Install the torch that it was built for, which for a wheel is "
        f"PyPI's, or build teletensor from source. The loader said: {error}"
    ) from None
