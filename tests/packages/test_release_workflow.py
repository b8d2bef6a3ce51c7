"""The release workflow, as far as it can be checked without a runner."""

import sys

from harness import ROOT, run_program
from places import INSTALLER

WORKFLOW = ROOT / ".github/workflows/release.yml"


def test_it_passes_actionlint(tmp_path):
    words = "create", "--yes", "--channel=conda-forge", f"--prefix={tmp_path}/tools"
    run_program(INSTALLER, *words, "actionlint", "shellcheck")
    linter = tmp_path / "tools/bin/actionlint", f"-shellcheck={tmp_path}/tools/bin/shellcheck"
    assert run_program(*linter, WORKFLOW) == ""


def test_cibuildwheel_takes_its_settings_and_makes_one_build_for_each_platform(tmp_path):
    (pinned,) = [word for word in WORKFLOW.read_text().split() if word.startswith("cibuildwheel==")]
    run_program(sys.executable, "-m", "pip", "install", f"--target={tmp_path}", pinned)
    tool = "env", f"PYTHONPATH={tmp_path}", sys.executable, "-m", "cibuildwheel"
    builds = [
        run_program(
            *tool, "--print-build-identifiers", f"--platform={system}", f"--archs={machine}"
        )
        for system, machine in (("linux", "x86_64"), ("linux", "aarch64"), ("macos", "arm64"))
    ]
    assert builds == ["cp311-manylinux_x86_64", "cp311-manylinux_aarch64", "cp311-macosx_arm64"]
