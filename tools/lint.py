"""Runs every linter on every file that it applies to."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CPP_FOLDERS = ("bench", "client", "command", "examples", "server", "shared", "tests", "tools")


def passes(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class Tidy:
    """clang-tidy, which takes many seconds on each file.

    So a pass is remembered, under a hash of everything that could change it.
    """

    def __init__(self, build: Path) -> None:
        self.build = build
        self.passed = Path(os.environ["TELETENSOR_DEV_CACHE"]) / "tidy-passed"
        self.passed.mkdir(parents=True, exist_ok=True)
        compiler = Path(os.environ["CONDA_PREFIX"]) / "bin" / "g++"
        self.flags = [
            "--quiet",
            f"--extra-arg=--sysroot={output_of(compiler, '-print-sysroot').strip()}",
            f"--extra-arg=--gcc-install-dir={self.gcc_folder(compiler)}",
            f"--extra-arg=-isystem{compiler.parent.parent / 'include'}",
        ]

    @staticmethod
    def gcc_folder(compiler: Path) -> Path:
        return Path(output_of(compiler, "-print-libgcc-file-name").strip()).parent

    def included_by(self, path: Path) -> set[Path]:
        """The project's own headers, directly or not, whatever conditions they stand under."""
        roots = (ROOT, ROOT / "shared/include", ROOT / "client/cpp/include", self.build)
        found, due = {path}, [path]
        while due:
            for name in re.findall(r'^\s*#\s*include "(.*)"', due.pop().read_text(), re.MULTILINE):
                headers = {root / name for root in roots if (root / name).exists()} - found
                found |= headers
                due += headers
        return found

    def fingerprint(self, entry: dict[str, str]) -> str:
        # The environment's own hash is in the flags, which covers other libraries' headers.
        digest = hashlib.sha256(repr((entry["command"], self.flags)).encode())
        source = (self.build / entry["file"]).resolve()
        for path in (ROOT / ".clang-tidy", *sorted(self.included_by(source))):
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def check(self, entry: dict[str, str]) -> bool:
        record = self.passed / self.fingerprint(entry)
        if record.exists():
            return True
        command = ["clang-tidy", "-p", ".", *self.flags, entry["file"]]
        result = subprocess.run(
            command, cwd=self.build, check=False, capture_output=True, text=True
        )
        if result.returncode == 0:
            record.touch()
        else:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    def check_all(self) -> bool:
        entries = json.loads((self.build / "compile_commands.json").read_text())
        sources = [entry for entry in entries if entry["file"].startswith("../")]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(self.check, sources))
        return bool(results) and all(results)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev lint", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--fix", action="store_true", help="only reformat, and apply safe fixes")
    options = parser.parse_args()
    cpp = [
        path
        for folder in CPP_FOLDERS
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".cpp", ".cu", ".cuh", ".h", ".hpp")
    ]
    if options.fix:
        results = {
            "clang-format": passes("clang-format", "-i", *cpp),
            "ruff format": passes("ruff", "format", "--quiet"),
            "ruff": passes("ruff", "check", "--quiet", "--fix"),
        }
    else:
        mypy_cache = Path(os.environ["TELETENSOR_DEV_CACHE"]) / "mypy"
        results = {
            "clang-format": passes("clang-format", "--dry-run", "--Werror", *cpp),
            "ruff format": passes("ruff", "format", "--quiet", "--check"),
            "ruff": passes("ruff", "check", "--quiet"),
            "mypy": passes("mypy", "--no-error-summary", "--cache-dir", mypy_cache),
            "clang-tidy": Tidy(options.build).check_all(),
        }
    for name, passed in results.items():
        print(f"{name}: {'ok' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
