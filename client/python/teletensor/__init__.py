"""Use another machine's GPUs as a PyTorch device.

    device = teletensor.connect(link)
    model.to(device)

Importing this adds `torch.remote` and the process-group backend "teletensor", and changes nothing
else; the device is installed by the first `connect`.
"""

import sys

import torch

from teletensor import _loading  # noqa: F401  # First, since the others need the extension.

# isort: split
from teletensor import _distributed, remote
from teletensor._build import VERSION
from teletensor._connect import Stats, connect, detach, stats
from teletensor._cuda import use_as_cuda
from teletensor._explain import Cost, Explanation, explain
from teletensor._local_server import LocalServer, local_server
from teletensor._pacing.futures import later
from teletensor._reading import to_cpu
from teletensor._store import DataLoader, from_pretrained, load, save
from teletensor.errors import (
    ConnectError,
    Error,
    LinkError,
    PeerError,
    ServerSilentError,
    SessionEndedError,
)

__version__ = VERSION
__all__ = [
    "ConnectError",
    "Cost",
    "DataLoader",
    "Error",
    "Explanation",
    "LinkError",
    "LocalServer",
    "PeerError",
    "ServerSilentError",
    "SessionEndedError",
    "Stats",
    "connect",
    "detach",
    "explain",
    "from_pretrained",
    "later",
    "load",
    "local_server",
    "save",
    "stats",
    "to_cpu",
    "use_as_cuda",
]

sys.modules["torch.remote"] = vars(torch)["remote"] = remote
_distributed.register()
