"""Copies into a folder the files that an installed server needs, each at its own path below it.

The system's libraries are not among them. Their packages are listed in the file `packages`, so that
apt installs them and scanners see them.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

PREFIX = Path(sys.prefix)
PACKAGES = Path(sysconfig.get_path("platlib"))
VISION = "torchvision/_C*.so"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def unlink_from_cuda(library: Path) -> None:
    """torch's CUDA libraries take gigabytes, and only calls on a GPU reach their symbols."""
    for name in ("libtorch.so", "libtorch_cuda.so", "libc10_cuda.so"):
        output_of("patchelf", "--remove-needed", name, library)


def main() -> None:
    root = Path(sys.argv[1])
    programs = PACKAGES / "teletensor/bin"
    has_cuda = (programs / "libteletensor-cuda-kernels.so").exists()
    has_rocm = (programs / "libteletensor-rocm-kernels.so").exists()
    files = {*programs.iterdir(), *PACKAGES.glob("teletensor/torch*_*/lib*.so")}
    listing = output_of("ldd", *files)
    if "not found" in listing:
        sys.exit(f"a library is missing:\n{listing}")
    # A library is copied under the name by which it is needed, which may be a link's.
    needed = [Path(name) for name in re.findall(r"=> (/\S+)", listing)]
    files |= {path.parent.resolve() / path.name for path in needed}
    if has_cuda:
        # These load each other as they go.
        files |= {*PACKAGES.glob("nvidia/*/lib/*.so*"), *PACKAGES.glob("torch/lib/*cuda*.so")}
        files.add(PACKAGES / "torch/lib/libtorch.so")
    if has_rocm:
        # Beside the libraries lie their kernels, and what their compilers need.
        parts = ("_rocm_sdk_[cl]*/**/*", "torch/lib/**/*", "torch/share/**/*")
        files |= {path for part in parts for path in PACKAGES.glob(part) if path.is_file()}
    # It needs only what a worker has loaded for torch by then.
    files |= set(PACKAGES.glob(VISION))
    own = {path for path in files if path.is_relative_to(PREFIX)}
    licences = {*PACKAGES.glob("*.dist-info/licenses/**/*"), *PREFIX.glob("licenses/**/*")}
    own |= {path for path in licences if path.is_file()}
    for path in own:
        target = root / path.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    for library in () if has_cuda or has_rocm else (root / PACKAGES.relative_to("/")).glob(VISION):
        unlink_from_cuda(library)
    owners = output_of("dpkg-query", "--search", *map(Path.resolve, files - own)).splitlines()
    names = sorted({line.partition(":")[0] for line in owners if not line.startswith("diversion")})
    (root / PREFIX.relative_to("/") / "packages").write_text("\n".join(names) + "\n")
    (root / "usr/local/bin").mkdir(parents=True)
    (root / "usr/local/bin/teletensor").symlink_to(programs / "teletensor")


if __name__ == "__main__":
    main()
