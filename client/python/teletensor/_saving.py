"""Keeps `torch.save` from destroying the file that it replaces.

Saving remote tensors reads them over a link that may be lost meanwhile, so the new file takes the
old one's place only once it is whole.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from teletensor import _C


def _can_replace(path: Path) -> bool:
    """Renaming would not write through another hard link, nor heed a file's being read-only."""
    is_plain = path.is_file() and path.stat().st_nlink == 1
    return is_plain and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def install() -> None:
    open_writer = torch.serialization._open_zipfile_writer

    @contextlib.contextmanager
    def open_safely(target: Any) -> Iterator[Any]:
        _C.raise_pending_failure()
        if not isinstance(target, str) or not _can_replace(path := Path(target).resolve()):
            with open_writer(target) as writer:
                yield writer
            return
        # The file's own name goes into the archive, so the new one has the same.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
            new = Path(folder, Path(target).name)
            with open_writer(str(new)) as writer:
                yield writer
            shutil.copymode(path, new)
            new.replace(path)

    vars(torch.serialization)["_open_zipfile_writer"] = open_safely
    _C.guard_files()
