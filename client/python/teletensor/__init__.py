"""Use another machine's GPUs as a PyTorch device.

    device = teletensor.connect(link)
    model.to(device)

Importing this adds `torch.remote` and the process-group backend "teletensor", and changes nothing
else; the device is installed by the first `connect`.
"""

import sys

import torch

# First, since it checks torch's version before the extension is loaded.
from teletensor._build import VERSION

# isort: split
from teletensor import _distributed, remote
from teletensor._connect import Stats, connect, stats
from teletensor._local_server import LocalServer, local_server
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
    "Error",
    "LinkError",
    "LocalServer",
    "PeerError",
    "ServerSilentError",
    "SessionEndedError",
    "Stats",
    "connect",
    "local_server",
    "stats",
]

sys.modules["torch.remote"] = vars(torch)["remote"] = remote
_distributed.register()
