"""Runs the test suites, and closes with one line that counts them all."""

import argparse
import collections
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
SUITES = ("cpp", "cuda", "python", "hosts", "opinfo")
THREADED = "--gtest_filter=Threads*:Session*:Collective.Threads*:Distributed.*:LostPeer*:Tickets*"

FUZZ_TARGETS = ("batch", "packed", "link", "hello", "safetensors", "settings")
CPP_PROGRAMS = ("conformance", "library", "protocol", "simulation")
GPU_PROGRAMS = ("conformance", "library")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
ON_GPUS = "--gtest_filter=*Cuda*"

Counts = collections.Counter[str]


def run(command: list[str], report_flag: str, environment: dict[str, str] | None = None) -> Counts:
    counts: Counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [*command, f"{report_flag}{report}"]
        status = subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            marks = {child.tag for child in case}
            if marks & {"failure", "error"}:
                counts["failed"] += 1
            else:
                counts["skipped" if "skipped" in marks else "passed"] += 1
    if status != 0 and not counts["failed"]:
        print(f"{command[0]} ended with status {status}")
        counts["failed"] = 1
    return counts


def run_cpp(
    build: Path,
    arguments: list[str],
    environment: dict[str, str] | None = None,
    programs: tuple[str, ...] = CPP_PROGRAMS,
) -> Counts:
    counts: Counts = collections.Counter()
    for program in (build / f"tests/{name}-tests" for name in programs):
        if program.exists():
            command = [str(program), "--gtest_brief=1", *arguments]
            counts += run(command, "--gtest_output=xml:", environment)
    return counts


def run_cuda(build: Path, arguments: list[str], environment: dict[str, str]) -> Counts:
    """The backend's plans, and then every test of a GPU, on simulated ones."""
    simulator = build / "tests/cuda/simulator"
    if not simulator.exists():
        print("skipped: this build has no CUDA; docs/gpus.md says what it needs")
        return collections.Counter(skipped=1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        simulated = environment | {
            "LD_LIBRARY_PATH": f"{simulator}:{environment.get('LD_LIBRARY_PATH', '')}",
            "TELETENSOR_PLUGIN_PATH": str(simulator),
            "TELETENSOR_TEST_DEVICES": "",
            "TELETENSOR_SIMULATOR_FOLDER": folder,
        }
        plans = run_cpp(build, arguments, environment, ("cuda/cuda",))
        return plans + run_cpp(build, [ON_GPUS, *arguments], simulated, GPU_PROGRAMS)


def run_compute_sanitizer(build: Path, arguments: list[str]) -> Counts:
    """The cuda backend's kernels on a real GPU, under NVIDIA's checkers or the one named first."""
    if not shutil.which("compute-sanitizer"):
        print("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
        return collections.Counter(failed=1)
    checks = {
        "conformance": ("memcheck", "conformance", "*_on_Cuda"),
        **{tool: (tool, "library", "CudaOps.*-*2To31") for tool in SANITIZER_TOOLS},
    }
    if arguments and arguments[0] in checks:
        checks, arguments = {arguments[0]: checks[arguments[0]]}, arguments[1:]
    counts: Counts = collections.Counter()
    for tool, program, tests in checks.values():
        # The backend handles the errors that CUDA's calls return, and tests provoke them.
        checker = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        checker += ["--report-api-errors=no"] if tool == "memcheck" else []
        command = [str(build / f"tests/{program}-tests"), "--gtest_brief=1"]
        counts += run(
            [*checker, *command, f"--gtest_filter={tests}", *arguments], "--gtest_output=xml:"
        )
    return counts


def run_sanitized(build: Path, arguments: list[str], **variables: str) -> Counts:
    """Servers are instrumented too, and their logs go unread, so reports are collected as files."""
    with tempfile.TemporaryDirectory() as reports:
        # Some tests ask for more memory than there is.
        options = f"log_path={reports}/report:allocator_may_return_null=1:print_stacktrace=1"
        suppressions = f"print_suppressions=0:suppressions={ROOT}/tests/cpp"
        # A sanitizer's dlopen ignores the run path of the library that calls it.
        plugins = [build / "shared/backends" / name for name in ("cpu", "cuda", "libtorch")]
        environment = (
            os.environ
            | variables
            | {
                "PATH": f"{build / 'command'}:{os.environ['PATH']}",
                "LD_LIBRARY_PATH": ":".join(map(str, plugins)),
                "GTEST_FILTER": "-*AThousandAndTwentyFourPeers",
                "TELETENSOR_SANITIZER_REPORTS": reports,
                "ASAN_OPTIONS": options,
                "UBSAN_OPTIONS": options,
                "LSAN_OPTIONS": f"{suppressions}/leak_sanitizer.supp",
                "TSAN_OPTIONS": f"{options}:{suppressions}/thread_sanitizer.supp",
            }
        )
        counts = run_cpp(build, arguments, environment)
        if (build / "tests/cuda/simulator").exists():
            counts += run_cuda(build, arguments, environment)
        for text in (path.read_text(errors="replace") for path in Path(reports).iterdir()):
            if any("failed to allocate" not in line for line in text.splitlines()):
                print(text)
                counts["failed"] += 1
    return counts


def run_fuzzers(build: Path, arguments: list[str]) -> Counts:
    """Each keeps its corpus in the build folder, and an input that fails beside that."""
    counts: Counts = collections.Counter()
    program = build / "tests/fuzz/fuzzer"
    for target in FUZZ_TARGETS:
        corpus = build / "corpus" / target
        corpus.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {
            "TELETENSOR_FUZZ_TARGET": target,
            "TELETENSOR_FUZZ_SEEDS": str(corpus),
            "ASAN_OPTIONS": "allocator_may_return_null=1:detect_leaks=0",
        }
        limits = ["-max_total_time=60", "-timeout=20", "-verbosity=0", "-print_final_stats=1"]
        command = [str(program), *limits, f"-artifact_prefix={corpus}-", *arguments, str(corpus)]
        print(f"-- {target}", flush=True)
        status = subprocess.run(command, env=environment, check=False).returncode
        counts["failed" if status else "passed"] += 1
    return counts


def run_suite(suite: str, build: Path, arguments: list[str]) -> Counts:
    if suite == "cpp":
        return run_cpp(build, arguments)
    if suite == "cuda":
        return run_cuda(build, arguments, dict(os.environ))
    if suite == "compute-sanitizer":
        return run_compute_sanitizer(build, arguments)
    if suite == "fuzz":
        return run_fuzzers(build.with_name("build-fuzz"), arguments)
    if suite == "sanitize":
        counts = run_sanitized(build.with_name("build-address"), arguments)
        # OpenMP is not instrumented, so each op stays on the thread that calls it.
        threads = build.with_name("build-thread")
        return counts + run_sanitized(threads, [THREADED, *arguments], OMP_NUM_THREADS="1")
    # The same tests run on real images, or quickly on this checkout.
    folder = "containers" if suite == "hosts" else suite
    environment = os.environ | {"TELETENSOR_TEST_IMAGES": "1" if suite == "containers" else ""}
    command = [sys.executable, "-m", "pytest", "-q", f"tests/{folder}", *arguments]
    return run(command, "--junitxml=", environment)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev test", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "suite",
        nargs="?",
        choices=(*SUITES, "containers", "packages", "sanitize", "fuzz", "compute-sanitizer"),
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for GoogleTest or pytest")
    options = parser.parse_args()
    total: Counts = collections.Counter()
    if options.suite == "opinfo":
        os.environ.setdefault("TELETENSOR_TEST_ALL_SAMPLES", "1")
    for suite in [options.suite] if options.suite else SUITES:
        print(f"== {suite}", flush=True)
        counts = run_suite(suite, options.build, options.arguments)
        if not counts.total():
            print(f"the {suite} suite ran no test")
            counts["failed"] = 1
        total += counts
    skipped = f", {total['skipped']} skipped" if total["skipped"] else ""
    print(f"{total['passed']} passed, {total['failed']} failed{skipped}")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
