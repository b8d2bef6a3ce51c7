"""Runs the test suites, and closes with one line that counts them all."""

import argparse
import collections
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
SUITES = ("cpp", "python", "opinfo")


def command_for(suite: str, build: Path, report: Path) -> list[str]:
    if suite == "cpp":
        return [str(build / "tests/cpp-tests"), "--gtest_brief=1", f"--gtest_output=xml:{report}"]
    return [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", f"tests/{suite}"]


def run(suite: str, build: Path, arguments: list[str]) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = command_for(suite, build, report) + arguments
        status = subprocess.run(command, cwd=ROOT, check=False).returncode
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            marks = {child.tag for child in case}
            if marks & {"failure", "error"}:
                counts["failed"] += 1
            else:
                counts["skipped" if "skipped" in marks else "passed"] += 1
    if not counts["failed"] and (status != 0 or not counts["passed"]):
        print(f"the {suite} suite crashed or ran no test (status {status})")
        counts["failed"] = 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev test", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("suite", nargs="?", choices=SUITES)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for GoogleTest or pytest")
    options = parser.parse_args()
    total: collections.Counter[str] = collections.Counter()
    for suite in [options.suite] if options.suite else SUITES:
        print(f"== {suite}", flush=True)
        total += run(suite, options.build, options.arguments)
    skipped = f", {total['skipped']} skipped" if total["skipped"] else ""
    print(f"{total['passed']} passed, {total['failed']} failed{skipped}")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
