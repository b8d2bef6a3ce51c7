"""The paced loops' tests, with other versions of transformers than the environment's."""

import os
import sys

import pytest

from harness import run_program

pytestmark = pytest.mark.timeout(1200)
TESTS = [f"tests/python/package/test_{name}.py" for name in ("generation", "training_loops")]


# The last before its cache was renamed, and the newest that is known.
@pytest.mark.parametrize("version", ["5.23", "5.27"])
def test_its_loops_are_paced_and_give_the_stock_results(version, tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", f"--target={tmp_path}"]
    run_program(*pip, f"transformers=={version}.*", seconds=600)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    found = run_program(sys.executable, "-c", "import transformers as t; print(t.__version__)")
    assert found.startswith(f"{version}.")
    run_program(sys.executable, "-m", "pytest", *TESTS, "-k", "not lightning", seconds=900)
    choosers = "tests/python/package/test_choosers.py"
    run_program(sys.executable, "-m", "pytest", choosers, "-k", "device_map", seconds=300)
