import contextlib
import fcntl
import os
from pathlib import Path

import psutil
import pytest
import torch

import teletensor

# The GPU check sets this to "cuda:0", and the same tests then run on a GPU.
DEVICES = os.environ.get("TELETENSOR_TEST_DEVICES", "cpu:1")
# Or a test that reads small integers back would not reach its server.
os.environ["TELETENSOR_KNOWN_VALUES"] = "0"


@pytest.fixture(scope="module")
def known_values():
    """The default that users have."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TELETENSOR_KNOWN_VALUES")
        yield


@pytest.fixture(scope="session")
def shared_server():
    with teletensor.local_server(DEVICES) as server:
        yield server


@pytest.fixture
def device(shared_server):
    """A device that tests share. Each must leave it without a pending error."""
    device = teletensor.connect(shared_server.link)
    yield device
    torch.remote.synchronize(device)


@pytest.fixture
def server():
    """A server of the test's own, to do with as it likes."""
    with teletensor.local_server(DEVICES) as server:
        yield server


@pytest.fixture
def spare_gibibytes():
    """The machine's free memory, for one test at a time, since test files run in parallel."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield psutil.virtual_memory().available >> 30


@pytest.fixture(scope="module")
def servers():
    """Two, for a module's ranks to share."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(teletensor.local_server(DEVICES, threads=1)) for _ in range(2)]
