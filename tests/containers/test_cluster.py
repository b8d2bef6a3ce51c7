"""Three servers and a client, each in a container of its own."""

import os
import re
import subprocess
import textwrap
import types
from pathlib import Path

import pytest

from harness import ROOT, eventually, finish, parts, run_program

# The first test may have to build the images.
pytestmark = pytest.mark.timeout(300, func_only=True)
SERVERS = ("server1", "server2", "server3")


def start(cluster, *names):
    for name in names:
        cluster.start(name)
    eventually(lambda: all(map(cluster.is_healthy, names)), seconds=120)


@pytest.fixture(scope="module")
def lab(make_cluster):
    with make_cluster() as cluster:
        links = [finish(cluster.run(name, "invite", "owner")) for name in SERVERS]
        start(cluster, *SERVERS)

        def client(source, *words):
            variables = {"TELETENSOR_SERVER": links[0], "LINKS": " ".join(links)}
            command = ["python", "-u", "-c", textwrap.dedent(source), *words]
            return cluster.run("client", *command, variables=variables)

        yield types.SimpleNamespace(cluster=cluster, links=links, client=client)


def test_links_made_before_the_first_start_carry_the_advertised_address(lab):
    later = finish(lab.cluster.run("server2", "invite", "ana"))
    found = [(parts(link).host, parts(link).port) for link in (*lab.links, later)]
    assert found == [(name, 7447) for name in (*SERVERS, "server2")]
    assert "bandwidth" in finish(lab.cluster.run("client", "teletensor", "doctor", later))


def test_workers_are_confined_and_servers_reach_their_peers(lab):
    report = finish(lab.cluster.run("server1", "doctor"))
    assert "seccomp" in report
    assert re.findall(r"ok +peer (\w+)", report) == list(SERVERS)


def test_a_server_has_torchvisions_ops_and_the_tuned_cpu_backend(lab):
    script = """
        import torch, torchvision, teletensor
        boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]]).to(teletensor.connect())
        print(torchvision.ops.nms(boxes, boxes[:, 3], 0.5).tolist())
    """
    assert finish(lab.client(script)) == "[2, 1]"
    assert "the cpu backend: it has oneDNN" in finish(lab.cluster.run("server1", "doctor"))


def test_inference_and_training_match_the_clients_cpu(lab):
    script = """
        import copy, torch, teletensor
        device = teletensor.connect()
        layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
        x, y = torch.randn(2, 8, 10, 32)
        results = []
        for where in ("cpu", device):
            model = copy.deepcopy(layer).to(where)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            seen = [model(x.to(where)).detach().cpu()]
            for _ in range(10):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(model(x.to(where)), y.to(where))
                loss.backward()
                optimizer.step()
                seen.append(loss.item())
            results.append(seen)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        print(teletensor.stats(device).ops)
    """
    assert int(finish(lab.client(script))) > 500


# Among three, 256 floats go by a tree and a million by a ring.
RANKS = """
    import os, sys, torch, teletensor, torch.distributed as dist, multiprocessing

    def reduce(rank, name, rounds):
        device = teletensor.connect(os.environ["LINKS"].split()[rank])
        dist.init_process_group("teletensor", f"file:///tmp/{name}", world_size=3, rank=rank)
        try:
            for round in range(rounds):
                for length in (256, 1 << 20):
                    values = torch.arange(length, device=device, dtype=torch.float32)
                    x = values * (rank + 1)
                    dist.all_reduce(x)
                    assert x.equal(values * 6)
                if round == 0:
                    assert teletensor.stats(device).bytes_sent < 100_000
                    sys.stdout.write("reducing\\n")
            sys.stdout.write("done\\n")
        except teletensor.PeerError as error:
            sys.stdout.write(f"rank {rank}: {str(error).splitlines()[0]}\\n")
        dist.destroy_process_group()
        assert torch.ones(3, device=device).sum().item() == 3

    name, fork = os.urandom(8).hex(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=reduce, args=(i, name, int(sys.argv[1]))) for i in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
"""


def test_trees_and_rings_cross_hosts_and_not_the_client(lab):
    assert finish(lab.client(RANKS, "3")).split().count("done") == 3


def test_a_partition_fails_the_group_and_the_sessions_outlive_it(lab):
    ranks = lab.client(RANKS, "100000")
    assert [ranks.stdout.readline() for _ in SERVERS] == ["reducing\n"] * 3
    lab.cluster.set_cut("server3", True)
    try:
        errors = sorted(ranks.stdout.readline() for _ in range(2))
    finally:
        lab.cluster.set_cut("server3", False)
    for rank, error in enumerate(errors):
        assert error.startswith(f"rank {rank}: ")
        assert "server3:7447" in error
    assert finish(ranks).startswith("rank 2: ")
    assert finish(lab.client(RANKS, "1")).split().count("done") == 3


def test_a_restart_drains_and_keeps_links_and_cache(lab):
    script = """
        import torch, teletensor
        weights = torch.randn(4 << 20, generator=torch.Generator().manual_seed(0))
        moved = weights.to(teletensor.connect())
        assert moved.cpu().equal(weights)
        print(teletensor.stats(moved.device).bytes_sent / weights.nbytes)
        input()
        print(moved.add_(1).cpu().equal(weights + 1))
    """

    def release(client):
        print(file=client.stdin, flush=True)
        assert finish(client) == "True"

    first = lab.client(script)
    assert float(first.stdout.readline()) > 1
    lab.cluster.terminate("server1")
    assert "it will stop within 20 s" in first.stderr.readline()
    release(first)
    status, log = lab.cluster.wait("server1")
    assert (status, "draining" in log, "teletensor://" in log) == (0, True, False)
    start(lab.cluster, "server1")
    second = lab.client(script)
    assert float(second.stdout.readline()) < 0.01
    release(second)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"read_only_volumes": True}, r"/var/lib/teletensor: read-only file system"),
        ({"variables": {"TELETENSOR_DEVICES": "cuda:all"}}, "needs the NVIDIA driver.*--gpus"),
    ],
)
def test_a_server_that_cannot_work_exits_with_the_cause(make_cluster, options, cause):
    if "variables" in options and Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has a GPU")
    with make_cluster() as cluster:
        server = cluster.run("server1", "serve", **options)
        _, errors = server.communicate(timeout=60)
    assert server.returncode == 1
    assert re.search(cause, errors)


@pytest.mark.skipif("TELETENSOR_TEST_REFERENCES" not in os.environ, reason="it needs ./dev's tools")
def test_the_files_pass_their_linters():
    hadolint = Path(os.environ["TELETENSOR_TEST_REFERENCES"], "bin/hadolint")
    assert run_program(hadolint, "docker/Dockerfile") == ""
    for file in (ROOT / "docker").glob("*.yaml"):
        result = subprocess.run(
            ["docker-compose", f"--file={file}", "config", "--quiet"],
            env=os.environ | {"TELETENSOR_ADVERTISE": "gpu", "RENDER_GID": "109"},
            capture_output=True,
            text=True,
        )
        assert (result.returncode, result.stderr) == (0, ""), file
