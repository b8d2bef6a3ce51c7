"""Runs the test suites, and closes with one line that counts them all.

A suite is a list of jobs, and one more of those runs at once than there are cores, since tests also
wait. With arguments for its runner, a suite's programs run one after another and print as they go.
"""

import argparse
import collections
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import simulators

ROOT = Path(__file__).resolve().parent.parent
SUITES = (
    "python",
    "opinfo",
    "wgpu",
    "hip",
    "cuda",
    "cpp",
    "hosts",
)  # The longest jobs start first.
THREADED = "--gtest_filter=Threads*:Session*:Collective.Threads*:Distributed.*:LostPeer*:Tickets*"

FUZZ_TARGETS = ("batch", "packed", "link", "hello", "safetensors", "settings")
CPP_PROGRAMS = ("conformance", "library", "protocol", "simulation")
GPU_PROGRAMS = ("conformance", "library")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
QUICK_LIBRARY_TESTS = (
    "--gtest_filter=Session.*:Tensors.*:Refusals.*:"
    "Autodiff.*/Remote:Collective.*/Remote:Transfer.*/Remote"
)
QUICK_PYTHON_FILES = ("device/test_ops.py", "device/test_out_of_memory.py", "project/test_docs.py")

Counts = collections.Counter[str]
Variables = dict[str, str]


@dataclasses.dataclass
class Job:
    """One run of GoogleTest or pytest."""

    name: str
    command: list[str]
    report_flag: str
    variables: Variables

    def run(self, *, alone: bool) -> Counts:
        """Beside other jobs, its output is held back until it has ended."""
        counts: Counts = collections.Counter()
        # OpenMP's idle threads would otherwise spin on the other jobs' cores.
        variables = {**os.environ, **self.variables} | (
            {} if alone else {"OMP_WAIT_POLICY": "passive"}
        )
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            report, log = Path(folder, "report.xml"), Path(folder, "log")
            with log.open("w") as file:
                command, output = (
                    [*self.command, f"{self.report_flag}{report}"],
                    None if alone else file,
                )
                status = subprocess.run(
                    command, cwd=ROOT, env=variables, stdout=output, stderr=output, check=False
                ).returncode
            for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
                marks = {child.tag for child in case}
                if marks & {"failure", "error"}:
                    counts["failed"] += 1
                else:
                    counts["skipped" if "skipped" in marks else "passed"] += 1
            ending = f"{self.name}: {summary(counts)}, in {time.monotonic() - start:.0f} s"
            if status != 0 and not counts["failed"]:
                ending = f"{self.name} ended with status {status}"
                counts["failed"] = 1
            shown = log.read_text(errors="replace") if counts["failed"] else ""
        print(f"{shown}== {ending}", flush=True)
        return counts


def summary(counts: Counts) -> str:
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    return f"{counts['passed']} passed, {counts['failed']} failed{skipped}"


def run_jobs(jobs: list[Job], *, at_once: bool) -> list[Counts]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) + 1 if at_once else 1) as pool:
        return list(pool.map(lambda job: job.run(alone=not at_once), jobs))


def total_of(counts: list[Counts]) -> Counts:
    return sum(counts, collections.Counter())


def cpp_jobs(
    build: Path,
    programs: tuple[str, ...],
    arguments: list[str],
    variables: Variables,
    suite: str = "cpp",
) -> list[Job]:
    paths = [build / f"tests/{name}-tests" for name in programs]
    return [
        Job(
            f"{suite} {path.name}",
            [str(path), "--gtest_brief=1", *arguments],
            "--gtest_output=xml:",
            variables,
        )
        for path in paths
        if path.exists()
    ]


def simulated_jobs(
    build: Path, suite: str, arguments: list[str], machine: Variables, scratch: str
) -> list[Job]:
    jobs = []
    for program in GPU_PROGRAMS:
        own = {"TELETENSOR_SIMULATOR_FOLDER": tempfile.mkdtemp(dir=scratch)}
        variables = machine | own | {"TELETENSOR_TEST_DEVICES": ""}
        jobs += cpp_jobs(build, (program,), arguments, variables, suite)
    return jobs


def cuda_jobs(build: Path, arguments: list[str], variables: Variables, scratch: str) -> list[Job]:
    """The backend's plans, and then every test of a GPU, on simulated ones."""
    jobs = cpp_jobs(build, ("cuda/cuda",), arguments, variables, "cuda")
    machine = simulators.nvidia(build, variables)
    arguments = ["--gtest_filter=*Cuda*", *arguments]
    return jobs and jobs + simulated_jobs(build, "cuda", arguments, machine, scratch)


def hip_jobs(build: Path, arguments: list[str], variables: Variables, scratch: str) -> list[Job]:
    """The same on a CDNA GPU with HIP 6, and on an RDNA one with HIP 7 and NVIDIA's beside it."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    wide = variables | simulators.amd(build, folder / "64", target="gfx90a", hip_version=604)
    narrow = variables | simulators.amd(build, folder / "32", target="gfx1100", hip_version=702)
    mixed = simulators.nvidia(build, narrow)
    return [
        *simulated_jobs(build, "hip 64", ["--gtest_filter=*Rocm*", *arguments], wide, scratch),
        *simulated_jobs(
            build, "hip 32", ["--gtest_filter=*Rocm*:*FourKinds*", *arguments], mixed, scratch
        ),
        *cpp_jobs(build, ("rocm/team-64", "rocm/team-32"), arguments, variables, "hip"),
    ]


def three_software_adapters(folder: Path) -> Variables:
    """Vulkan's loader takes each copy of lavapipe for a driver of its own."""
    folder.mkdir(exist_ok=True)
    for index in range(3):
        library = shutil.copy(Path(sys.prefix, "lib/libvulkan_lvp.so"), folder / f"{index}.so")
        driver = {"library_path": str(library), "api_version": "1.3.0"}
        description = {"file_format_version": "1.0.0", "ICD": driver}
        (folder / f"{index}.json").write_text(json.dumps(description))
    return {"VK_DRIVER_FILES": str(folder), "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}


def wgpu_jobs(build: Path, arguments: list[str]) -> list[Job]:
    """On this machine's adapter, and then on three with only what WebGPU promises of each."""
    plain = three_software_adapters(build / "tests/vulkan-drivers")
    plain["TELETENSOR_WGPU_FEATURES"] = "off"
    arguments = ["--gtest_filter=*Wgpu*", *arguments]
    jobs = []
    for suite, variables in (("wgpu", {}), ("plain wgpu", plain)):
        # Lavapipe's optimiser would take longer than the conformance suite's small samples do.
        hurried = variables | {"GALLIVM_PERF": "nopt"}
        jobs += cpp_jobs(build, ("conformance",), arguments, hurried, suite)
        jobs += cpp_jobs(build, ("library",), arguments, variables, suite)
    return jobs


def pytest_job(name: str, paths: list[str], arguments: list[str], **variables: str) -> Job:
    folders = [os.environ.get("PYTHONPATH"), str(ROOT / "tests/python/startup")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return Job(
        name, [sys.executable, "-m", "pytest", "-q", *paths, *arguments], "--junitxml=", variables
    )


def jobs_of(suite: str, build: Path, arguments: list[str], scratch: str) -> list[Job]:
    if suite == "cpp":
        return cpp_jobs(build, CPP_PROGRAMS, ["--gtest_filter=-*Wgpu*", *arguments], {})
    if suite == "wgpu":
        return wgpu_jobs(build, arguments)
    if suite == "cuda":
        return cuda_jobs(build, arguments, {}, scratch)
    if suite == "hip":
        return hip_jobs(build, arguments, {}, scratch)
    if suite == "quick":
        files = [f"tests/python/{name}" for name in QUICK_PYTHON_FILES]
        return [
            pytest_job("python", files, []),
            *cpp_jobs(build, ("protocol",), [], {}),
            *cpp_jobs(build, ("library",), [QUICK_LIBRARY_TESTS], {}),
        ]
    if suite == "rocm":
        real = [pytest_job("rocm", ["tests/rocm"], arguments)]
        return real if arguments else real + hip_jobs(build, [], {}, scratch)
    if suite in ("hosts", "containers"):
        # The same tests run on real images, or quickly on this checkout.
        images = "1" if suite == "containers" else ""
        return [pytest_job(suite, ["tests/containers"], arguments, TELETENSOR_TEST_IMAGES=images)]
    pattern = {"python": "*/test_*.py", "opinfo": "test_*.py"}.get(suite)
    if arguments or pattern is None:
        return [pytest_job(suite, [f"tests/{suite}"], arguments)]
    folder = ROOT / "tests" / suite
    parts = sorted({path.relative_to(folder).parts[0] for path in folder.glob(pattern)})
    return [pytest_job(f"{suite} {part}", [f"tests/{suite}/{part}"], []) for part in parts]


def run_compute_sanitizer(build: Path, arguments: list[str]) -> Counts:
    """The cuda backend's kernels on a real GPU, under NVIDIA's checkers or the one named first."""
    if not shutil.which("compute-sanitizer"):
        print("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
        return collections.Counter(failed=1)
    checks = {
        "conformance": ("memcheck", "conformance", "*_on_Cuda"),
        **{tool: (tool, "library", "GpuOps.*/Cuda-*2To31*") for tool in SANITIZER_TOOLS},
    }
    if arguments and arguments[0] in checks:
        checks, arguments = {arguments[0]: checks[arguments[0]]}, arguments[1:]
    counts: Counts = collections.Counter()
    for tool, program, tests in checks.values():
        # The backend handles the errors that CUDA's calls return, and tests provoke them.
        checker = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        checker += ["--report-api-errors=no"] if tool == "memcheck" else []
        command = [str(build / f"tests/{program}-tests"), "--gtest_brief=1"]
        command = [*checker, *command, f"--gtest_filter={tests}", *arguments]
        counts += Job(tool, command, "--gtest_output=xml:", {}).run(alone=True)
    return counts


def run_sanitized(build: Path, arguments: list[str], scratch: str, **variables: str) -> Counts:
    """Servers are instrumented too, and their logs go unread, so reports are collected as files."""
    with tempfile.TemporaryDirectory() as reports:
        # Some tests ask for more memory than there is.
        options = f"log_path={reports}/report:allocator_may_return_null=1:print_stacktrace=1"
        suppressions = f"print_suppressions=0:suppressions={ROOT}/tests/cpp"
        # A sanitizer's dlopen ignores the run path of the library that calls it.
        plugins = [build / "shared/backends" / name for name in ("cpu", "cuda", "rocm", "libtorch")]
        environment = variables | {
            "PATH": f"{build / 'command'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, plugins)),
            "GTEST_FILTER": "-*AThousandAndTwentyFourPeers",
            "TELETENSOR_SANITIZER_REPORTS": reports,
            "ASAN_OPTIONS": options,
            "UBSAN_OPTIONS": options,
            "LSAN_OPTIONS": f"{suppressions}/leak_sanitizer.supp",
            "TSAN_OPTIONS": f"{options}:{suppressions}/thread_sanitizer.supp",
        }
        jobs = cpp_jobs(build, CPP_PROGRAMS, arguments, environment)
        jobs += cuda_jobs(build, arguments, environment, scratch)
        jobs += hip_jobs(build, arguments, environment, scratch)
        counts = total_of(run_jobs(jobs, at_once=False))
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


def run_suites(suites: list[str], build: Path, arguments: list[str], scratch: str) -> Counts:
    if suites == ["compute-sanitizer"]:
        return run_compute_sanitizer(build, arguments)
    if suites == ["fuzz"]:
        return run_fuzzers(build.with_name("build-fuzz"), arguments)
    if suites == ["sanitize"]:
        counts = run_sanitized(build.with_name("build-address"), arguments, scratch)
        # OpenMP is not instrumented, so each op stays on the thread that calls it.
        threads = build.with_name("build-thread")
        return counts + run_sanitized(threads, [THREADED, *arguments], scratch, OMP_NUM_THREADS="1")
    jobs = [job for suite in suites for job in jobs_of(suite, build, arguments, scratch)]
    skipped: Counts = collections.Counter()
    if "cuda" in suites and not (build / "tests/cuda/simulator").exists():
        print("skipped: this build has no CUDA; docs/gpus.md says what it needs")
        skipped["skipped"] = 1
    counts_by_job = run_jobs(jobs, at_once=len(jobs) > 1 and not arguments)
    # Arguments may well select none of one program's tests.
    for job, counts in zip(jobs, counts_by_job, strict=True):
        if not arguments and not counts.total():
            print(f"{job.name} ran no test")
            counts["failed"] = 1
    return total_of([skipped, *counts_by_job])


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev test", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "suite",
        nargs="?",
        choices=(
            *SUITES,
            "quick",
            "containers",
            "packages",
            "libraries",
            "mac",
            "rocm",
            "sanitize",
            "fuzz",
            "compute-sanitizer",
        ),
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for GoogleTest or pytest")
    options = parser.parse_args()
    if options.suite == "opinfo":
        os.environ.setdefault("TELETENSOR_TEST_ALL_SAMPLES", "1")
    suites = [options.suite] if options.suite else list(SUITES)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        os.environ["XDG_CONFIG_HOME"] = scratch  # No test may find the user's saved servers.
        total = run_suites(suites, options.build, options.arguments, scratch)
    if not total.total():
        print("no test has run")
        total["failed"] = 1
    print(summary(total))
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
