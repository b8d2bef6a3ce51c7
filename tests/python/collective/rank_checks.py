"""What each rank of test_distributed.py runs, under torchrun: `rank_checks.py REPORTS LINK...`.

It runs every check in turn, and writes what failed to a file of its own in the folder REPORTS.
"""

import datetime
import itertools
import os
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import teletensor
from harness import cost_of, status
from ranks_harness import run_checks

RANKS = 3
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class Rank:
    def __init__(self, links):
        self.rank = int(os.environ["RANK"])
        self.device = teletensor.connect(links[self.rank % len(links)])
        dist.init_process_group("teletensor", timeout=datetime.timedelta(seconds=60))
        self.gloo = dist.new_group(backend="gloo")

    def same_as_gloo(self, calls):
        """`calls(tensor, group)` makes tensors with `tensor`, and returns those to compare."""
        results = []
        for device, group in ((self.device, None), ("cpu", self.gloo)):
            generator = torch.Generator().manual_seed(self.rank)

            def tensor(*shape, dtype=torch.float32, device=device, generator=generator):
                return torch.randint(1, 5, shape, generator=generator).to(device, dtype)

            results.append([result.cpu() for result in calls(tensor, group)])
        torch.testing.assert_close(*results, rtol=0, atol=0)


@check
def all_reduce_equals_gloos(own):
    dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8]
    ops = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT]
    cases = [
        *itertools.product(dtypes, ops),
        *itertools.product([torch.int32], [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]),
        (torch.complex64, ReduceOp.SUM),
        (torch.bool, ReduceOp.MAX),
        (torch.float32, ReduceOp.AVG),
    ]

    def calls(tensor, group):
        for (dtype, op), length in itertools.product(cases, [0, 1, 5, 300_001]):
            x = tensor(length, dtype=dtype)
            dist.all_reduce(x, op, group)
            yield x

    own.same_as_gloo(calls)


@check
def rooted_calls_equal_gloos(own):
    def calls(tensor, group):
        for root, length in itertools.product(range(RANKS), [3, 400_000]):
            at_root = own.rank == root
            copied, reduced, part, share = (tensor(length) for _ in range(4))
            parts = [tensor(length) for _ in range(RANKS)]
            dist.broadcast(copied, root, group)
            dist.reduce(reduced, root, ReduceOp.SUM, group)
            dist.scatter(share, parts if at_root else None, root, group)
            dist.gather(part, parts if at_root else None, root, group)
            yield from [copied, share, *([reduced, *parts] if at_root else [])]

    own.same_as_gloo(calls)


@check
def gathers_and_exchanges_equal_gloos(own):
    def calls(tensor, group):
        for rows in (2, 90_000):
            listed = [tensor(rows, 2) for _ in range(RANKS)]
            joined, even = tensor(RANKS * rows, 2), tensor(RANKS * rows, 2)
            share, other_share = tensor(rows, 2), tensor(rows, 2)
            dist.all_gather(listed, tensor(rows, 2), group)
            dist.all_gather_into_tensor(joined, tensor(rows, 2), group)
            dist.reduce_scatter_tensor(share, tensor(RANKS * rows, 2), ReduceOp.MAX, group)
            dist.reduce_scatter(other_share, [tensor(rows, 2) for _ in listed], group=group)
            dist.all_to_all_single(even, tensor(RANKS * rows, 2), group=group)
            sent = [(own.rank + 2 * other) % 3 * rows for other in range(RANKS)]
            due = [(other + 2 * own.rank) % 3 * rows for other in range(RANKS)]
            uneven = tensor(sum(due), 2)
            dist.all_to_all_single(uneven, tensor(sum(sent), 2), due, sent, group)
            yield from [*listed, joined, share, other_share, even, uneven]

    own.same_as_gloo(calls)


@check
def sends_equal_gloos(own):
    def calls(tensor, group):
        after, before = (own.rank + 1) % RANKS, (own.rank - 1) % RANKS
        # Parts of one buffer, as in a halo exchange, with the tags in opposite orders.
        halo = tensor(4, 200_000)
        batch = [
            dist.P2POp(dist.irecv, halo[0], before, group, tag=1),
            dist.P2POp(dist.irecv, halo[1], before, group, tag=2),
            dist.P2POp(dist.isend, halo[2], after, group, tag=2),
            dist.P2POp(dist.isend, halo[3], after, group, tag=1),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        token = tensor(3)
        if own.rank > 0:
            assert dist.recv(token, before, group) == before
        if own.rank < RANKS - 1:
            dist.send(token + 1, after, group)
        return halo, token

    own.same_as_gloo(calls)


@check
def lists_of_unequal_tensors_and_calls_in_place(own):
    def filled(length, value):
        return torch.full((length,), value, device=own.device)

    outputs = [filled(other + own.rank, 0) for other in range(RANKS)]
    dist.all_to_all(outputs, [filled(to + own.rank, 10 * own.rank + to) for to in range(RANKS)])
    assert [x.tolist() for x in outputs] == [
        [10 * other + own.rank] * (other + own.rank) for other in range(RANKS)
    ]
    whole = filled(RANKS * 2, own.rank)
    dist.all_gather_into_tensor(whole, whole.chunk(RANKS)[own.rank])
    assert whole.tolist() == [0, 0, 1, 1, 2, 2]
    whole += 10 * own.rank
    dist.all_to_all_single(whole, whole)
    assert whole.tolist() == [own.rank + 10 * other for other in (0, 0, 1, 1, 2, 2)]


@check
def strided_tensors_change_only_their_own_elements(own):
    x = torch.tensor([[1, 2], [3, 4]] if own.rank == 2 else [[0, 0], [0, 0]], device=own.device)
    dist.broadcast(x[:, 0], src=2)
    assert x.tolist() == ([[1, 2], [3, 4]] if own.rank == 2 else [[1, 0], [3, 0]])
    y = torch.arange(6.0, device=own.device).view(2, 3).requires_grad_()
    dist.all_reduce(y.t()[::2], async_op=True).get_future().wait()
    assert y.tolist() == [[0, 1, 6], [9, 4, 15]]


@check
def objects_cross(own):
    gathered, sent = [None] * RANKS, [{"from": own.rank}, "x" * own.rank]
    dist.all_gather_object(gathered, sent[0])
    assert gathered == [{"from": rank} for rank in range(RANKS)]
    dist.broadcast_object_list(sent, src=2)
    assert sent == [{"from": 2}, "xx"]
    at_root = [None] * RANKS if own.rank == 1 else None
    dist.gather_object([own.rank] * own.rank, at_root, dst=1)
    assert at_root in (None, [[], [1], [2, 2]])
    share = [None]
    dist.scatter_object_list(share, at_root, src=1)
    assert share == [[own.rank] * own.rank]
    if own.rank == 0:
        dist.send_object_list(["hello"], dst=2)
    elif own.rank == 2:
        dist.recv_object_list(share, src=0)
        assert share == ["hello"]


@check
def subgroups_work_apart(own):
    for members in ([0, 2], [1, 2], [1]):
        group = dist.new_group(members)
        if own.rank in members:
            x = torch.tensor([10.0**own.rank], device=own.device)
            dist.all_reduce(x, group=group)
            dist.broadcast(x, src=members[-1], group=group)
            assert x.item() == sum(10**member for member in members)
            dist.destroy_process_group(group)


@check
def a_pending_call_holds_up_nothing_else_and_a_barrier_waits(own):
    x = torch.ones(4, device=own.device)
    work = dist.all_reduce(x, async_op=True) if own.rank != 1 else None
    assert torch.ones(9, device=own.device).sum().item() == 9
    if work is not None:
        assert not work.is_completed()
        with pytest.raises(teletensor.PeerError, match="still under way"):
            work.wait(datetime.timedelta(milliseconds=30))
    dist.barrier(own.gloo)
    work = work or dist.all_reduce(x, async_op=True)
    work.wait(datetime.timedelta(seconds=30))
    assert work.is_completed()
    assert x.tolist() == [RANKS] * 4

    time.sleep(0.3 * (own.rank == 1))
    times = [None] * RANKS
    entered = time.monotonic()
    dist.barrier()
    dist.all_gather_object(times, (entered, time.monotonic()), own.gloo)
    assert max(entered for entered, _ in times) < min(left for _, left in times)


@check
def a_mismatch_is_the_same_error_for_all_and_loses_nothing(own):
    for odd, kind in (((5, torch.float32), ValueError), ((4, torch.int32), TypeError)):
        length, dtype = odd if own.rank == 1 else (4, torch.float32)
        x = torch.ones(length, dtype=dtype, device=own.device)
        time.sleep(0.3 * (own.rank == 2))
        dist.all_reduce(x)
        with pytest.raises(kind, match=r"disagree on .* rank 0 \(on .* rank 1 \(on ") as raised:
            x.cpu()
        messages = [None] * RANKS
        dist.all_gather_object(messages, str(raised.value))
        assert len(set(messages)) == 1
        assert x.tolist() == [1] * length


@check
def one_ranks_own_mistake_reaches_the_others(own):
    def gather():
        whole = torch.zeros(7 if own.rank == 2 else 6, device=own.device)
        dist.all_gather_into_tensor(whole, torch.zeros(2, device=own.device))
        torch.remote.synchronize()

    def reduce_poison():
        index = torch.tensor([9 * own.rank], device=own.device)
        dist.all_reduce(torch.ones(10, device=own.device)[index])
        torch.remote.synchronize()

    with pytest.raises(ValueError, match=r"\[7\] can't be split evenly among 3 ranks"):
        gather()
    if not os.environ.get("TELETENSOR_TEST_DEVICES", "").startswith(("cuda", "rocm")):
        with pytest.raises(IndexError, match="18" if own.rank == 2 else "failed at rank 2"):
            reduce_poison()
    with pytest.raises(NotImplementedError, match="pass src"):
        dist.recv(torch.zeros(1, device=own.device))


@check
def a_thousand_calls_take_no_round_trip_and_flat_memory(own):
    states = os.environ["SERVER_STATES"].split(os.pathsep)
    pids = [session["pid"] for state in states for session in status(state)["sessions"]]
    processes = [psutil.Process(pid) for pid in (os.getpid(), *pids)]

    def thousand():
        for i in range(1000):
            x = torch.full((16_384,), float(i), device=own.device)
            dist.all_reduce(x, async_op=i % 2 == 0)
            total.add_(x[-1])

    memory = []
    for _ in range(2):
        total = torch.zeros((), device=own.device)
        assert cost_of(own.device, thousand).round_trips == 0
        assert total.item() == RANKS * 999 * 500
        dist.barrier()
        memory.append([process.memory_info().rss for process in processes])
    # Each rank's tensors add up to 62 MiB.
    assert all(after - before < 8 << 20 for before, after in zip(*memory, strict=True))


@check
def a_strided_result_arrives_at_a_synchronize_or_a_barrier_without_its_wait(own):
    for finish in (torch.remote.synchronize, dist.barrier):
        x = torch.ones(2, 2, 2, 2).to(own.device, memory_format=torch.channels_last)
        dist.all_reduce(x, async_op=True)
        finish()
        assert x.eq(RANKS).all()


@check
def a_half_precision_mean_does_not_overflow(own):
    values = torch.tensor([40000.0, 2**-24, own.rank] * RANKS, dtype=torch.float16)
    whole, part, root = (each.to(own.device) for each in (values, values[:3], values))
    dist.reduce_scatter_tensor(part, whole, ReduceOp.AVG)
    dist.all_reduce(whole, ReduceOp.AVG)
    dist.reduce(root, 0, ReduceOp.AVG)
    for result in (part, whole[:3], *[root[:3]] * (own.rank == 0)):
        assert result.tolist() == [40000, 2**-24, 1]


@check
def sync_batch_norm_equals_batch_norm_over_all_ranks(own):
    torch.manual_seed(0)
    whole = torch.randn(RANKS, 2, 4, 3)
    results = []
    for norm, x in (
        (torch.nn.BatchNorm1d(4), whole.flatten(0, 1)),
        (torch.nn.SyncBatchNorm(4, device=own.device), whole[own.rank].to(own.device)),
    ):
        y = norm(x.requires_grad_())
        y.sin().sum().backward()
        results.append([y, x.grad, norm.running_var])
    expected, actual = results
    expected[:2] = [each.unflatten(0, (RANKS, 2))[own.rank] for each in expected[:2]]
    torch.testing.assert_close(actual, expected, check_device=False)


@check
def premul_sum_scales_each_ranks_own_part_and_leaves_its_input(own):
    for factor in (own.rank + 1.0, torch.tensor([own.rank + 1.0], device=own.device)):
        op = dist._make_nccl_premul_sum(factor)
        whole, part = torch.ones(RANKS, device=own.device), torch.ones(1, device=own.device)
        dist.reduce_scatter_tensor(part, whole, op)
        assert (part.item(), whole.tolist()) == (6, [1] * RANKS)
        dist.all_reduce(whole, op)
        assert whole.tolist() == [6] * RANKS


@check
def coalesced_calls_and_a_groups_own_barrier_work(own):
    x, y = torch.ones(1, device=own.device), torch.ones(2, 2, device=own.device).t()
    with dist._coalescing_manager(device=own.device, async_ops=True) as calls:
        dist.all_reduce(x)
        dist.all_reduce(y)
    calls.wait()
    assert (x.item(), y.tolist()) == (RANKS, [[RANKS] * 2] * 2)
    assert dist.group.WORLD.barrier().wait()
    assert own.gloo.barrier(timeout=datetime.timedelta(seconds=60)).wait()


@check
def gathered_objects_may_hold_remote_tensors(own):
    gathered = [None] * RANKS
    dist.all_gather_object(gathered, {"loss": torch.tensor(own.rank, device=own.device)})
    assert [each["loss"].item() for each in gathered] == list(range(RANKS))


@check
def one_ranks_bad_batch_costs_no_rank_any_part_of_the_step(own):
    weight = torch.ones(2, device=own.device, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], weight_decay=0.5)
    with pytest.raises(IndexError):  # noqa: PT012
        weight[torch.tensor([own.rank], device=own.device)].backward()
        dist.all_reduce(weight.grad)
        optimizer.step()
        torch.remote.synchronize()
    assert (weight.tolist(), dict(optimizer.state)) == ([1, 1], {})


@check
def replicas_stay_equal_with_hooks_unused_parameters_and_buffers(own):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(600, 600) for _ in range(3))
            self.register_buffer("scale", torch.rand(()))

        def forward(self, x, skip):
            for index, layer in enumerate(self.layers):
                x = x if index == skip else layer(x).tanh()
            return (x * self.scale).square().mean()

    weights = []
    for device, group in ((own.device, dist.group.WORLD), ("cpu", own.gloo)):
        torch.manual_seed(own.rank)
        net = Net().to(device)
        parallel = DistributedDataParallel(
            net, process_group=group, bucket_cap_mb=1, find_unused_parameters=True
        )
        parallel.register_comm_hook(group, allreduce_hook)
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        for step in range(4):
            optimizer.zero_grad()
            parallel(torch.randn(8, 600).to(device), skip=(step + own.rank) % 2).backward()
            optimizer.step()
            flat = torch.cat([value.flatten().cpu() for value in net.state_dict().values()])
            everyones = [torch.empty_like(flat) for _ in range(RANKS)]
            dist.all_gather(everyones, flat, own.gloo)
            assert all(torch.equal(flat, other) for other in everyones)
        weights.append(flat)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def main():
    own = Rank(sys.argv[2:])
    run_checks(CHECKS, own, Path(sys.argv[1]))
    # This has not run when rank 0 ends, and it never destroys its group.
    if own.rank == 0:
        dist.send(torch.full((3_000_000,), 2.0, device=own.device), dst=1)
    elif own.rank == 1:
        time.sleep(1)
        last = torch.zeros(3_000_000, device=own.device)
        dist.recv(last, src=0)
        assert last.sum().item() == 6_000_000


if __name__ == "__main__":
    main()
