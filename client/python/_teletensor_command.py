"""Starts the `teletensor` program that a wheel holds.

It is outside the package, since importing that imports torch, which takes seconds.
"""

import importlib.metadata
import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path

_PACKAGE = Path(__file__).with_name("teletensor")


def _set_path(variable: str, *folders: object) -> None:
    os.environ[variable] = ":".join(str(folder) for folder in folders if folder)


def _prepare_torch() -> None:
    """The server loads torch's libraries, and the plugin that was built for that version."""
    torch = importlib.util.find_spec("torch")
    version = importlib.metadata.version("torch") if torch else None
    try:
        build = runpy.run_path(str(_PACKAGE / "_build.py"))["find_build_for"](version)
    except ImportError as error:
        sys.exit(f"teletensor: {error}")
    _set_path("TELETENSOR_PLUGIN_PATH", os.environ.get("TELETENSOR_PLUGIN_PATH"), build)
    os.environ["TELETENSOR_TORCH_VERSION"] = str(version)  # Its compiler must have the same.
    folder = Path(str(torch and torch.origin)).parent
    if folder.parent != _PACKAGE.parent:
        folders = [folder / "lib", *folder.parent.glob("nvidia/*/lib")]
        _set_path("LD_LIBRARY_PATH", *folders, os.environ.get("LD_LIBRARY_PATH"))


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["run"]:
        os.execv(sys.executable, [sys.executable, "-P", "-m", "teletensor._run", *words[1:]])
    has_link = any("teletensor://" in word for word in words)
    if words[:1] == ["serve"] or (words[:1] == ["doctor"] and not has_link):
        _prepare_torch()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)
    os.execv(_PACKAGE / "bin/teletensor", ["teletensor", *words])


if __name__ == "__main__":
    main()
