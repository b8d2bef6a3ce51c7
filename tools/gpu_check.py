"""Builds a GPU bundle against this Python's PyTorch, and checks it on cuda:0 or rocm:0.

With no command it runs every part, those that use the GPU first. The build is kept outside the
bundle, in $TELETENSOR_CHECK_FOLDER [~/.cache/teletensor-gpu-check], so a newer bundle compiles only
what has changed.
"""

import argparse
import filecmp
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpu_smoke.place import gpu_kind

BUNDLE = Path(__file__).resolve().parents[2]
KEPT = Path(
    os.environ.get("TELETENSOR_CHECK_FOLDER") or Path.home() / ".cache/teletensor-gpu-check"
).resolve()
SOURCE, DEPS = KEPT / "source", KEPT / "deps"
PART_SECONDS = 470
TIMED_OUT = 124
PYTHON_PARTS = 6
SWEEPS = (
    *("float32", "bfloat16", "float16 and not bfloat16", "mixed or int64 or known_values"),
    *("complex64", "in_place or out or invalid"),
)
BENCHMARKS = ("launches", "train", "generate", "chain", "item", "transfer", "connect")
LATER_BENCHMARKS = ("collectives", "sharding", "scale", "crowd")


def parts(on_gpu: bool) -> dict[str, list[str]]:
    """By name, the command that each stands for."""
    on_gpus = f"*{gpu_kind().title()}*"
    found = {"smoke": ["smoke", *([] if on_gpu else ["--cpu"])]}
    found |= {"kernels": ["test", "cpp", f"--gtest_filter={on_gpus}"]} if on_gpu else {}
    source = BUNDLE / "source"
    files = sorted(path.relative_to(source) for path in source.glob("tests/python/*/test_*.py"))
    for i in range(PYTHON_PARTS):
        ignored = [f"--ignore={path}" for path in files if path not in files[i::PYTHON_PARTS]]
        found[f"python-{i + 1}"] = ["test", "python", *ignored]
    for i, sweep in enumerate(SWEEPS):
        found[f"opinfo-{i + 1}"] = ["test", "opinfo", "-k", f"test_ops_match and ({sweep})"]
    found["modules"] = ["test", "opinfo", "-k", "test_they_match"]
    found["waits"] = ["test", "opinfo", "-k", "test_waits"]
    found["cpp"] = ["test", "cpp", f"--gtest_filter=-{on_gpus}"]
    found |= {f"bench-{name}": ["bench", name, "--check"] for name in BENCHMARKS}
    has_checkers = on_gpu and gpu_kind() == "cuda"
    for tool in ("conformance", "memcheck", "racecheck", "synccheck") if has_checkers else ():
        found[f"sanitizer-{tool}"] = ["test", "compute-sanitizer", tool]
    found |= {f"bench-{name}": ["bench", name, "--check"] for name in LATER_BENCHMARKS}
    found["choices"] = ["test", "opinfo", "-k", "not match_native and not test_waits"]
    return found | {
        "simulator": ["test", "hip" if gpu_kind() == "rocm" else "cuda"],
        "hosts": ["test", "hosts"],
    }


def mirror(source: Path, target: Path) -> None:
    """A file that has not changed keeps its time, so nothing that depends on it is built again."""
    if target.is_symlink() or (target.exists() and target.is_dir() != source.is_dir()):
        remove(target)
    if source.is_symlink() and source.parent.name == "lib":
        target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in source.iterdir()}
        for path in [path for path in target.iterdir() if path.name not in names]:
            remove(path)
        for name in names:
            mirror(source / name, target / name)
    elif not (target.exists() and filecmp.cmp(source, target, shallow=False)):
        target.unlink(missing_ok=True)
        shutil.copy(source, target)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def enter(on_gpu: bool) -> Path:
    """Sets up the environment of every command, and returns the build folder."""
    for name in ("source", "deps"):
        mirror(BUNDLE / name, KEPT / name)
    key = repr((sys.executable, importlib.metadata.version("torch"), on_gpu))
    build = KEPT / f"build-{hashlib.sha256(key.encode()).hexdigest()[:12]}"

    def prepend(variable: str, *folders: Path) -> None:
        os.environ[variable] = ":".join(
            map(str, filter(None, [*folders, os.environ.get(variable)]))
        )

    os.environ["PATH"] += f":{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    prepend("PATH", build / "command", DEPS / "bin", Path(sys.executable).parent)
    prepend("PYTHONPATH", build / "client/python")
    # The bundle's OpenSSL and libstdc++ may be newer than the machine's, which Python would load.
    prepend("LD_LIBRARY_PATH", DEPS / "lib")
    if not all(map(importlib.util.find_spec, ("psutil", "pytest", "pytest_timeout"))):
        os.environ["PYTHONPATH"] += f":{DEPS / 'python'}"
        os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_timeout"}
    os.environ |= {
        "PKG_CONFIG_PATH": str(DEPS / "lib/pkgconfig"),
        "CPPFLAGS": f"-isystem {DEPS / 'include'}",
        "LDFLAGS": f"-L{DEPS / 'lib'}",
        "PYTEST_ADDOPTS": "-m 'not pretrained'",
        "TELETENSOR_TEST_DEVICES": f"{gpu_kind()}:0" if on_gpu else "cpu:1",
    }
    os.environ.setdefault("TELETENSOR_TEST_ALL_SAMPLES", "")
    return build


def run(command: list[str], seconds: int = 0) -> int:
    """With a limit, it ends the command with all that it has started."""
    limit = ["timeout", "--kill-after=5", str(seconds)] if seconds else []
    return subprocess.run([*limit, *command], check=False).returncode


def compile_all(build: Path, on_gpu: bool, seconds: int = 0) -> int:
    script = """
        test -e "$0/build.ninja" || meson setup "$0" "$1" -Dpython="$2" "$3" \\
          -Dgpu_architectures="$("$1/tools/gpu_architectures.sh")" \\
          -Dlibtorch=enabled -Dcpu=disabled -Dtests=enabled
        ninja -C "$0" -j "$(nproc)"
    """
    backend = f"-D{gpu_kind()}={'enabled' if on_gpu else 'auto'}"
    words = [str(build), str(SOURCE), sys.executable, backend]
    return run(["sh", "-ec", f"exec >&2; {script}", *words], seconds)


def expand(command: list[str], build: Path) -> list[str]:
    if command[0] == "run":
        return command[1:]
    if command[0] == "smoke":
        folders = f"PYTHONPATH={SOURCE / 'tools'}:{os.environ['PYTHONPATH']}"
        return ["env", folders, sys.executable, "-m", "gpu_smoke", *command[1:]]
    script = "tools/run_tests.py" if command[0] == "test" else "bench/run.py"
    return [sys.executable, str(SOURCE / script), f"--build={build}", *command[1:]]


def run_parts(chosen: dict[str, list[str]], build: Path) -> int:
    outcomes = {}
    for name, command in chosen.items():
        print(f"==== {name}", flush=True)
        status = run(expand(command, build), PART_SECONDS)
        outcomes[name] = {0: "ok", TIMED_OUT: f"out of its {PART_SECONDS} s"}.get(status, "FAILED")
    print("\n".join(f"{name:22} {outcome}" for name, outcome in outcomes.items()))
    return int(set(outcomes.values()) != {"ok"})


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./run",
        usage="./run [--cpu] [build | parts | PART… | test [ARG…] | bench [ARG…] | run COMMAND…]",
        description=__doc__,
        epilog="`build` and each part stop within 8 minutes. Another `build` goes on from there. "
        "`parts` lists them. `test`, `bench` and `run` are as for ./dev.",
    )
    parser.add_argument("--cpu", action="store_true", help="use the CPU in place of a GPU")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    on_gpu, words = not options.cpu, options.words
    known = parts(on_gpu)
    verb = words[0] if words else ""
    if verb == "parts":
        print("\n".join(known))
        return 0
    if verb not in ("build", "test", "bench", "run") and (unknown := set(words) - known.keys()):
        parser.error(f"there is no part {min(unknown)!r}; `./run parts` lists them")
    if words == ["run"]:
        parser.error("run needs a command, such as: ./run run teletensor serve")
    has_gpu = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if on_gpu and verb not in ("build", "run") and run(has_gpu) != 0:
        parser.error("this PyTorch finds no GPU; use --cpu to check the bundle without one")

    build = enter(on_gpu)
    status = compile_all(build, on_gpu, PART_SECONDS if verb == "build" else 0)
    if status == TIMED_OUT:
        print("run: the build has not finished; `./run build` goes on with it", file=sys.stderr)
    if status != 0 or verb == "build":
        return status
    if verb in ("test", "bench", "run"):
        return run(expand(words, build))
    return run_parts({name: known[name] for name in words or known}, build)


if __name__ == "__main__":
    sys.exit(main())
