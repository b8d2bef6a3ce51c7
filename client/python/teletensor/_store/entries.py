"""An entry of the store as PyTorch sees it: safetensors' tensors, and the nest that holds them.

The nest is JSON under NEST_KEY of the metadata, as {"version": 1, "nest": ...}; see nests.py. A
tensor in it is {"tensor": its key in the file}, with those of these that apply:

    on_cpu         It was saved from the CPU, in a nest that also had remote tensors.
    dtype          It has this dtype, which safetensors lacks, and the file has its bytes.
    stride         It had these strides, and the file has it contiguous.
    view           It is [dtype, size, stride, offset] on that tensor's memory, which others share.
    same           Nodes with the same number here were one object.
    requires_grad, parameter, numpy

An entry with no nest stands for a dict of its tensors. TIES_KEY then adds further names for some.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from teletensor import _C
from teletensor._store import nests

NEST_KEY, TIES_KEY = "teletensor.nest", "teletensor.ties"
NEST_VERSION = 1

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}

# Small tensors that lie side by side come to the CPU in one read, of up to this size.
_RUN_BYTES = 16 << 20


def encode_name(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a name in the store is a str, not a {type(name).__name__}")
    return name.encode(errors="surrogateescape")


@dataclasses.dataclass(frozen=True)
class Stored:
    dtype: torch.dtype
    shape: tuple[int, ...]
    begin: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Entry:
    """It stays as it was opened, whatever is saved under its name meanwhile."""

    def __init__(self, name: str, index: int) -> None:
        self.name, self.device = name, torch.device("remote", index)
        self.file = _C.Entry(index, encode_name(name))
        text, data_bytes = self.file.header(), self.file.data_bytes()
        with self.parsing():
            header = json.loads(text)
            metadata = header.pop("__metadata__")
            self.tensors = {key: _parse(each, data_bytes) for key, each in header.items()}
            self.nest = self._parse_nest(metadata)

    def _parse_nest(self, metadata: dict[str, str]) -> Any:
        if NEST_KEY not in metadata:
            keys = {key: key for key in self.tensors} | json.loads(metadata.get(TIES_KEY, "{}"))
            return {"dict": [[name, {"tensor": key}] for name, key in keys.items()]}
        versioned = json.loads(metadata[NEST_KEY])
        if versioned["version"] != NEST_VERSION:
            raise ValueError("a newer teletensor has saved it; upgrade this one")
        return versioned["nest"]

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """A file from elsewhere can have anything in its header."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
            why = error if type(error) is ValueError else f"its header is malformed ({error!r})"
            raise ValueError(f"can't load {self.name!r}: {why}") from None

    def tensor_nodes(self) -> list[dict[str, Any]]:
        """They are checked, so that using them raises only what the device does."""
        nodes: list[dict[str, Any]] = []
        with self.parsing():
            nests.decode(self.nest, nodes.append)
            for node in nodes:
                shaped(node, self.empty(node["tensor"], "meta"))
        return nodes

    def empty(self, key: str, device: torch.device | str) -> torch.Tensor:
        return torch.empty(self.tensors[key].shape, dtype=self.tensors[key].dtype, device=device)

    def load(self, key: str, device: torch.device) -> torch.Tensor:
        tensor = self.empty(key, device)
        self.file.load(self.tensors[key].begin, tensor)
        return tensor

    def download(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        runs: list[list[str]] = []
        end = None
        for key in sorted(keys, key=lambda key: self.tensors[key].begin):
            stored = self.tensors[key]
            follows, end = stored.begin == end, stored.begin + stored.size_bytes
            if follows and end - self.tensors[runs[-1][0]].begin <= _RUN_BYTES:
                runs[-1].append(key)
            else:
                runs.append([key])
        return {key: tensor for run in runs for key, tensor in self._download_run(run).items()}

    def _download_run(self, keys: list[str]) -> dict[str, torch.Tensor]:
        if len(keys) == 1:
            return {keys[0]: self.load(keys[0], torch.device("cpu"))}
        sizes = [self.tensors[key].size_bytes for key in keys]
        run = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        self.file.load(self.tensors[keys[0]].begin, run)
        tensors = {key: self.empty(key, "cpu") for key in keys}
        for tensor, piece in zip(tensors.values(), run.split(sizes), strict=True):
            tensor.view(-1).view(torch.uint8).copy_(piece)
        return tensors


def _parse(fields: dict[str, Any], data_bytes: int) -> Stored:
    if fields["dtype"] not in DTYPES:
        raise ValueError(f"it has a tensor of {fields['dtype']!r}, which a device can't hold")
    begin, end = fields["data_offsets"]
    stored = Stored(DTYPES[fields["dtype"]], tuple(fields["shape"]), begin)
    are_sizes = all(type(each) is int and 0 <= each < 1 << 63 for each in (begin, *stored.shape))
    if not are_sizes or end - begin != stored.size_bytes or end > data_bytes:
        raise ValueError("a tensor's shape doesn't match its bytes")
    return stored


def shaped(node: dict[str, Any], stored: torch.Tensor) -> torch.Tensor:
    """The node's tensor, as a view of the one in the file."""
    if "dtype" in node:
        stored = stored.view(nests.dtype_named(node["dtype"])).squeeze(-1)
    if "view" not in node:
        return stored
    dtype, size, stride, offset = node["view"]
    flat = stored.view(-1).view(torch.uint8)
    element = nests.dtype_named(dtype)
    whole = flat[: len(flat) - len(flat) % element.itemsize].view(element)
    if offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) >= len(whole):
        raise ValueError("a view lies outside its tensor")
    return whole.as_strided(size, stride, offset)
