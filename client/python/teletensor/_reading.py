"""Reads many tensors in one round trip."""

from typing import TypeVar

import torch
from torch.utils import _pytree

from teletensor import remote

Nest = TypeVar("Nest")


def to_cpu(tensors: Nest) -> Nest:
    """The same lists, tuples and dicts, with each remote tensor in them copied to the CPU.

    All the reads share one round trip, where each `.item()` or `.cpu()` would take its own.
    """
    devices: set[torch.device] = set()

    def start_read(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "remote":
            return tensor
        devices.add(tensor.device)
        return tensor.to("cpu", non_blocking=True)

    copies: Nest = _pytree.tree_map_only(torch.Tensor, start_read, tensors)
    for event in [remote.current_stream(device).record_event() for device in devices]:
        event.synchronize()
    return copies
