"""Installs the C++ library, its backends and a server without PyTorch, with all that they need.

They are built as a wheel is, so a program needs only GCC 12 or later, and nothing of ./dev.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import build_wheel
import wheel_inputs
from wheel_inputs import ROOT, run

BUILD = ROOT / "build-wheel/library"
LEFT_OUT = (*build_wheel.LEFT_OUT, "libstdc++*", "libgcc_s*")


def bundle(stage: Path, environment: Path) -> None:
    """The copies get names of their own, so that a program's other libraries don't take them."""
    patchelf, private = environment / "bin/patchelf", stage / "lib/teletensor"
    own = [
        path for path in (stage / "bin/teletensor", *stage.rglob("*.so*")) if not path.is_symlink()
    ]
    listing = subprocess.check_output(
        ["ldd", *own], env={"LD_LIBRARY_PATH": f"{environment}/lib"}, text=True
    )
    copies = {}
    for name, source in dict(
        re.findall(rf"(\S+) => ({re.escape(str(environment))}.*) \(", listing)
    ).items():
        if not any(fnmatch(name, pattern) for pattern in LEFT_OUT):
            copies[name] = Path(shutil.copyfile(source, private / f"bundled-{name}"))
            run(patchelf, "--set-soname", copies[name].name, copies[name])
    renames = [
        word for name, copy in copies.items() for word in ("--replace-needed", name, copy.name)
    ]
    for path in (*own, *copies.values()):
        run(patchelf, *renames, path)
        run(patchelf, "--set-rpath", f"$ORIGIN/{os.path.relpath(private, path.parent)}", path)
    licences = shutil.copytree(environment / "licences", stage / "share/licenses/teletensor")
    shutil.copy(ROOT / "LICENSE", licences)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev install", description=__doc__)
    parser.add_argument("--installer", required=True, help=argparse.SUPPRESS)
    parser.add_argument("prefix", type=Path, metavar="FOLDER", help="such as ~/.local")
    parser.add_argument(
        "--architectures",
        type=build_wheel.architectures,
        metavar="LIST",
        help="add the cuda backend for those GPUs, such as 86,90",
    )
    options = parser.parse_args()
    prefix = options.prefix.expanduser().resolve()
    environment = wheel_inputs.environment(
        options.installer, wheel_inputs.PYTHONS[0], wheel_inputs.TORCHES[0]
    )
    variables = os.environ | build_wheel.variables_for(environment)
    flags = build_wheel.meson_options(has_server=True, has_cuda=bool(options.architectures))
    flags += [f"-Dgpu_architectures={options.architectures}"] if options.architectures else []
    flags += ["-Dlibtorch=disabled", "-Dtests=disabled", "-Doptimization=2", "--libdir=lib"]
    meson = environment / "bin/meson"
    run(
        meson,
        "setup",
        "--reconfigure",
        *flags,
        f"--prefix={prefix}",
        BUILD,
        ROOT,
        variables=variables,
    )
    with tempfile.TemporaryDirectory() as scratch:
        run(meson, "compile", "-C", BUILD, f"-j{os.cpu_count()}", variables=variables)
        run(meson, "install", "-C", BUILD, "--quiet", f"--destdir={scratch}", variables=variables)
        stage = Path(scratch, prefix.relative_to("/"))
        bundle(stage, environment)
        # pip's command does all that this one does, and serves PyTorch's clients too.
        if (command := prefix / "bin/teletensor").exists() and command.read_bytes()[:2] == b"#!":
            (stage / "bin/teletensor").unlink()
        for path in stage.rglob("*"):
            if path.is_symlink() or path.is_file():
                (target := prefix / path.relative_to(stage)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                target.unlink(missing_ok=True)  # A program that is running keeps the old file.
                shutil.copy(path, target, follow_symlinks=False)
    print(prefix)


if __name__ == "__main__":
    main()
