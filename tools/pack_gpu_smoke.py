"""Packs the GPU smoke test: a wheel for the GPU machine's torch and Python, and the program that
installs and tries it there. That machine needs no compiler and no network."""

import argparse
import shutil
import sys
import tempfile
import zipapp
from pathlib import Path

import build_wheel
import wheel_inputs
from gpu_bundle import report_size


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev gpu-smoke", description=__doc__)
    parser.add_argument("--installer", required=True, help=argparse.SUPPRESS)
    version = build_wheel.minor_version
    parser.add_argument("--torch", type=version, default="2.11", help="[%(default)s]")
    parser.add_argument("--python", type=version, default="3.12", help="[%(default)s]")
    parser.add_argument(
        "--architectures",
        type=build_wheel.architectures,
        default="90",
        metavar="LIST",
        help="the GPUs to compile for, such as 86,90 [%(default)s]",
    )
    parser.add_argument(
        "--into",
        type=Path,
        default=wheel_inputs.ROOT / "dist/gpu-smoke",
        metavar="FOLDER",
        help="[dist/gpu-smoke]",
    )
    options = parser.parse_args()
    folder = options.into.resolve()
    own_files = [*folder.glob("teletensor-*.whl"), *folder.glob("run"), *folder.glob("report.txt")]
    if folder.exists() and (folder.is_file() or set(folder.iterdir()) - set(own_files)):
        parser.error(f"{folder} holds something other than an earlier smoke test; name a new one")

    prefix = wheel_inputs.environment(options.installer, options.python, options.torch)
    flags = [f"-D{feature}=enabled" for feature in ("server", "cuda", "tests")]
    # oneDNN would take most of the size that a smoke test may have.
    flags += ["-Dcpu=disabled"]
    flags += ["-Drocm=disabled", f"-Dgpu_architectures={options.architectures}"]
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build_wheel.build(prefix, flags, Path(scratch))
        for path in own_files:
            path.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel, folder)
    zipapp.create_archive(
        Path(__file__).parent,
        folder / "run",
        interpreter="/usr/bin/env python3",
        main="gpu_smoke.runner:main",
        filter=lambda path: path.parts[0] == "gpu_smoke" and "__pycache__" not in path.parts,
    )
    return report_size(folder, "compile for fewer architectures.")


if __name__ == "__main__":
    sys.exit(main())
