"""`teletensor run`: runs a program written for CUDA on the server in $TELETENSOR_SERVER."""

import argparse
import multiprocessing.spawn
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import teletensor
from teletensor import _cuda


class _PatchOnArrival:
    """A spawned process unpickles this before it imports the program."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (_cuda.patch, ())


def _patch_spawned_processes() -> None:
    describe = multiprocessing.spawn.get_preparation_data
    vars(multiprocessing.spawn)["get_preparation_data"] = lambda name: (
        describe(name) | {"teletensor": _PatchOnArrival()}
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="teletensor run", description=__doc__.partition(": ")[2])
    parser.add_argument(
        "--explain", action="store_true", help="list the lines that wait, at the end"
    )
    parser.add_argument("-m", action="store_true", dest="is_module", help="SCRIPT is a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARG", help="the script's own"
    )
    options = parser.parse_args()
    script = Path(options.script)
    if not (options.is_module or script.exists()):
        parser.error(f"there is no file {options.script!r}; name a script, or a module with -m")
    try:
        teletensor.use_as_cuda()
    except teletensor.Error as error:
        sys.exit(f"teletensor: {error}")
    _patch_spawned_processes()
    if options.explain:
        teletensor.explain()
    sys.argv = sys.argv[sys.argv.index(options.script, 1) :]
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
