"""Generation and training loops on a distant link."""

from collections.abc import Iterator

from rows import Row
from sides import Bench


def waits(_bench: Bench) -> Iterator[Row]:
    yield from ()
