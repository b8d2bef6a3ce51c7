"""Checks that every rank runs under torchrun, and that pytest then reports one by one."""

import json
import os
import subprocess
import sys
import traceback
import types

import torch


def torchrun(ranks, *words):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
        *words,
    ]


def run_checks(checks, own, folder):
    """In a rank. It stops at the first failure, since the others are then out of step."""
    failures = {}
    for name, function in checks.items():
        try:
            function(own)
            torch.remote.synchronize()
            failures[name] = None
        except BaseException:
            failures[name] = traceback.format_exc()
            raise
        finally:
            (folder / f"{own.rank}.json").write_text(json.dumps(failures))


def launch_checks(module, folder, servers):
    result = subprocess.run(
        torchrun(module.RANKS, module.__file__, folder, *(s.link for s in servers)),
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "SERVER_STATES": os.pathsep.join(str(s.state) for s in servers),
        },
        capture_output=True,
        text=True,
        timeout=280,
    )
    by_rank = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    assert len(by_rank) == module.RANKS, result.stderr
    return types.SimpleNamespace(by_rank=by_rank, result=result, folder=folder)


def assert_passed(checked, name):
    failures = [report.get(name, "it did not get here") for report in checked.by_rank]
    assert not any(failures), "\n".join(filter(None, failures))
