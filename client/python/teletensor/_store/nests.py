"""Turns a nest of containers and plain values into JSON, and back. No code is ever named in one.

This is format version 1. None, booleans, integers, finite floats, strings and lists stand for
themselves. Anything else is an object whose first key is its kind, as in {"tuple": [1, 2]}. The
caller gives the objects for tensors and arrays, whose first key is "tensor".
"""

import base64
import collections
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

Path = tuple[Any, ...]

_SEQUENCES: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
    "dict": dict,
}


def describe(path: Path) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def dtype_named(name: str) -> torch.dtype:
    if isinstance(dtype := vars(torch).get(name), torch.dtype):
        return dtype
    raise ValueError(f"this PyTorch has no dtype {name!r}")


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(value: Any, encode_tensor: Callable[[Any, Path], Any], path: Path = ()) -> Any:
    """A subclass of a container or of a plain type comes back as that type."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    if isinstance(value, torch.Tensor) or is_array(value):
        return encode_tensor(value, path)
    if isinstance(value, Mapping):
        kind = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        pairs = [
            [encode(key, encode_tensor, path), encode(each, encode_tensor, (*path, key))]
            for key, each in value.items()
        ]
        # A `state_dict` keeps its modules' versions there.
        metadata = getattr(value, "_metadata", None) if kind == "ordered" else None
        return {kind: pairs} | ({"metadata": encode(metadata, encode_tensor)} if metadata else {})
    if isinstance(value, list | tuple | set | frozenset):
        items = [encode(each, encode_tensor, (*path, i)) for i, each in enumerate(value)]
        kinds = [name for name, kind in _SEQUENCES.items() if isinstance(value, kind)]
        return {kinds[0]: items} if kinds else items
    return _encode_plain(value, path)


def _encode_plain(value: Any, path: Path) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(float(value))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    if isinstance(value, bytes | bytearray):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"dtype": name_of(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    remedy = "its state_dict()" if hasattr(value, "state_dict") else "a dict, a list or a string"
    raise TypeError(
        f"{describe(path)} is a {type(value).__name__}, but the store has no pickle and takes only "
        f"tensors, plain values and containers of them; save {remedy} in its place"
    )


_PLAIN: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda parts: complex(*map(float, parts)),
    "bytes": base64.b64decode,
    "dtype": dtype_named,
    "device": torch.device,
}


def decode(node: Any, decode_tensor: Callable[[dict[str, Any]], Any]) -> Any:
    if isinstance(node, list):
        return [decode(each, decode_tensor) for each in node]
    if not isinstance(node, dict):
        return node
    kind, content = next(iter(node.items()))
    if kind == "tensor":
        return decode_tensor(node)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(content, decode_tensor))
    if kind not in _MAPPINGS:
        return _PLAIN[kind](content)
    mapping = _MAPPINGS[kind](dict(decode(content, decode_tensor)))
    if "metadata" in node:
        mapping._metadata = decode(node["metadata"], decode_tensor)
    return mapping
