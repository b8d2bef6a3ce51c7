"""cibuildwheel's steps before and after a build; see pyproject.toml."""

import os
import platform
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import build_wheel
import wheel_inputs
from wheel_inputs import PYTHONS, TORCHES

FOLDER = Path("/tmp/teletensor-release")
MICROMAMBA = "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba"


def find_installer() -> str:
    if found := shutil.which("micromamba"):
        return found
    machine = platform.machine().replace("x86_64", "64")
    with urllib.request.urlopen(f"{MICROMAMBA}-linux-{machine}", timeout=300) as response:
        (FOLDER / "micromamba").write_bytes(response.read())
    (FOLDER / "micromamba").chmod(0o755)
    return str(FOLDER / "micromamba")


def for_linux(installer: str) -> dict[str, str]:
    prefix = wheel_inputs.environment(installer, PYTHONS[0], TORCHES[0])
    (FOLDER / "environment").symlink_to(prefix)
    versions = build_wheel.gather_versions(installer, list(TORCHES), list(PYTHONS))
    return build_wheel.variables_for(prefix) | versions | {"CXX": f"{prefix}/bin/g++"}


def for_macos(installer: str) -> dict[str, str]:
    brew = subprocess.check_output(["brew", "--prefix"], text=True).strip()
    pythons = [str(wheel_inputs.other_python(installer, version)) for version in PYTHONS[1:]]
    torches = [str(wheel_inputs.other_torch(version)) for version in TORCHES]
    return {
        "TELETENSOR_WHEEL_TORCHES": ",".join(torches),
        "TELETENSOR_WHEEL_PYTHONS": ",".join(["", *pythons]),
        "PKG_CONFIG_PATH": f"{brew}/lib/pkgconfig:{brew}/opt/openssl@3/lib/pkgconfig",
        **{"CXX": "c++", "CPPFLAGS": f"-I{brew}/include", "LDFLAGS": f"-L{brew}/lib"},
    }


def main() -> None:
    os.environ.setdefault("TELETENSOR_DEV_CACHE", str(FOLDER / "cache"))
    if sys.argv[1] == "repair":
        build_wheel.repair((FOLDER / "environment").resolve(), *map(Path, sys.argv[2:4]))
        return
    FOLDER.mkdir()
    prepare = for_macos if sys.platform == "darwin" else for_linux
    for name, value in prepare(find_installer()).items():
        (FOLDER / name).write_text(value)


if __name__ == "__main__":
    main()
