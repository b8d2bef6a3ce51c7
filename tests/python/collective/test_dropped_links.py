"""Tensors cross between two servers while the links between those are cut."""

import contextlib
import random

import pytest
import torch

import teletensor
from harness import free_port
from slow_link import SlowLink


@pytest.fixture(scope="module")
def pair():
    """Two devices, whose servers reach each other only through relays."""
    with contextlib.ExitStack() as stack:
        devices, relays = [], []
        for port in (free_port(), free_port()):
            relays.append(SlowLink(port))
            addresses = {
                "listen": f"127.0.0.1:{port}",
                "peer_address": f"127.0.0.1:{relays[-1].port}",
            }
            server = stack.enter_context(teletensor.local_server(**addresses))
            devices.append(teletensor.connect(server.link))
        torch.ones(1, device=devices[0]).to(devices[1]).item()
        yield devices, relays


def there_and_back(devices, values):
    return (values.to(devices[0]).to(devices[1]) + 1).to(devices[0]).cpu()


def test_cuts_at_seeded_bytes_lose_and_repeat_nothing(pair):
    devices, relays = pair
    draw, values = random.Random(0), torch.arange(1 << 22)
    for relay in relays:
        start = relay.bytes_up + relay.bytes_down
        relay.cut_points = sorted(draw.sample(range(start, start + values.nbytes), 4))
    assert there_and_back(devices, values).equal(values + 1)
    assert [relay.cut_points for relay in relays] == [[], []]


@pytest.mark.parametrize("silenced", [[0], [0, 1]])
def test_connections_that_fall_silent_are_replaced(pair, silenced):
    devices, relays = pair
    for index in silenced:
        relays[index].blackhole()
    values = torch.arange(1 << 18)
    assert there_and_back(devices, values).equal(values + 1)
