"""Fetches what wheels are built with and against, each once, into ./dev's cache."""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The three newest minor versions of torch, and the Pythons from 3.11 on that they are built for.
TORCHES = ("2.14", "2.15", "2.16")
PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.15")

BUILD_TOOLS = ("meson-python>=0.22", "ninja", "wheel", "build", "auditwheel", "numpy")
CUDA_COMPILER = "cuda-toolkit[nvcc,cccl,crt,nvvm]"
# conda-forge's builds need a newer libstdc++ than a wheel may. Intel has none for Arm.
ONEDNN = ("onednn-devel-cpu-gomp==2023.2.0",) if platform.machine() == "x86_64" else ()
# The packages whose code ends up in the wheel.
BUNDLED = (
    *("capnproto", "libuv", "openssl", "zstd", "libseccomp", "spdlog", "fmt"),
    *("cli11", "nlohmann_json", "tomlplusplus", "wgpu-native", "libhwy"),
)


def run(*command: str | Path, variables: dict[str, str] | None = None) -> None:
    if subprocess.run(command, env=variables, stdout=sys.stderr, check=False).returncode != 0:
        sys.exit(f"dev: {Path(command[0]).name} failed; its output is above")


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    folder = Path(os.environ["TELETENSOR_DEV_CACHE"], name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            print(f"dev: creating {folder} (once)", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            (folder / ".complete").touch()
    return folder


def pip_install(python: str | Path, *words: str) -> None:
    quietly = "--quiet", "--root-user-action=ignore"
    run(python, "-m", "pip", "install", *quietly, *words, variables=os.environ | {"PYTHONPATH": ""})


def keep_licences(prefix: Path) -> None:
    for path in (prefix / "conda-meta").glob("*.json"):
        package = json.loads(path.read_text())
        texts = Path(package["extracted_package_dir"], "info/licenses")
        if package["name"] in BUNDLED:
            shutil.copytree(texts, prefix / "licences" / package["name"])
    if ONEDNN:
        shutil.copytree(prefix / "share/doc/onednn", prefix / "licences/onednn")
        shutil.copytree(prefix / "share/licenses/gcc-libs", prefix / "licences/libgomp")


def environment(installer: str, python: str, torch: str) -> Path:
    """The compilers and libraries, with that Python and that torch, which brings NVIDIA's."""
    description = (ROOT / "tools/wheel_environment.yml").read_text() + f"  - python={python}\n"
    if platform.machine() == "aarch64":
        description = description.replace("linux-64", "linux-aarch64")
    packages = (f"torch=={torch}.*", CUDA_COMPILER, *BUILD_TOOLS, *ONEDNN)

    def fill(prefix: Path) -> None:
        (file := prefix.with_suffix(".yml")).write_text(description)
        run(installer, "env", "create", "--quiet", "--yes", "--prefix", prefix, "--file", file)
        pip_install(prefix / "bin/python", *packages)
        keep_licences(prefix)

    key = hashlib.sha256(repr((description, packages)).encode()).hexdigest()[:12]
    return cached(f"wheel-{key}", fill)


def other_torch(version: str, *for_platform: str) -> Path:
    """The package alone. Its headers and its libraries' symbols are the same for each Python."""
    name = "-".join(("torch", version, *for_platform))
    options = [f"--platform={each}" for each in for_platform]

    def fill(folder: Path) -> None:
        alone = "--no-deps", "--no-compile", "--only-binary=:all:", f"--target={folder}"
        pip_install(sys.executable, *alone, *options, f"torch=={version}.*")

    return cached(name, fill) / "torch"


def other_python(installer: str, version: str) -> Path:
    def fill(prefix: Path) -> None:
        words = "--quiet", "--yes", "--prefix", prefix, "--channel=conda-forge"
        run(installer, "create", *words, "--override-channels", f"python={version}")

    return cached(f"python-{version}", fill) / "bin/python3"
