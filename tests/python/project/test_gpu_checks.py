"""The smoke test and the full check for a GPU machine, with the CPU as their device."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_check
from gpu_smoke.place import Place
from gpu_smoke.runner import run_step
from gpu_smoke.steps import STEPS
from harness import ROOT


def smoke(folder, *words):
    report = folder / "report.txt"
    command = [sys.executable, "-m", "gpu_smoke", f"--report={report}", *words]
    status = subprocess.run(
        command, cwd=ROOT / "tools", capture_output=True, timeout=900
    ).returncode
    text = report.read_text()
    steps = re.findall(r"^(ok|FAILED) +(\w+) +[\d.]+ s", text, re.MULTILINE)
    return status, {name: outcome for outcome, name in steps}, text


@pytest.mark.timeout(900)
def test_every_step_of_the_smoke_passes(tmp_path):
    pytest.importorskip("transformers")
    status, outcomes, text = smoke(tmp_path, "--cpu", "--seconds=800")
    assert (status, outcomes) == (0, dict.fromkeys(STEPS, "ok")), text
    assert "Inductor's code gives" in text


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a driver")
def test_later_steps_run_after_a_failure_and_the_report_has_each_log(tmp_path):
    status, outcomes, text = smoke(tmp_path, "doctor", "index")
    assert status == 1
    assert outcomes == {"install": "ok", "doctor": "FAILED", "serve": "FAILED", "index": "FAILED"}
    for section in ("doctor", "the server"):
        assert "NVIDIA driver" in text.split(f"==== {section} ====")[1].split("====")[0]


def test_a_step_that_overruns_is_ended_and_says_where_it_was(tmp_path):
    place = Place(tmp_path, on_gpu=False)
    (tmp_path / "server.log").touch()  # Its link never comes.
    passed, line, log = run_step("serve", place, 3)
    assert (passed, line) == (False, "it has run out of its 3 s")
    assert "in serve" in log


def test_a_newer_bundle_touches_only_the_files_that_have_changed(tmp_path):
    bundle, kept = tmp_path / "bundle", tmp_path / "kept"
    (bundle / "folder").mkdir(parents=True)
    for name in ("same", "changed", "folder/gone"):
        (bundle / name).write_text("old")
    gpu_check.mirror(bundle, kept)
    for name in ("same", "changed"):
        os.utime(kept / name, (1, 1))
    (bundle / "folder/gone").unlink()
    (bundle / "changed").write_text("new")
    os.utime(bundle / "changed", (0, 0))
    gpu_check.mirror(bundle, kept)
    assert (kept / "same").stat().st_mtime == 1
    assert (kept / "changed").stat().st_mtime > 1
    assert (kept / "changed").read_text() == "new"
    assert list((kept / "folder").iterdir()) == []


def test_the_checks_parts_run_each_python_test_once(monkeypatch, tmp_path):
    (tmp_path / "source").symlink_to(ROOT)
    monkeypatch.setattr(gpu_check, "BUNDLE", tmp_path)
    shares = [words for name, words in gpu_check.parts(True).items() if name.startswith("python")]
    for path in ROOT.glob("tests/python/*/test_*.py"):
        assert sum(f"--ignore={path.relative_to(ROOT)}" not in words for words in shares) == 1
