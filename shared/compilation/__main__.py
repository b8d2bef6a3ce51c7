"""A server's helper: `python -m compilation toolchain|serve`. See server/compiler/helper.h.

Its standard input is a socket for the messages of server/compiler/message_stream.h. An answer of
one part is the reason for a failure.
"""

import functools
import importlib
import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import BinaryIO

from . import toolchain

_SIZE = struct.Struct("<Q")
_MAX_REASON_CHARS = 600


def _send(output: BinaryIO, parts: Sequence[bytes]) -> None:
    body = b"".join(_SIZE.pack(len(part)) + part for part in parts)
    output.write(_SIZE.pack(len(body)) + body)
    output.flush()


def _receive(source: BinaryIO) -> list[bytes]:
    """It is empty once the other end has closed."""
    head = source.read(_SIZE.size)
    left = _SIZE.unpack(head)[0] if head else 0
    parts = []
    while left > 0:
        parts.append(source.read(_SIZE.unpack(source.read(_SIZE.size))[0]))
        left -= _SIZE.size + len(parts[-1])
    return parts


def _reason(error: Exception) -> str:
    if type(error).__name__ in ("GraphError", "ToolchainError"):  # The first's module needs torch.
        return str(error)
    if isinstance(error, MemoryError):
        return "its compiler ran out of memory; ask for a larger `compile_memory`"
    lines = str(error).strip().splitlines() or [""]
    line = next((each for each in lines if "error: " in each), lines[0])
    return f"its compiler failed with {type(error).__name__}: {line}"


def _attempt(action: Callable[[], list[bytes]]) -> list[bytes]:
    try:
        return action()
    except Exception as error:
        return [_reason(error)[:_MAX_REASON_CHARS].encode(errors="replace")]


@functools.cache
def _checked(kind: str, torch_version: str) -> str:
    return toolchain.check(kind, torch_version)


def _answer(verb: bytes, *parts: bytes) -> list[bytes]:
    description = _checked(parts[0].decode(), parts[1].decode())
    if verb == b"check":
        return [b"", description.encode()]
    compiling = importlib.import_module(".compiling", __package__)
    return list(compiling.compile_graph(parts[2].decode(), parts[3]))


def main() -> None:
    # The programs that it runs must not have the socket.
    source, output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    toolchain.enter()
    if sys.argv[1] == "toolchain":
        _send(output, _attempt(lambda: [*map(os.fsencode, toolchain.folders())]))
        return
    _send(output, [])
    while request := _receive(source):
        _send(output, _attempt(functools.partial(_answer, *request)))


if __name__ == "__main__":
    main()
