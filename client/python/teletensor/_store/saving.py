"""`save` and `load`, which keep a nest of tensors on the server. entries.py has the format."""

import collections
import contextlib
import dataclasses
import json
from typing import Any

import torch

from teletensor import _C, remote
from teletensor._store import entries, nests

_DTYPE_NAMES = {dtype: name for name, dtype in entries.DTYPES.items()}


@dataclasses.dataclass
class _Leaf:
    tensor: torch.Tensor
    path: nests.Path
    node: dict[str, Any]

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path)).encode(errors="replace").decode() or "tensor"

    @property
    def span(self) -> tuple[int, int]:
        """In bytes of its storage."""
        tensor = self.tensor
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        begin = int(tensor.storage_offset()) * tensor.itemsize
        return begin, begin + ((last + 1) * tensor.itemsize if tensor.numel() else 0)

    @property
    def view(self) -> tuple[Any, ...]:
        tensor = self.tensor
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


class _Plan:
    """Decides which tensors the file has, and fills in the nest's nodes to match."""

    def __init__(self, obj: Any) -> None:
        self._leaves: list[_Leaf] = []
        self._first: dict[int, tuple[Any, _Leaf]] = {}
        self._repeats: list[tuple[_Leaf, _Leaf]] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self.ties: dict[str, str] = {}
        try:
            self.nest = nests.encode(obj, self._add)
        except RecursionError:
            raise ValueError("obj contains itself, or is nested too deeply to save") from None
        self.devices = [leaf.tensor.device for leaf in self._leaves if _is_remote(leaf.tensor)]
        for group in self._overlapping():
            self._place(group)
        for number, (first, repeat) in enumerate(self._repeats):
            first.node.setdefault("same", number)
            repeat.node.update(first.node)
            if "view" not in first.node:
                self.ties[repeat.name] = first.node["tensor"]

    def _add(self, value: Any, path: nests.Path) -> dict[str, Any]:
        node: dict[str, Any] = {"tensor": None}
        if known := self._first.get(id(value)):
            self._repeats.append((known[1], _Leaf(known[1].tensor, path, node)))
            return node
        tensor = _checked(value, path)
        flags = {
            "numpy": nests.is_array(value),
            "parameter": isinstance(value, torch.nn.Parameter),
            "requires_grad": tensor.requires_grad,
        }
        node.update({flag: True for flag, is_set in flags.items() if is_set})
        self._leaves.append(_Leaf(tensor.detach().resolve_conj().resolve_neg(), path, node))
        self._first[id(value)] = value, self._leaves[-1]
        return node

    def _overlapping(self) -> list[list[_Leaf]]:
        """In the order of the nest. Parts of one storage that lie apart are saved apart."""
        by_storage = collections.defaultdict(list)
        for order, leaf in enumerate(self._leaves):
            storage = leaf.tensor.untyped_storage()._cdata
            by_storage[storage if leaf.tensor.numel() else -order].append((order, leaf))
        groups: list[list[tuple[int, _Leaf]]] = []
        for members in by_storage.values():
            end = -1
            for order, leaf in sorted(members, key=lambda member: member[1].span):
                if leaf.span[0] >= end:
                    groups.append([])
                groups[-1].append((order, leaf))
                end = max(end, leaf.span[1])
        return [[leaf for _, leaf in group] for group in sorted(map(sorted, groups))]

    def _place(self, group: list[_Leaf]) -> None:
        first = group[0]
        if self.devices and not _is_remote(first.tensor):
            for leaf in group:
                leaf.node["on_cpu"] = True
        if all(leaf.view == first.view for leaf in group):
            fields = self._store(first.name, first.tensor)
            if not first.tensor.is_contiguous() and _is_dense(first.tensor):
                fields["stride"] = first.tensor.stride()
            for leaf in group:
                leaf.node.update(fields)
            self.ties.update({leaf.name: fields["tensor"] for leaf in group[1:]})
            return
        begin, end = min(leaf.span[0] for leaf in group), max(leaf.span[1] for leaf in group)
        begin -= begin % max(leaf.tensor.itemsize for leaf in group)
        whole = [x for x in group if x.span == (begin, end) and x.tensor.is_contiguous()]
        fields = (
            self._store(whole[0].name, whole[0].tensor)
            if whole
            else self._store(f"{first.name}:shared", _bytes_of(first.tensor)[begin:end])
        )
        for leaf in group:
            tensor, offset = leaf.tensor, (leaf.span[0] - begin) // leaf.tensor.itemsize
            view = [nests.name_of(tensor.dtype), tensor.shape, tensor.stride(), offset]
            leaf.node.update(fields if whole and leaf is whole[0] else {**fields, "view": view})

    def _store(self, key: str, tensor: torch.Tensor) -> dict[str, Any]:
        while key in self.tensors or key == "__metadata__":
            key += "'"
        self.tensors[key] = tensor
        is_known = tensor.dtype in _DTYPE_NAMES
        return {"tensor": key} | ({} if is_known else {"dtype": nests.name_of(tensor.dtype)})


def _is_remote(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "remote"


def _is_dense(tensor: torch.Tensor) -> bool:
    axes = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(axes).is_contiguous()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _checked(value: Any, path: nests.Path) -> torch.Tensor:
    where = nests.describe(path)
    if nests.is_array(value):
        if value.dtype.kind not in "biufc":
            raise TypeError(f"{where} is an array of {value.dtype}; save its tolist() instead")
        is_usable = value.flags.writeable and value.flags.c_contiguous and value.dtype.isnative
        native = value if is_usable else value.astype(value.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(native)
    tensor: torch.Tensor = value
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = type(tensor).__name__
        raise TypeError(f"{where} is a {kind}; save a plain tensor, such as its full_tensor()")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError(f"{where} is not a dense tensor with values; save a dense copy")
    return tensor


def _header(plan: _Plan, keys: list[str]) -> tuple[str, int]:
    nest = json.dumps({"version": entries.NEST_VERSION, "nest": plan.nest}, separators=(",", ":"))
    metadata = {"format": "pt", entries.NEST_KEY: nest, entries.TIES_KEY: json.dumps(plan.ties)}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key in keys:
        tensor = plan.tensors[key]
        is_known = tensor.dtype in _DTYPE_NAMES
        header[key] = {
            "dtype": _DTYPE_NAMES.get(tensor.dtype, "U8"),
            "shape": tensor.shape if is_known else (*tensor.shape, tensor.itemsize),
            "data_offsets": (end, end := end + tensor.numel() * tensor.itemsize),
        }
    return json.dumps(header), end


def save(obj: Any, name: str, device: remote.DeviceLike = None) -> None:
    """Saves a nest of tensors and plain values in the user's store, in place of any of that name.

    It takes the values that they have at this point of the program, and doesn't wait. If it fails,
    the next wait raises that, and the older entry is untouched. The store is that of `device`,
    which defaults to the first remote tensor's, or else to the current one.
    """
    encoded = entries.encode_name(name)
    _C.refuse_capture("a save", "save after a replay")
    with torch.no_grad():
        plan = _Plan(obj)
        index = remote.index_of(plan.devices[0] if device is None and plan.devices else device)
        # The widest dtypes go first, so that every tensor is aligned for those who map the file.
        tensors = plan.tensors
        keys = sorted(tensors, key=lambda key: (-tensors[key].itemsize, _is_remote(tensors[key])))
        with contextlib.closing(_C.Draft(index, encoded, *_header(plan, keys))) as draft:
            for tensor in map(tensors.__getitem__, keys):
                draft.append(_within_reach(tensor, index).contiguous())
            draft.finish()


def _within_reach(tensor: torch.Tensor, index: int) -> torch.Tensor:
    if not _is_remote(tensor):
        return tensor.cpu()
    if _C.share_session(tensor.device.index, index):
        return tensor
    return tensor.to(torch.device("remote", index))


def load(name: str, device: remote.DeviceLike = None, *, server: remote.DeviceLike = None) -> Any:
    """Gives back what `save` took, with its tensors on `device`. Tied tensors are still tied.

    If it had remote tensors, those that were on the CPU, such as an optimizer's count of steps,
    come back there. With `device="cpu"` they all do, from the store of the device `server`.
    """
    to_cpu = isinstance(device, str | torch.device) and torch.device(device).type == "cpu"
    if server is not None and not to_cpu:
        raise ValueError('`server` is for device="cpu"; a remote device loads from its own server')
    entry = entries.Entry(name, remote.index_of(server if to_cpu else device))
    with contextlib.closing(entry.file), torch.no_grad():
        nodes = entry.tensor_nodes()
        local = {x["tensor"] for x in nodes if to_cpu or x.get("on_cpu") or x.get("numpy")}
        strides = {node["tensor"]: node for node in nodes if "stride" in node}
        stored = {}
        for key in sorted(
            {x["tensor"] for x in nodes} - local, key=lambda x: entry.tensors[x].begin
        ):
            stored[key] = _restrided(entry.load(key, entry.device), strides.get(key))
        for key, tensor in entry.download(local).items():
            stored[key] = _restrided(tensor, strides.get(key))
        if not any(entry.tensors[key].size_bytes for key in local):
            remote.synchronize(entry.device)  # A damaged block must raise here.
        objects: dict[int, Any] = {}

        def decode_tensor(node: dict[str, Any]) -> Any:
            made = _finished(node, stored[node["tensor"]])
            return objects.setdefault(node["same"], made) if "same" in node else made

        return nests.decode(entry.nest, decode_tensor)


def _restrided(stored: torch.Tensor, node: dict[str, Any] | None) -> torch.Tensor:
    if node is None:
        return stored
    tensor = entries.shaped(node, stored)
    return tensor.new_empty_strided(tensor.shape, node["stride"]).copy_(tensor)


def _finished(node: dict[str, Any], stored: torch.Tensor) -> Any:
    tensor = (stored if "stride" in node else entries.shaped(node, stored)).detach()
    if node.get("numpy"):
        return tensor.numpy()
    requires_grad = bool(node.get("requires_grad"))
    if node.get("parameter"):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
