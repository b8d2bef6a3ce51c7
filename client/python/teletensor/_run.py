"""`teletensor run`: runs a program written for CUDA on a server."""

import argparse
import os
import re
import runpy
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import teletensor
from teletensor import _C


def _cover_child_processes() -> None:
    startup = str(Path(__file__).with_name("_startup"))
    others = [each for each in os.environ.get("PYTHONPATH", "").split(":") if each]
    os.environ["PYTHONPATH"] = ":".join(dict.fromkeys([startup, *others]))


def _command_for(name: str) -> list[str] | None:
    """None for a Python script, and nothing if there is no such program."""
    path = Path(name)
    if not path.is_file() or path.suffix == ".py":
        found = shutil.which(name) if path.suffix != ".py" else None
        return [found] if found else None if path.exists() else []
    with path.open("rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!"):
        interpreter = os.fsdecode(first_line[2:]).split()
        return None if b"python" in first_line else [*interpreter, name]
    if path.suffix in (".sh", ".bash"):
        return ["bash", name]
    return [str(path.absolute())] if b"\0" in first_line and os.access(path, os.X_OK) else None


def _become(command: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)
    _C.end_sessions(False)  # It has shown that the link works.
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"teletensor: can't start {command[0]!r}: {error.strerror}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A link in the wrong place would be quoted."""
        super().error(re.sub(r"[0-9a-fA-F]{16,}(?=@|%40)", "TOKEN", message))


def main() -> None:
    parser = _Parser(prog="teletensor run", description=__doc__.partition(": ")[2])
    parser.add_argument(
        "--server",
        metavar="NAME",
        help="a saved server's name, or a link [$TELETENSOR_SERVER, or the only one that is saved]",
    )
    parser.add_argument(
        "--explain", action="store_true", help="list the lines that wait, at the end"
    )
    parser.add_argument("-m", action="store_true", dest="is_module", help="SCRIPT is a module")
    parser.add_argument("script", metavar="SCRIPT", help="a Python script, or any command")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARG", help="the script's own"
    )
    options = parser.parse_args()
    script = Path(options.script)
    command = None if options.is_module else _command_for(options.script)
    if command == []:
        parser.error(
            f"there is no file or command {options.script!r}; name a script, a command, or a "
            "module with -m"
        )
    if command and options.explain:
        parser.error("--explain needs a Python script, or a module with -m")
    if options.server is not None:
        os.environ["TELETENSOR_SERVER"] = options.server  # For the program's children too.
    try:
        teletensor.use_as_cuda(options.server)
    except teletensor.Error as error:
        sys.exit(f"teletensor: {error}")
    _cover_child_processes()
    # argparse drops a "--" that comes first among the script's arguments.
    count = len(options.arguments) + 1
    sys.argv = sys.argv[-count if sys.argv[-count] == options.script else -count - 1 :]
    if command:
        _become([*command, *sys.argv[1:]])
    if options.explain:
        teletensor.explain()
    sys.path.insert(0, str(Path.cwd() if options.is_module else script.resolve().parent))
    try:
        if options.is_module:
            runpy.run_module(options.script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(options.script, run_name="__main__")
    except Exception as error:
        # As Python would show it, with none of the frames above the program's.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        sys.last_value = error
        sys.exit(1)


if __name__ == "__main__":
    main()
