"""A keeper's helper, which reads a model from a hub: `pulling.py folders|pull`. See pull.h.

Its standard input is a socket for the messages of server/compiler/message_stream.h. A message of
one part is the reason for a failure. For a pull it gets the hub, the repository, the revision and
the token, and sends these:

    commit  COMMIT        and then waits to be told to go on
    sizes   HEADER BODY   of the entry, as in shared/store/format.h
    body    BYTES         as often as it takes
    end     (empty)       once every shard has matched its digest
    busy    (empty)       at any time
"""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.util
import io
import json
import os
import re
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

_SIZE = struct.Struct("<Q")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000
_MAX_SHARDS = 1024
_PIECE_BYTES = 1 << 20


class PullError(Exception):
    """Says what is wrong with the repository, and the remedy."""


class _EnoughError(Exception):
    """Ends a download early."""


def _send(*parts: bytes) -> None:
    body = b"".join(_SIZE.pack(len(part)) + part for part in parts)
    with open(0, "wb", closefd=False) as output:
        output.write(_SIZE.pack(len(body)) + body)


def _receive() -> list[str]:
    (left,) = _SIZE.unpack(sys.stdin.buffer.read(_SIZE.size))
    parts = []
    while left > 0:
        parts.append(sys.stdin.buffer.read(_SIZE.unpack(sys.stdin.buffer.read(_SIZE.size))[0]))
        left -= _SIZE.size + len(parts[-1])
    return [part.decode() for part in parts]


class _Sink(io.RawIOBase):
    """A download's target. If the hub starts again from the top, it drops what it has had."""

    def __init__(self, consume: Callable[[bytes], None]) -> None:
        self._consume = consume
        self._position = self._consumed = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset
        return offset

    def truncate(self, size: int | None = None, /) -> int:
        return self._position

    def write(self, data: Any, /) -> int:
        fresh = data[self._consumed - self._position :]
        self._position += len(data)
        self._consumed += len(fresh)
        self._consume(fresh)
        return len(data)


@dataclasses.dataclass
class _File:
    name: str
    url: str
    size: int
    etag: str


class _Repository:
    def __init__(self, hub: str, name: str, revision: str, token: str) -> None:
        self._library = importlib.import_module("huggingface_hub")
        self._errors = importlib.import_module("huggingface_hub.errors")
        self._downloads = importlib.import_module("huggingface_hub.file_download")
        self._downloads.constants.DOWNLOAD_CHUNK_SIZE = _PIECE_BYTES  # A slow hub shows progress.
        self._hub, self._name, self._token = hub, name, token or False
        self.revision = revision

    def find(self, name: str) -> _File | None:
        """The first file that is found pins the revision to its commit."""
        url = self._library.hf_hub_url(self._name, name, revision=self.revision, endpoint=self._hub)
        try:
            found = self._library.get_hf_file_metadata(url, token=self._token, endpoint=self._hub)
        except self._errors.EntryNotFoundError:
            return None
        if not re.fullmatch("[0-9a-f]{40}", found.commit_hash or "") or found.size is None:
            raise PullError("it doesn't answer as a hub does; tell the server's operator")
        self.revision = found.commit_hash
        _send(b"busy", b"")
        url = self._library.hf_hub_url(self._name, name, revision=self.revision, endpoint=self._hub)
        return _File(name, url, found.size, found.etag or "")

    def download(self, file: _File, consume: Callable[[bytes], None]) -> None:
        headers = self._downloads.build_hf_headers(token=self._token)
        self._downloads.http_get(file.url, _Sink(consume), headers=headers, expected_size=file.size)

    def read_start(self, file: _File, wanted: Callable[[bytearray], int]) -> bytes:
        data = bytearray()

        def keep(piece: bytes) -> None:
            data.extend(piece)
            _send(b"busy", b"")
            if wanted(data) > _MAX_HEADER_BYTES:
                raise PullError(f"its {file.name} is not what that name says")
            if len(data) >= wanted(data):
                raise _EnoughError

        with contextlib.suppress(_EnoughError):
            self.download(file, keep)
        return bytes(data[: wanted(data)])


@contextlib.contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise PullError(f"its {what} is malformed") from None


def _find_shards(repository: _Repository, first: _File) -> list[_File]:
    if first.name == _SINGLE:
        return [first]
    text = repository.read_start(first, lambda _: first.size)
    with _parsing(_INDEX):
        names = sorted(set(map(str, json.loads(text)["weight_map"].values())))
    if len(names) > _MAX_SHARDS or not all(re.fullmatch(r"\w[\w.+-]*", name) for name in names):
        raise PullError(f"its {_INDEX} lists over {_MAX_SHARDS} shards, or some in other folders")
    shards = [shard for shard in map(repository.find, names) if shard]
    if len(shards) < len(names):
        raise PullError(f"it lacks a shard that its {_INDEX} lists")
    return shards


def _header_end(start: bytearray) -> int:
    return _SIZE.size + int.from_bytes(start[: _SIZE.size], "little")


def _join_headers(shards: list[_File], starts: list[bytes]) -> tuple[bytes, int]:
    """The header's part of the body, and the size of all the tensors."""
    tensors: dict[str, Any] = {}
    total = 0
    for shard, start in zip(shards, starts, strict=True):
        header = json.loads(start[_SIZE.size :])
        header.pop("__metadata__", None)
        end = total
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            tensor["data_offsets"] = [total + offset for offset in tensor["data_offsets"]]
            if name in tensors or tensor["data_offsets"][0] != end:
                raise PullError(f"its {shard.name} has a tensor twice, or has gaps")
            tensors[name], end = tensor, tensor["data_offsets"][1]
        total += shard.size - len(start)
        if end != total:
            raise PullError(f"its {shard.name} is not as long as its header says")
    members = "".join(f",{json.dumps(name)}:{json.dumps(each)}" for name, each in tensors.items())
    text = f'","format":"pt"}}{members}}}'.encode()
    return text + b" " * (-len(text) % 8), total


def _send_body(data: bytes) -> None:
    for start in range(0, len(data), _PIECE_BYTES):
        _send(b"body", data[start : start + _PIECE_BYTES])


def _stream(repository: _Repository, shard: _File, skipped: int) -> None:
    """A large file's etag is its SHA-256."""
    digest = hashlib.sha256()

    def forward(piece: bytes) -> None:
        nonlocal skipped
        digest.update(piece)
        _send_body(piece[skipped:])
        skipped = max(skipped - len(piece), 0)

    repository.download(shard, forward)
    if re.fullmatch("[0-9a-f]{64}", shard.etag) and shard.etag != digest.hexdigest():
        raise PullError(f"its {shard.name} came damaged; try again")


def _pull(hub: str, name: str, revision: str, token: str) -> None:
    repository = _Repository(hub, name, revision, token)
    first = repository.find(_SINGLE) or repository.find(_INDEX)
    if first is None:
        raise PullError(f"it has no {_SINGLE} or {_INDEX}; load it yourself, and save it once")
    _send(b"commit", repository.revision.encode())
    _receive()
    shards = _find_shards(repository, first)
    starts = [repository.read_start(shard, _header_end) for shard in shards]
    with _parsing("safetensors file"):
        header, data_bytes = _join_headers(shards, starts)
    _send(b"sizes", b"%d" % len(header), b"%d" % (len(header) + data_bytes))
    _send_body(header)
    for shard, start in zip(shards, starts, strict=True):
        _stream(repository, shard, len(start))
    _send(b"end", b"")


def _reason(error: Exception, hub: str, token: str) -> str:
    kinds = [kind.__name__ for kind in type(error).__mro__]
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, PullError):
        return f"at {hub}, {error}"
    if "RevisionNotFoundError" in kinds:
        return f"the hub at {hub} has no such revision of it"
    if "RepositoryNotFoundError" in kinds or status in (401, 403):
        remedy = "see that your token may read it" if token else "pass a token for a gated one"
        return f"the hub at {hub} has no such model, or refuses it; check its name, and {remedy}"
    if status is not None:
        return f"the hub at {hub} answers with status {status}; try again later"
    detail = f"{kinds[0]}: {error}".partition("\n")[0]
    detail = detail.replace(token, "TOKEN") if token else detail
    return f"the server can't get it from the hub at {hub} ({detail}); try again later"


def main() -> None:
    if sys.argv[1] == "folders":
        if importlib.util.find_spec("huggingface_hub"):
            _send(*map(os.fsencode, [sys.prefix, sys.base_prefix, *filter(None, sys.path)]))
        else:
            _send(os.fsencode(f"{sys.executable} lacks it; have it installed there"))
        return
    for switch in ("IMPLICIT_TOKEN", "PROGRESS_BARS", "TELEMETRY", "XET"):
        os.environ[f"HF_HUB_DISABLE_{switch}"] = "1"
    os.environ["HF_HOME"] = os.devnull  # The operator's own login is not for the users.
    hub, name, revision, token = _receive()
    try:
        _pull(hub, name, revision, token)
    except Exception as error:
        _send(_reason(error, hub, token).encode(errors="replace"))


if __name__ == "__main__":
    main()
