"""Three servers with 1, 2 and 3 devices, each a host of its own."""

import contextlib
import os
import subprocess
import sys
import time
import types

import pytest

import network
from harness import BUILD, invite, serving

pytestmark = pytest.mark.skipif(
    not network.available(), reason="needs iproute2, util-linux and user namespaces"
)


@pytest.fixture
def cluster(tmp_path):
    with network.Network(hosts=3) as hosts, contextlib.ExitStack() as stack:
        links, servers = [], []
        for i, host in enumerate(hosts.hosts):
            state = tmp_path / str(i)
            state.mkdir(mode=0o700)
            (state / "config.toml").write_text(
                f'listen = "0.0.0.0:{7447 + i}"\n'
                f'advertise = "{hosts.client_address(i)}"\n'
                f'peer_address = "{hosts.peer_address(i)}"\n'
                f'peers = ["{hosts.PEERS}"]\n'
                "threads = 1\n"
            )
            servers.append(stack.enter_context(serving(state, devices=i + 1, before=host.enter)))
            links.append(invite(state, "ana"))
        yield types.SimpleNamespace(network=hosts, links=links, servers=servers, folder=tmp_path)


def test_every_operation_and_strategy_is_right_and_no_client_moves_the_tensors(cluster):
    tests = "--gtest_filter=ThreeServers.*:Collective.*/ThreeServers:Distributed.*/ThreeServers"
    result = subprocess.run(
        [*cluster.network.hub.enter, BUILD / "tests/library-tests", tests],
        env={**os.environ, "TELETENSOR_TEST_LINKS": " ".join(cluster.links)},
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert result.returncode == 0, result.stdout
    for name in ("EveryStrategyGivesTheSameResults", "NoClientMovesAHundredthOfTheTensor"):
        assert any("OK" in line and name in line for line in result.stdout.splitlines())


# For each line "STORE RANK RANKS ROUNDS": forms a group, and all-reduces over a ring that often.
RANK = """
import sys, torch, teletensor, torch.distributed as dist
for line in sys.stdin:
    store, rank, ranks, rounds = line.split()
    rank, ranks = int(rank), int(ranks)
    device = teletensor.connect()
    dist.init_process_group("teletensor", f"file://{store}", world_size=ranks, rank=rank)
    try:
        for round in range(int(rounds)):
            x = torch.ones(8 << 20, device=device)
            dist.all_reduce(x)
            assert x.min().item() == x.max().item() == ranks
            if round == 0:
                print("reducing")
        print("done")
    except teletensor.Error as error:
        print(type(error).__name__, str(error).splitlines()[0])
    dist.destroy_process_group()
"""


def test_a_cut_link_and_a_killed_server_fail_every_caller_and_a_new_group_works(cluster):
    with contextlib.ExitStack() as stack:
        ranks = []
        for link in cluster.links:
            process = subprocess.Popen(
                [*cluster.network.hub.enter, sys.executable, "-u", "-c", RANK],
                env={**os.environ, "TELETENSOR_SERVER": link},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)

        def outcomes(name, members, rounds, fault=lambda: None):
            for rank, process in enumerate(members):
                print(
                    cluster.folder / name,
                    rank,
                    len(members),
                    rounds,
                    file=process.stdin,
                    flush=True,
                )
            assert [process.stdout.readline() for process in members] == ["reducing\n"] * len(
                members
            )
            fault()
            start = time.monotonic()
            lines = [process.stdout.readline().strip() for process in members]
            # The silence limit is 10 s, and the group's own timeout half an hour.
            assert time.monotonic() - start < 60
            return lines

        cut = outcomes("cut", ranks, 10_000, lambda: cluster.network.set_cut(2, True))
        assert all(line.startswith("PeerError") and "silent for 10" in line for line in cut), cut
        assert all("rank 2 (on 10.2.0.3:7449)" in line for line in cut[:2]), cut
        cluster.network.set_cut(2, False)
        assert outcomes("mended", ranks, 2) == ["done"] * 3

        killed = outcomes("killed", ranks, 10_000, cluster.servers[1].kill)
        assert killed[1].startswith("SessionEndedError"), killed
        assert all(
            line.startswith("PeerError rank 1 (on 10.2.0.2:7448)") for line in killed[::2]
        ), killed
        assert outcomes("survivors", ranks[::2], 2) == ["done"] * 2
