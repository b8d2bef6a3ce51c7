"""Runs `serve` or `doctor` to its end, on a machine that variables describe."""

import os
import re
import subprocess


def run(state, *words, **variables):
    flags = ["--listen=127.0.0.1:0", "--stop-at-end-of-input"] if words[0] == "serve" else []
    result = subprocess.run(
        ["teletensor", *words, *flags, f"--state={state}"],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        input="",
        capture_output=True,
        text=True,
        timeout=120,
    )
    return result.returncode, result.stdout + result.stderr


def expect_refusal(state, devices, cause, **variables):
    for verb in ("serve", "doctor"):
        code, output = run(state, verb, f"--devices={devices}", **variables)
        assert code == 1
        assert re.search(cause, output), output
        assert "serving" not in output
