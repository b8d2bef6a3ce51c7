"""TorchScript's files name devices, and PyTorch reads and writes them in C++.

So the names are changed in the file's bytes: to `remote` on the way in, and to `cuda` on the way
out, so that the file opens on a real GPU.
"""

import functools
import io
import os
import pickletools
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch

from teletensor._cuda.arguments import renamed, require_connection


def _rename_in_pickle(data: bytes, old: str, new: str) -> bytes:
    """A storage's place has an index. A device follows the name of its class."""
    pieces, done, previous = [], 0, ""
    for opcode, argument, position in pickletools.genops(data):
        if opcode.name.endswith("PUT") or position is None:
            continue
        pattern = rf"{old}(:\d+)?" if previous == "torch device" else rf"{old}:\d+"
        if opcode.name == "BINUNICODE" and re.fullmatch(pattern, str(argument)):
            name = str(argument).replace(old, new).encode()
            pieces += [data[done:position], b"X", struct.pack("<I", len(name)), name]
            done = position + 5 + len(str(argument))
        previous = str(argument)
    return b"".join([*pieces, data[done:]])


def _rename_devices(archive: bytes, old: str, new: str) -> bytes:
    if not zipfile.is_zipfile(io.BytesIO(archive)):
        return archive  # PyTorch says what it is.
    in_code = re.compile(rf'(?<=torch\.device\("){old}(?=(:\d+)?"\))'.encode())
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(result, "w") as target:
        for entry in source.infolist():
            data, name = source.read(entry), entry.filename.partition("/")[2]
            if name in ("data.pkl", "constants.pkl"):
                data = _rename_in_pickle(data, old, new)
            elif name.startswith("code/") and name.endswith(".py"):
                data = in_code.sub(new.encode(), data)
            target.writestr(entry.filename, data, entry.compress_type)
    return result.getvalue()


def _patch_loading() -> None:
    load = torch.jit.load

    @functools.wraps(load)
    def load_anywhere(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, str | os.PathLike)
        if is_path and not Path(f).is_file():
            return load(f, map_location, *args, **kwargs)
        require_connection()
        archive = _rename_devices(Path(f).read_bytes() if is_path else f.read(), "cuda", "remote")
        return load(io.BytesIO(archive), renamed(map_location), *args, **kwargs)

    vars(torch.jit)["load"] = load_anywhere


def _patch_saving(kind: Any) -> None:
    write = kind.save_to_buffer

    def save_to_buffer(self: Any, *args: Any, **kwargs: Any) -> bytes:
        return _rename_devices(write(self, *args, **kwargs), "remote", "cuda")

    def save(self: Any, f: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        Path(f).write_bytes(save_to_buffer(self, *args, **kwargs))

    kind.save, kind.save_to_buffer = save, save_to_buffer


def patch() -> None:
    if not hasattr(torch.jit, "load"):  # PyTorch 2.16 has no such files.
        return
    _patch_loading()
    for kind in (torch.jit._script.RecursiveScriptModule, torch.jit.ScriptFunction):
        _patch_saving(kind)
