"""Builds a wheel for PyPI's torch that holds every other library it needs, and prints its path."""

import argparse
import fcntl
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD_TOOLS = ("meson-python>=0.22", "ninja", "wheel", "build", "auditwheel", "numpy")
CUDA_COMPILER = "cuda-toolkit[nvcc,cccl,crt,nvvm]"
# torch brings these.
LEFT_OUT = ("libtorch*", "libc10*", "libcublas*", "libcufft*", "libcudnn*", "libnccl*")
# The packages whose code ends up in the wheel.
BUNDLED = (
    *("capnproto", "libuv", "openssl", "zstd", "libseccomp", "spdlog", "fmt"),
    *("cli11", "nlohmann_json", "tomlplusplus", "wgpu-native"),
)


def run(*command: str | Path, variables: dict[str, str] | None = None) -> None:
    if subprocess.run(command, env=variables, stdout=sys.stderr, check=False).returncode != 0:
        sys.exit(f"dev: {Path(command[0]).name} failed; its output is above")


def minor_version(text: str) -> str:
    if not (found := re.fullmatch(r"(\d+\.\d+)(\.(\d+|\*))?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 2.13")
    return found[1]


def architectures(text: str) -> str:
    """As Meson takes them, from "8.6, 9.0" or "sm_90" too."""
    names = re.split(r"[,;\s]+", text.strip().lower().replace("sm_", "").replace(".", ""))
    if not all(re.fullmatch(r"\d{2,3}", name) for name in names):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of architectures such as 86,90")
    return ",".join(names)


def users_path() -> str:
    folders = os.environ["PATH"].split(":")
    return ":".join(each for each in folders if not each.startswith(sys.prefix))


def users_python() -> str:
    """The version of the `python3` that the user's `pip` goes with, if teletensor supports it."""
    if program := shutil.which("python3", path=users_path()):
        answer = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
        if (found := re.search(r"3\.(\d+)", answer.stdout)) and int(found[1]) >= 11:
            return found[0]
    return "3.12"


def variables_for(prefix: Path) -> dict[str, str]:
    return os.environ | {
        "PATH": f"{prefix}/bin:{users_path()}",
        "PYTHONPATH": "",
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig:{prefix}/share/pkgconfig",
        "CXX": "ccache g++",
        "CPPFLAGS": f"-isystem {prefix}/include",
        "LDFLAGS": f"-L{prefix}/lib -Wl,-rpath-link,{prefix}/lib -s",
    }


def usual_torch() -> str:
    return str(re.findall(r"pytorch-cpu=([\d.]+)", (ROOT / "environment.yml").read_text())[0])


def contents(python: str, torch: str) -> tuple[str, tuple[str, ...]]:
    """An environment's file for conda, and what pip then adds."""
    description = (ROOT / "tools/wheel_environment.yml").read_text() + f"  - python={python}\n"
    return description, (f"torch=={torch}.*", CUDA_COMPILER, *BUILD_TOOLS)


def prefix_for(python: str, torch: str) -> Path:
    key = hashlib.sha256(repr(contents(python, torch)).encode()).hexdigest()[:12]
    return Path(os.environ["TELETENSOR_DEV_CACHE"], f"wheel-{key}")


def environment(installer: str, python: str, torch: str) -> Path:
    description, packages = contents(python, torch)
    prefix = prefix_for(python, torch)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():
            print(f"dev: creating {prefix} (once; 3 GB to download)", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            (file := prefix.with_suffix(".yml")).write_text(description)
            run(installer, "env", "create", "--quiet", "--yes", "--prefix", prefix, "--file", file)
            pip = [f"{prefix}/bin/python", "-m", "pip", "install", "--root-user-action=ignore"]
            run(*pip, "--quiet", *packages, variables=variables_for(prefix))
            keep_licences(prefix)
            (prefix / ".complete").touch()
    return prefix


def keep_licences(prefix: Path) -> None:
    for path in (prefix / "conda-meta").glob("*.json"):
        package = json.loads(path.read_text())
        if package["name"] in BUNDLED:
            texts = Path(package["extracted_package_dir"], "info/licenses")
            shutil.copytree(texts, prefix / "licences" / package["name"])


def build(prefix: Path, options: list[str], into: Path) -> Path:
    variables = variables_for(prefix)

    def tool(*words: str | Path, **more: str) -> None:
        run(prefix / "bin/python", "-m", *words, variables=variables | more)

    key = hashlib.sha256(repr((prefix, options)).encode()).hexdigest()[:12]
    settings = [f"build-dir={ROOT}/build-wheel/{key}", f"compile-args=-j{os.cpu_count()}"]
    settings += [f"setup-args={option}" for option in options]
    (ROOT / "build-wheel").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        flags = [f"-C{setting}" for setting in settings]
        tool("build", "--wheel", "--no-isolation", *flags, f"--outdir={scratch}/plain", ROOT)
        tool(
            *("auditwheel", "repair", f"--plat=manylinux_2_35_{platform.machine()}"),
            *(f"--exclude={pattern}" for pattern in LEFT_OUT),
            # The C library's start-up code asks for x86-64-v2, which every GPU host has.
            "--disable-isa-ext-check",
            f"--wheel-dir={scratch}/whole",
            *scratch.glob("plain/*"),
            LD_LIBRARY_PATH=str(prefix / "lib"),
        )
        tool("wheel", "unpack", *scratch.glob("whole/*"), f"--dest={scratch}/unpacked")
        (metadata,) = scratch.glob("unpacked/*/*.dist-info")
        shutil.copytree(prefix / "licences", metadata / "licenses", dirs_exist_ok=True)
        tool("wheel", "pack", metadata.parent, f"--dest-dir={scratch}")
        (wheel,) = scratch.glob("*.whl")
        into.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, into))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("--installer", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--torch", type=minor_version, default=usual_torch(), help="[%(default)s]")
    parser.add_argument(
        "--python", type=minor_version, default=users_python(), help="[%(default)s]"
    )
    parser.add_argument("--no-cuda", action="store_true", help="its server can't use GPUs")
    parser.add_argument(
        "--architectures",
        type=architectures,
        metavar="LIST",
        help="the GPUs to compile for, such as 86,90 [all from 75 to 120]",
    )
    parser.add_argument("--client-only", action="store_true", help="it has no server")
    parser.add_argument("--into", type=Path, default=ROOT / "dist", metavar="FOLDER", help="[dist]")
    options = parser.parse_args()
    prefix = environment(options.installer, options.python, options.torch)
    features = {"server": not options.client_only, "cuda": not options.no_cuda}
    flags = [f"-D{name}={'enabled' if on else 'disabled'}" for name, on in features.items()]
    flags += [f"-Dgpu_architectures={options.architectures}"] if options.architectures else []
    print(build(prefix, flags, options.into.resolve()))


if __name__ == "__main__":
    main()
