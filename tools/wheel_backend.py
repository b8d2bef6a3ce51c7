"""The build backend: meson-python's, for a wheel that may fit several versions of torch and Python.

PyTorch's C++ interface changes with each minor version, and its bindings with each Python. So the
parts that touch those are built again for each, in the same build folder, and added to the wheel.
These settings are ours, and come from `--config-settings` or from $TELETENSOR_WHEEL_NAME and so on:

    torches    folders of the package torch, with commas between them
    pythons    Python programs, with commas between them
    name       the distribution's name
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mesonpy

build_sdist = mesonpy.build_sdist
get_requires_for_build_sdist = mesonpy.get_requires_for_build_sdist
get_requires_for_build_wheel = mesonpy.get_requires_for_build_wheel


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def run_wheel(*words: str | Path) -> None:
    run(sys.executable, "-m", "wheel", *words)


def add_build(tree: Path, build: Path, options: list[str], compile_args: list[str]) -> None:
    run("meson", "configure", build, *options)
    run("ninja", "-C", build, *compile_args)
    with tempfile.TemporaryDirectory() as staged:
        run("meson", "install", "-C", build, "--no-rebuild", "--tags=torch", f"--destdir={staged}")
        for folder in Path(staged).rglob("teletensor/torch*_*"):
            shutil.copytree(folder, tree / "teletensor" / folder.name, dirs_exist_ok=True)


def rename(tree: Path, name: str) -> None:
    (folder,) = tree.glob("*.dist-info")
    text = (folder / "METADATA").read_text(encoding="utf-8")
    text = re.sub(r"^Name: .*", f"Name: {name}", text, count=1, flags=re.MULTILINE)
    (folder / "METADATA").write_text(text, encoding="utf-8")
    folder.rename(folder.with_name(folder.name.replace("teletensor", name.replace("-", "_"), 1)))


def python_tags(tree: Path) -> str:
    found = {re.findall(r"cpython-(\d+)", path.name)[0] for path in tree.rglob("_C.*.so")}
    return ".".join(f"cp{number}" for number in sorted(found))


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = dict(config_settings or {})
    torches, pythons, name = (
        settings.pop(key, os.environ.get(f"TELETENSOR_WHEEL_{key.upper()}", ""))
        for key in ("torches", "pythons", "name")
    )
    first, *others = (
        [f"-Dtorch={torch}", f"-Dbindings_python={python}"]
        for torch in torches.split(",")
        for python in pythons.split(",")
    )
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        build = Path(settings.setdefault("build-dir", str(scratch / "build")))
        settings["setup-args"] = [*first, *listed(settings.get("setup-args", []))]
        plain = scratch / mesonpy.build_wheel(folder, settings, metadata_directory)
        run_wheel("unpack", plain, "--dest", scratch / "unpacked")
        plain.unlink()
        (tree,) = (scratch / "unpacked").iterdir()
        for options in others:
            add_build(tree, build, options, listed(settings.get("compile-args", [])))
        if name:
            rename(tree, name)
        run_wheel("pack", tree, "--dest-dir", scratch)
        if "," in pythons:
            tags = f"--python-tag={python_tags(tree)}", "--abi-tag=none"
            run_wheel("tags", "--remove", *tags, *scratch.glob("*.whl"))
        (wheel,) = scratch.glob("*.whl")
        shutil.copy(wheel, wheel_directory)
        return wheel.name
