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


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def vision_library(*, has_cuda: bool) -> list[Path]:
    """PyPI's is linked to torch's CUDA libraries, which take gigabytes, and only a GPU needs."""
    files = list(PACKAGES.glob("torchvision/_C*.so"))
    for path in () if has_cuda else files:
        for name in ("libtorch.so", "libtorch_cuda.so", "libc10_cuda.so"):
            output_of("patchelf", "--remove-needed", name, path)
    return files


def main() -> None:
    root = Path(sys.argv[1])
    programs = PACKAGES / "teletensor/bin"
    has_cuda = (programs / "libteletensor-cuda-kernels.so").exists()
    files = {*programs.iterdir(), *PACKAGES.glob("teletensor/torch*_*/lib*.so")}
    files |= set(vision_library(has_cuda=has_cuda))
    # A worker has loaded torch's libraries by the time that it loads torchvision's.
    listing = output_of("env", f"LD_LIBRARY_PATH={PACKAGES}/torch/lib", "ldd", *files)
    if "not found" in listing:
        sys.exit(f"a library is missing:\n{listing}")
    # A library is copied under the name by which it is needed, which may be a link's.
    needed = [Path(name) for name in re.findall(r"=> (/\S+)", listing)]
    files |= {path.parent.resolve() / path.name for path in needed}
    if has_cuda:
        # These load each other as they go.
        files |= {*PACKAGES.glob("nvidia/*/lib/*.so*"), *PACKAGES.glob("torch/lib/*cuda*.so")}
    own = {path for path in files if path.is_relative_to(PREFIX)}
    licences = {*PACKAGES.glob("*.dist-info/licenses/**/*"), *PREFIX.glob("licenses/**/*")}
    own |= {path for path in licences if path.is_file()}
    for path in own:
        target = root / path.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    owners = output_of("dpkg-query", "--search", *map(Path.resolve, files - own)).splitlines()
    names = sorted({line.partition(":")[0] for line in owners if not line.startswith("diversion")})
    (root / PREFIX.relative_to("/") / "packages").write_text("\n".join(names) + "\n")
    (root / "usr/local/bin").mkdir(parents=True)
    (root / "usr/local/bin/teletensor").symlink_to(programs / "teletensor")


if __name__ == "__main__":
    main()
