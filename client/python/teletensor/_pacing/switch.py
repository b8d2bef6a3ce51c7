"""Decides whether a library's loop may be changed at all."""

import sys
import threading

# The changes rest on the private code of these minor versions. Before you add one, read how that
# code has changed, and run tests/packages/test_transformers.py with it.
_KNOWN_VERSIONS = {
    "transformers": tuple(f"5.{minor}" for minor in range(17, 28)),
    "lightning": ("2.6",),
    "pytorch_lightning": ("2.6",),
}

_on = threading.Event()


def turn(*, on: bool) -> None:
    """For TELETENSOR_PACING."""
    if on:
        _on.set()
    else:
        _on.clear()


def is_on() -> bool:
    return _on.is_set()


def knows(module: str) -> bool:
    """Whether the library of that imported module has a version that has been checked."""
    library = module.partition(".")[0]
    version = str(getattr(sys.modules[library], "__version__", ""))
    return ".".join(version.split(".")[:2]) in _KNOWN_VERSIONS[library]
