"""Builds a wheel for PyPI's torch that holds every other library it needs, and prints its path."""

import argparse
import hashlib
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

import wheel_inputs
from wheel_inputs import ROOT, run

# torch brings these.
LEFT_OUT = ("libtorch*", "libc10*", "libcublas*", "libcufft*", "libcudnn*", "libnccl*")


def minor_version(text: str) -> str:
    if not (found := re.fullmatch(r"(\d+\.\d+)(\.(\d+|\*))?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 2.16")
    return found[1]


def minor_versions(text: str) -> list[str]:
    """The oldest first."""
    versions = {minor_version(each) for each in re.split(r"[,;\s]+", text.strip())}
    return sorted(versions, key=lambda version: [int(part) for part in version.split(".")])


def architectures(text: str) -> str:
    """As Meson takes them, from "8.6, 9.0" or "sm_90" too."""
    names = re.split(r"[,;\s]+", text.strip().lower().replace("sm_", "").replace(".", ""))
    if not all(re.fullmatch(r"\d{2,3}", name) for name in names):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of architectures such as 86,90")
    return ",".join(names)


def variables_for(prefix: Path) -> dict[str, str]:
    """With none of ./dev's own environment."""
    own = os.environ.get("CONDA_PREFIX")
    folders = [each for each in os.environ["PATH"].split(":") if not own or own not in each]
    return {
        "PATH": ":".join([f"{prefix}/bin", *folders]),
        "PYTHONPATH": "",
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig:{prefix}/share/pkgconfig",
        "CXX": "ccache g++",
        "CPPFLAGS": f"-isystem {prefix}/include",
        "LDFLAGS": f"-L{prefix}/lib -Wl,-rpath-link,{prefix}/lib -s",
    }


def gather_versions(installer: str, torches: list[str], pythons: list[str]) -> dict[str, str]:
    """For the build backend. The first of each is the environment's own, which is its default."""
    others = [str(wheel_inputs.other_python(installer, version)) for version in pythons[1:]]
    return {
        "TELETENSOR_WHEEL_TORCHES": ",".join(
            ["", *map(str, map(wheel_inputs.other_torch, torches[1:]))]
        ),
        "TELETENSOR_WHEEL_PYTHONS": ",".join(["", *others]),
    }


def run_tool(prefix: Path, *words: str | Path, **more: str) -> None:
    run(prefix / "bin/python", "-m", *words, variables=os.environ | variables_for(prefix) | more)


def repair(prefix: Path, plain: Path, into: Path) -> Path:
    """Adds the libraries that it needs, with their licences."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run_tool(
            *(prefix, "auditwheel", "repair", f"--plat=manylinux_2_35_{platform.machine()}"),
            *(f"--exclude={pattern}" for pattern in LEFT_OUT),
            # The C library's start-up code asks for x86-64-v2, which every GPU host has.
            "--disable-isa-ext-check",
            *(f"--wheel-dir={scratch}/whole", plain),
            LD_LIBRARY_PATH=str(prefix / "lib"),
        )
        run_tool(prefix, "wheel", "unpack", *scratch.glob("whole/*"), f"--dest={scratch}/unpacked")
        (metadata,) = scratch.glob("unpacked/*/*.dist-info")
        shutil.copytree(prefix / "licences", metadata / "licenses", dirs_exist_ok=True)
        run_tool(prefix, "wheel", "pack", metadata.parent, f"--dest-dir={scratch}")
        (wheel,) = scratch.glob("*.whl")
        into.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, into))


def build(prefix: Path, options: list[str], into: Path, **for_backend: str) -> Path:
    key = hashlib.sha256(repr((prefix, options)).encode()).hexdigest()[:12]
    settings = [f"build-dir={ROOT}/build-wheel/{key}", f"compile-args=-j{os.cpu_count()}"]
    settings += [f"setup-args={option}" for option in options]
    (ROOT / "build-wheel").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*(f"-C{setting}" for setting in settings), f"--outdir={scratch}"]
        run_tool(prefix, "build", "--wheel", "--no-isolation", *flags, ROOT, **for_backend)
        (plain,) = Path(scratch).iterdir()
        return repair(prefix, plain, into)


def meson_options(*, has_server: bool, has_cuda: bool) -> list[str]:
    features = {"server": has_server, "cuda": has_server and has_cuda, "rocm": False}
    features["cpu"] = has_server and bool(wheel_inputs.ONEDNN)
    return [f"-D{name}={'enabled' if on else 'disabled'}" for name, on in features.items()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("--installer", required=True, help=argparse.SUPPRESS)
    for flag, usual in (("--torch", wheel_inputs.TORCHES), ("--python", wheel_inputs.PYTHONS)):
        parser.add_argument(
            flag, type=minor_versions, default=",".join(usual), metavar="LIST", help="[%(default)s]"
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
    prefix = wheel_inputs.environment(options.installer, options.python[0], options.torch[0])
    flags = meson_options(has_server=not options.client_only, has_cuda=not options.no_cuda)
    flags += [f"-Dgpu_architectures={options.architectures}"] if options.architectures else []
    for_backend = gather_versions(options.installer, options.torch, options.python)
    for_backend["TELETENSOR_WHEEL_NAME"] = "teletensor-client" if options.client_only else ""
    print(build(prefix, flags, options.into.resolve(), **for_backend))


if __name__ == "__main__":
    main()
