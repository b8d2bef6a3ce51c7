"""Runs each of the smoke test's steps in a process with a time limit, and writes the report."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gpu_smoke
from gpu_smoke.place import Place
from gpu_smoke.steps import STEPS, one_rank
from gpu_smoke.workloads import WORKLOADS

# The most of the whole time that one step may take.
STEP_SHARE = 0.4
# However long a step takes, each later one keeps this much.
KEPT_SECONDS = 6


@contextlib.contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """It ends with all that it has started."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_step(name: str, place: Place, limit: float) -> tuple[bool, str, str]:
    """Whether it has passed, its line, and its log."""
    log = place.folder / f"{name}.log"
    with running(place.command_for(name), log) as process:
        try:
            status = process.wait(limit)
            line = f"it has ended with status {status}"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)  # Python then says where it is.
            time.sleep(0.3)
            status, line = 1, f"it has run out of its {limit:.0f} s"
    if status == 0:
        line = (place.folder / f"{name}.line").read_text()
    return status == 0, line, log.read_text(errors="replace")


def run_all(names: list[str], place: Place, seconds: float, report: Path) -> bool:
    started = time.monotonic()
    lines: list[str] = []
    logs: list[str] = []

    def tell(line: str) -> None:
        print(line, flush=True)
        lines.append(line)
        report.write_text("\n".join([*lines, *logs, ""]))

    packages = place.folder / "packages"
    for variable, folder in (("PATH", packages / "bin"), ("PYTHONPATH", packages)):
        os.environ[variable] = ":".join(filter(None, [str(folder), os.environ.get(variable)]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    server_log = place.folder / "server.log"
    failed = 0
    with contextlib.ExitStack() as servers:
        for position, name in enumerate(names):
            begun = time.monotonic()
            if name == "serve":
                flags = f"--listen=127.0.0.1:0 --cache=off --park-after=1s {place.devices_flag}"
                script = f'exec teletensor serve {flags} --state="$0" > /dev/null'
                command = ["sh", "-c", script, str(place.folder / "state")]
                servers.enter_context(running(command, server_log))
            left = started + seconds - begun - KEPT_SECONDS * (len(names) - position - 1)
            passed, line, log = run_step(name, place, max(min(STEP_SHARE * seconds, left - 1), 1))
            if not passed:
                failed += 1
                logs.append(f"\n==== {name} ====\n{log}")
            head = f"{'ok' if passed else 'FAILED':7} {name:12} {time.monotonic() - begun:5.1f} s  "
            tell(head + line.replace("\n", "\n" + " " * len(head)))
    if failed and server_log.exists():
        logs.append(f"\n==== the server ====\n{server_log.read_text(errors='replace')}")
    tell(f"{len(names) - failed} passed, {failed} failed, in {time.monotonic() - started:.0f} s")
    print(f"The report is in {report}")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="run", description=gpu_smoke.__doc__)
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"only these of {', '.join(STEPS)}"
    )
    parser.add_argument("--cpu", action="store_true", help="use the CPU in place of a GPU")
    parser.add_argument("--report", type=Path, default=Path("report.txt"), help="[%(default)s]")
    parser.add_argument("--seconds", type=float, default=240, help="for all steps [%(default)s]")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step = (STEPS | {"one_rank": one_rank})[options.step]
        line = step(Place(options.folder, not options.cpu))
        (options.folder / f"{options.step}.line").write_text(line)
        return
    chosen = set(options.steps or STEPS)
    if unknown := chosen - STEPS.keys():
        parser.error(f"there is no step {min(unknown)!r}; there are {', '.join(STEPS)}")
    chosen |= {"install", "serve"} | (
        {"native"} if chosen & {w.__name__ for w in WORKLOADS} else set()
    )
    with tempfile.TemporaryDirectory(prefix="teletensor-smoke-") as folder:
        # A worker that takes a uid of its own must still reach the installed libraries.
        Path(folder).chmod(0o755)
        names = [name for name in STEPS if name in chosen]
        place = Place(Path(folder), not options.cpu)
        sys.exit(0 if run_all(names, place, options.seconds, options.report.resolve()) else 1)
