"""PyTorch's own op samples against a real server.

`./dev test` runs the first few samples of each op, and `./dev test opinfo` all of them.
"""

import contextlib
import tomllib
from pathlib import Path

import pytest
import torch

import teletensor
from sweep import CHOSEN, DEVICES, SAMPLES, Sweep, WrongValueError, all_ops, chosen_ops

NATIVE = DEVICES.partition(":")[0]
UNSUPPORTED = tomllib.loads(Path(__file__).with_name("unsupported.toml").read_text())
# The check, its dtype, and the fewest ops that it must find samples for.
SWEEPS = {
    "float32": (Sweep.values, torch.float32, 600),
    "bfloat16": (Sweep.values, torch.bfloat16, 500),
    "float16": (Sweep.values, torch.float16, 500),
    "mixed": (Sweep.mixed, torch.float32, 100),
    "int64": (Sweep.values, torch.int64, 400),
    "known_values": (Sweep.values, torch.int64, 400),
    "complex64": (Sweep.values, torch.complex64, 300),
    "in_place": (Sweep.in_place, torch.float32, 100),
    "complex_in_place": (Sweep.in_place, torch.complex64, 60),
    "out": (Sweep.out, torch.float32, 250),
    "invalid": (Sweep.invalid, torch.float32, 100),
}

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def link():
    with teletensor.local_server(DEVICES) as server:
        yield server.link


def test_each_entry_names_an_op_and_its_reason():
    assert UNSUPPORTED.keys() <= {op.full_name for op in all_ops()}
    for entry in UNSUPPORTED.values():
        assert entry["reason"]
        assert set(entry["sweeps"]) <= SWEEPS.keys()


@pytest.mark.parametrize("name", SWEEPS)
def test_ops_match_native_pytorch(link, name, capsys, monkeypatch):
    # In all the others, every result comes from the server.
    monkeypatch.setenv("TELETENSOR_KNOWN_VALUES", str(name == "known_values"))
    check, dtype, fewest = SWEEPS[name]
    listed = {
        op
        for op, entry in UNSUPPORTED.items()
        if name in entry["sweeps"] and entry.get("only", NATIVE) == NATIVE
    }
    passed = samples = ops_sent = 0
    errors, wrong = {}, {}
    for op in chosen_ops():
        device = teletensor.connect(link)  # A new session, if the last op has ended its own.
        limit = None if op.full_name in listed else SAMPLES
        # A GPU's atomic sums come out differently from run to run.
        tolerance = 2**-6 if NATIVE == "cuda" and dtype.itemsize == 2 else None
        sweep = Sweep(device, dtype, limit, tolerance, NATIVE)
        before = teletensor.stats(device).ops
        try:
            count = check(sweep, op)
            passed, samples = passed + (count > 0), samples + count
        except Exception as error:
            found = wrong if isinstance(error, WrongValueError) else errors
            found[op.full_name] = " ".join(repr(error).split())[:400]
            with contextlib.suppress(Exception):
                torch.remote.synchronize(device)
        ops_sent += teletensor.stats(device).ops - before
    total = passed + len(errors) + len(wrong)
    with capsys.disabled():
        print(f"\n{name}: {passed} of {total} ops pass, with {samples} samples")
    for op, error in (errors | wrong).items():
        print(op, error)
    assert total >= fewest or CHOSEN
    assert ops_sent >= samples / 4
    assert (set(wrong), set(errors)) == (set(), listed & set(CHOSEN or listed))
