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


def main() -> None:
    root = Path(sys.argv[1])
    programs = PACKAGES / "teletensor/bin"
    files = set(programs.iterdir())
    listing = output_of("ldd", *files)
    if "not found" in listing:
        sys.exit(f"a library is missing:\n{listing}")
    files |= {Path(name).resolve() for name in re.findall(r"=> (/\S+)", listing)}
    if (programs / "libteletensor-cuda-kernels.so").exists():
        # These load each other as they go.
        files |= {*PACKAGES.glob("nvidia/*/lib/*.so*"), *PACKAGES.glob("torch/lib/*cuda*.so")}
    own = {path for path in files if path.is_relative_to(PREFIX)}
    licences = {*PACKAGES.glob("*.dist-info/licenses/**/*"), *PREFIX.glob("licenses/**/*")}
    own |= {path for path in licences if path.is_file()}
    for path in own:
        target = root / path.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    owners = output_of("dpkg-query", "--search", *(files - own)).splitlines()
    names = sorted({line.partition(":")[0] for line in owners if not line.startswith("diversion")})
    (root / PREFIX.relative_to("/") / "packages").write_text("\n".join(names) + "\n")
    (root / "usr/local/bin").mkdir(parents=True)
    (root / "usr/local/bin/teletensor").symlink_to(programs / "teletensor")


if __name__ == "__main__":
    main()
