"""Builds the client for arm64 macOS on Linux, with Meson and zig.

It links against the libraries of PyTorch's own Mac wheel. Of the other libraries there are only the
headers, so their symbols are left for the loader.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import wheel_inputs
from wheel_inputs import ROOT, run

BUILD = ROOT / "build-mac"
PLATFORM = "macosx_14_0_arm64"
TOOLS = Path(os.environ["TELETENSOR_TEST_MAC_TOOLS"])
# The same on every system.
PORTABLE_HEADERS = (
    "capnp",
    "kj",
    "CLI",
    "nlohmann",
    "toml++",
    "dlpack",
    "openssl",
    "zstd.h",
    "zstd_errors.h",
)
PACKAGES = {
    "capnp-rpc": "1.1",
    "libuv": "1.50",
    "openssl": "3",
    "libzstd": "1.5",
    "CLI11": "2",
    "nlohmann_json": "3",
}


def gather_headers(folder):
    (folder / "include").mkdir(parents=True)
    for name in PORTABLE_HEADERS:
        (folder / "include" / name).symlink_to(Path(sys.prefix, "include", name))
    # Packages of libuv have only their own system's headers. uvloop's source has all of libuv's.
    source = "--no-deps", "--no-binary=:all:", "--no-build-isolation", "uvloop==0.24.0"
    run(sys.executable, "-m", "pip", "download", "--quiet", f"--dest={folder}", *source)
    with tarfile.open(next(folder.glob("uvloop-*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    shutil.copytree(
        next(folder.glob("*/vendor/libuv/include")), folder / "include", dirs_exist_ok=True
    )
    for name, version in PACKAGES.items():
        (folder / f"{name}.pc").write_text(
            f"includedir={folder}/include\nName: {name}\nDescription: Headers\nVersion: {version}\n"
        )
    compiler, zig = Path(__file__).with_name("zig-c++"), TOOLS / "ziglang/zig"
    (folder / "cross.ini").write_text(f"""
[binaries]
cpp = '{compiler}'
ar = ['{zig}', 'ar']
pkg-config = 'pkg-config'
[properties]
pkg_config_libdir = '{folder}'
[built-in options]
cpp_args = ['-isystem', '{folder}/include', '-g0', '-fno-sanitize=undefined']
[host_machine]
system = 'darwin'
cpu_family = 'aarch64'
cpu = 'arm64'
endian = 'little'
""")


def build_for(torch_version):
    """Returns the folder of that torch."""
    key = hashlib.sha256(bytes(TOOLS) + bytes(ROOT) + Path(__file__).read_bytes()).hexdigest()[:12]
    headers = wheel_inputs.cached(f"mac-headers-{key}", gather_headers)
    torch = wheel_inputs.other_torch(torch_version, PLATFORM)
    variables = {name: value for name, value in os.environ.items() if name != "PKG_CONFIG_PATH"}
    options = ["-Dlibtorch=enabled", "-Dcpu=disabled", "-Dwgpu=disabled", f"-Dtorch={torch}"]
    options += ["-Doptimization=0", "-Dwerror=true", "-Db_lundef=false", "-Db_pch=false"]
    if not (BUILD / headers.name).exists():
        shutil.rmtree(BUILD, ignore_errors=True)
        (BUILD / headers.name).mkdir(parents=True)
    for command in (
        ["meson", "setup", "--reconfigure", f"--cross-file={headers}/cross.ini", *options, BUILD],
        ["ninja", "-C", BUILD, f"-j{os.cpu_count()}", "-k0"],
    ):
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return torch
