"""The build backend: meson-python's, and then each wheel is tied to the torch it was built for.

PyTorch's C++ interface changes with each minor version, and meson-python's dependencies are fixed
before the build.
"""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mesonpy

build_sdist = mesonpy.build_sdist
get_requires_for_build_sdist = mesonpy.get_requires_for_build_sdist
get_requires_for_build_wheel = mesonpy.get_requires_for_build_wheel


def run_wheel(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *words], check=True)


def tie_to_torch(tree: Path, torch: str) -> None:
    (folder,) = tree.glob("*.dist-info")
    text = (folder / "METADATA").read_text(encoding="utf-8")
    for pattern, replacement in (
        (r"^Version: .*", rf"\g<0>+torch{torch}"),
        (r"^Requires-Dist: torch\b.*", f"Requires-Dist: torch=={torch}.*"),
    ):
        text = re.sub(pattern, replacement, text, count=1, flags=re.MULTILINE)
    (folder / "METADATA").write_text(text, encoding="utf-8")
    folder.rename(folder.with_stem(f"{folder.stem}+torch{torch}"))


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        plain = scratch / mesonpy.build_wheel(name, config_settings, metadata_directory)
        run_wheel("unpack", plain, "--dest", scratch / "unpacked")
        plain.unlink()
        (tree,) = (scratch / "unpacked").iterdir()
        tie_to_torch(tree, ".".join(importlib.metadata.version("torch").split(".")[:2]))
        run_wheel("pack", tree, "--dest-dir", scratch)
        (tied,) = scratch.glob("*.whl")
        Path(wheel_directory, tied.name).write_bytes(tied.read_bytes())
        return tied.name
