"""`torch.profiler`, and snapshots of memory. The benchmark `profile` has the times."""

import itertools
import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

import teletensor
from harness import SIMULATOR, cost_of, run_script, simulated_gpus, through_relay

BOTH = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]


def trace_of(profiler, folder):
    profiler.export_chrome_trace(str(folder / "trace.json"))
    return json.loads((folder / "trace.json").read_text())["traceEvents"]


def test_each_op_has_its_time_and_memory_on_the_server(device):
    x = torch.ones(512, 512, device=device, requires_grad=True)
    with profile(activities=BOTH, profile_memory=True) as profiler:
        with record_function("forward"):
            loss = (x @ x).neg().sum()
        loss.backward()
    rows = {row.key: row for row in profiler.key_averages()}
    assert (rows["aten::mm"].count, rows["aten::mm on the server"].count) == (3, 3)
    assert rows["aten::mm"].self_device_time_total == pytest.approx(
        rows["aten::mm on the server"].self_device_time_total
    )
    assert rows["aten::mm"].self_device_memory_usage == 3 * x.nbytes
    inside = [
        each for each in profiler.events() if each.cpu_parent and each.cpu_parent.name == "forward"
    ]
    assert rows["forward"].device_time_total == pytest.approx(
        sum(each.device_time_total for each in inside)
    )
    assert min(each.device_time_total for each in inside) > 0
    assert "Self REMOTE" in profiler.key_averages().table(sort_by="self_device_time_total")


def test_the_trace_has_the_servers_work_after_its_launch_and_inside_the_wait(server, tmp_path):
    device = teletensor.connect(through_relay(server.link, rtt_ms=60)[1])
    with profile(activities=BOTH) as profiler:
        x = torch.ones(64, 64).to(device)
        (x @ x).cpu()
    events = [each for each in trace_of(profiler, tmp_path) if each.get("ph") == "X"]
    by_name = {each["name"]: each for each in reversed(events)}
    work = [by_name[name] for name in ("Memcpy HtoD", "aten::mm on the server", "Memcpy DtoH")]
    assert len({each["pid"] for each in work} - {by_name["aten::mm"]["pid"]}) == 1
    assert [each["ts"] for each in work] == sorted(each["ts"] for each in work)
    assert work[1]["ts"] >= by_name["aten::mm"]["ts"]
    wait = by_name["teletensor::wait"]
    assert wait["dur"] >= 60_000
    assert wait["ts"] < work[2]["ts"]


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_schedule_gives_each_cycle_its_own_ops(device, accumulates):
    x, cycles = torch.ones(8, device=device), []

    def collect(profiler):
        cycles.append([each.name for each in profiler.events() if each.name.endswith("server")])

    plan = torch.profiler.schedule(wait=1, warmup=1, active=1)
    with profile(
        activities=BOTH, schedule=plan, acc_events=accumulates, on_trace_ready=collect
    ) as profiler:
        for op in (torch.sin, torch.cos, torch.tan, torch.exp, torch.log, torch.neg):
            op(x)
            profiler.step()
    first, second = ["aten::tan on the server"], ["aten::neg on the server"]
    assert list(map(sorted, cycles)) == [first, second + first * accumulates]


def test_off_it_costs_nothing_and_on_it_adds_no_wait_to_a_step(device):
    x = torch.ones(8, device=device)

    def step():
        for _ in range(200):
            x.neg_()
        x.cpu()

    step()
    before = cost_of(device, step)
    with profile(activities=BOTH):
        during = cost_of(device, step)
    assert during.round_trips == before.round_trips == 1
    with profile(activities=[ProfilerActivity.CPU]):
        step()
    step()
    # The server has timed nothing since, so there is nothing to fetch.
    assert cost_of(device, teletensor._C.finish_profile).round_trips == 0


def test_a_replay_is_one_event(device):
    x = torch.ones(8, device=device)
    with torch.remote.graph() as graph:
        x.neg_().add_(1)
    with profile(activities=BOTH) as profiler:
        graph.replay()
    assert [each.name for each in profiler.events() if each.name.endswith("server")] == [
        "teletensor::replay on the server"
    ]


def test_a_failed_op_raises_at_the_end_and_the_next_profile_is_clean(device):
    x = torch.ones(2, device=device)
    with pytest.raises(IndexError), profile(activities=BOTH):
        x[x.long() + 5]
    with profile(activities=BOTH) as profiler:
        x.neg()
    assert [each.name for each in profiler.events() if each.name.endswith("server")] == [
        "aten::neg on the server"
    ]


def test_cudas_profiler_and_snapshots(shared_server, tmp_path):
    script = f"""
        import pickle, torch, teletensor
        teletensor.use_as_cuda()
        from torch.cuda import _memory_viz
        from torch.profiler import ProfilerActivity, profile

        torch.cuda.memory._record_memory_history()
        def make():
            return torch.ones(256, 256, device="cuda")
        x = make()
        for options in ({{"activities": [ProfilerActivity.CUDA]}}, {{}}):
            with profile(**options) as profiler:
                x @ x
            assert "Self CUDA" in profiler.key_averages().table(sort_by="cuda_time_total")
            (product,) = (each for each in profiler.events() if each.name == "aten::mm")
            assert product.device_time_total > 0
        torch.cuda.memory._dump_snapshot("{tmp_path}/snapshot")
        snapshot = pickle.load(open("{tmp_path}/snapshot", "rb"))
        (segment,) = snapshot["segments"]
        assert "make" in [frame["name"] for frame in segment["frames"]]
        assert "256.0KiB" in _memory_viz.segsum(snapshot)
        actions = [each["action"] for each in snapshot["device_traces"][0]]
        print(*(each for each in actions if each in ("alloc", "free_completed")))
    """
    assert run_script(script, shared_server.link) == "alloc" + " alloc free_completed" * 2


def test_an_op_whose_values_the_client_also_works_out_counts_once(shared_server, monkeypatch):
    monkeypatch.delenv("TELETENSOR_KNOWN_VALUES")
    script = """
        import torch, teletensor
        x = torch.arange(4, device=teletensor.connect())
        with torch.profiler.profile() as profiler:
            x.cumsum(0)
        sums = [each for each in profiler.events() if each.name == "aten::cumsum"]
        print([each.device_time_total > 0 for each in sums])
    """
    assert run_script(script, shared_server.link) == "[True]"


@pytest.mark.skipif(not SIMULATOR.exists(), reason="this build has no CUDA")
def test_a_gpu_is_timed_by_events_beyond_those_that_a_worker_leaves_unread(monkeypatch):
    for name, value in simulated_gpus(gpus=2).items():
        monkeypatch.setenv(name, value)
    with teletensor.local_server("cuda:0,1") as server:
        first = teletensor.connect(server.link).index
        tensors = [torch.ones(2, device=f"remote:{first + each}") for each in range(2)]
        with profile(activities=BOTH) as profiler:
            for x in tensors * 1500:
                x.neg_()
    for x in tensors:
        spans = [
            each.time_range
            for each in profiler.events()
            if each.name == "aten::neg_ on the server" and each.device_index == x.device.index
        ]
        assert len(spans) == 1500
        # CUDA gives each difference as a float of milliseconds.
        assert all(a.start <= a.end <= b.start + 1 for a, b in itertools.pairwise(spans))
