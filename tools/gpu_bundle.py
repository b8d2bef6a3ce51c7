"""Packs a folder that builds and tests teletensor on an offline GPU machine.

That machine needs only a C++ compiler, nvcc, Meson, and a Python with PyTorch. The bundle brings
the source, and this environment's builds of the other libraries. Its `run` does the rest.
"""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_BYTES = 60 << 20
MARKER = "lib/pkgconfig/capnp-rpc.pc"
HEADERS = (
    *("capnp", "kj", "uv", "uv.h", "openssl", "zstd.h", "zstd_errors.h", "spdlog", "fmt"),
    *("CLI", "nlohmann", "toml++", "dlpack", "gtest", "seccomp.h", "seccomp-syscalls.h"),
)
PROGRAMS = ("capnp", "capnpc-c++", "pkg-config.bin", "ninja")
LIBRARIES = (
    "capnp-rpc",
    "capnp",
    "kj-async",
    "kj",
    "uv",
    "ssl",
    "crypto",
    "zstd",
    "spdlog",
    "fmt",
    "seccomp",
)
TEST_LIBRARIES = ("gtest", "gtest_main", "stdc++")
PKG_CONFIG = (
    *("capnp-rpc", "capnp", "kj-async", "kj", "libuv", "openssl", "libssl", "libcrypto"),
    *("spdlog", "fmt", "CLI11", "nlohmann_json", "gtest", "gtest_main", "libseccomp", "libzstd"),
)
# Used only where that Python lacks its own. psutil's extension fits any CPython 3.
PYTHON_PACKAGES = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "psutil")
PYTHON_MODULES = ("py.py", "pytest_timeout.py")


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", "tests"))
    else:
        shutil.copy(source, target)


def pack_source(target: Path) -> None:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            copy(ROOT / name, target / name)


def dynamic_entries(binary: Path, tag: str) -> list[str]:
    readelf = next(Path(sys.prefix, "bin").glob("*-readelf"))
    listing = subprocess.run([readelf, "-d", binary], check=True, capture_output=True, text=True)
    return re.findall(rf"\({tag}\).*\[(.*)\]", listing.stdout)


def pack_binary(source: Path, target: Path, libraries: Path) -> None:
    """Copies a program or library, and whatever of this environment it loads."""
    if target.exists():
        return
    copy(source, target)
    strip = next(Path(sys.prefix, "bin").glob("*-strip"))
    subprocess.run([strip, "--strip-unneeded", target], check=True)
    for name in dynamic_entries(source, "NEEDED"):
        if (needed := Path(sys.prefix, "lib", name)).exists():
            pack_binary(needed, libraries / name, libraries)


def pack_dependencies(target: Path) -> None:
    prefix = Path(sys.prefix)
    libraries = target / "lib"
    for name in HEADERS:
        copy(prefix / "include" / name, target / "include" / name)
    for name in PROGRAMS:
        pack_binary(prefix / "bin" / name, target / "bin" / name.removesuffix(".bin"), libraries)
    for name in LIBRARIES + TEST_LIBRARIES:
        library = prefix / "lib" / f"lib{name}.so"
        (soname,) = dynamic_entries(library, "SONAME")
        pack_binary(library, libraries / soname, libraries)
        (libraries / library.name).symlink_to(soname)
    (libraries / "pkgconfig").mkdir()
    for name in PKG_CONFIG:
        text = next(prefix.glob(f"*/pkgconfig/{name}.pc")).read_text()
        text = text.replace(str(prefix), "${pcfiledir}/../..")
        (libraries / "pkgconfig" / f"{name}.pc").write_text(text)
    packages = Path(str(importlib.metadata.distribution("pytest").locate_file("")))
    for name in PYTHON_PACKAGES + PYTHON_MODULES:
        copy(packages / name, target / "python" / name)


def report_size(folder: Path, remedy: str) -> int:
    """Says what to do with a packed folder, and returns 1 if it is too large to carry."""
    size = sum(path.lstat().st_size for path in folder.rglob("*"))
    print(f"{folder}: {size / 2**20:.1f} MiB. Copy it to the GPU machine, and start its `run`.")
    if size >= MAX_BYTES:
        print(f"That is over the limit of {MAX_BYTES >> 20} MiB; {remedy}")
    return int(size >= MAX_BYTES)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev gpu-bundle", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist/gpu-bundle")
    bundle = parser.parse_args().folder.resolve()
    if (bundle / "deps" / MARKER).exists():
        shutil.rmtree(bundle)
    elif bundle.exists() and (bundle.is_file() or any(bundle.iterdir())):
        parser.error(f"{bundle} holds something other than an earlier bundle; name a new folder")
    pack_source(bundle / "source")
    pack_dependencies(bundle / "deps")
    copy(ROOT / "tools/gpu_bundle_run.sh", bundle / "run")
    return report_size(bundle, "are there large files in the checkout?")


if __name__ == "__main__":
    sys.exit(main())
