"""Prints a remote tensor in one round trip.

PyTorch formats a tensor by asking it dozens of small questions, and has no hook for a device to
answer them at once. So this wraps the function that formats the values.
"""

import torch
from torch import _tensor_str


def install() -> None:
    format_values = _tensor_str._tensor_str

    def format_anywhere(tensor: torch.Tensor, indent: int) -> str:
        if tensor.device.type != "remote":
            return str(format_values(tensor, indent))
        if tensor.numel() <= _tensor_str.PRINT_OPTS.threshold:
            return str(format_values(tensor.cpu(), indent))
        edges = _edges(tensor, _tensor_str.PRINT_OPTS.edgeitems).cpu()
        with _tensor_str.printoptions(threshold=0):
            return str(format_values(edges, indent))

    vars(_tensor_str)["_tensor_str"] = format_anywhere


def _edges(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """What a summary shows, with one more item in each long axis to stand for the dots."""
    for axis, size in enumerate(tensor.shape):
        if size > 2 * count + 1:
            ends = (tensor.narrow(axis, 0, count + 1), tensor.narrow(axis, size - count, count))
            tensor = torch.cat(ends, axis)
    return tensor
