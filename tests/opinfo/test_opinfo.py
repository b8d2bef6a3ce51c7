"""PyTorch's own op samples, forward and backward, against a real server."""

import os
import re
import subprocess
import sys
from pathlib import Path

DEVICES = os.environ.get("TELETENSOR_TEST_DEVICES", "cpu:1")
UNSUPPORTED = {"to_sparse"}  # Remote tensors are dense.


def test_float32_ops_match_the_cpu():
    setup = f"import teletensor as t; t.connect(t.local_server({DEVICES!r}).link)"
    command = [sys.executable, Path(__file__).with_name("sweep.py"), "--backward"]
    command += ["--device=remote", f"--setup={setup}"]
    on_cpu = DEVICES.startswith("cpu")
    if not on_cpu:
        # The expected values come from the CPU, and a GPU rounds differently.
        command += ["--tolerance=1e-2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr)
    passed, failed = map(int, re.search(r"(\d+) passed, (\d+) failed", result.stdout).groups())
    assert passed >= 0.95 * (passed + failed) > 600
    if on_cpu:
        assert set(re.findall(r"^FAIL (\S+):", result.stdout, re.MULTILINE)) == UNSUPPORTED
