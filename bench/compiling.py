"""`torch.compile` on a server, beside the same on this machine."""

from collections.abc import Iterator

from rows import Row
from sides import Bench


def compiled(_bench: Bench) -> Iterator[Row]:
    yield from ()
