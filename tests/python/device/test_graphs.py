"""A graph's replay does what its ops would have done, for the price of one instruction."""

import copy
import gc
import re
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import teletensor
from harness import cost_of, run_script, through_relay
from teletensor._programs import as_program


def test_a_capture_runs_nothing_and_each_replay_sees_new_values(device):
    x, count = torch.ones(3, device=device), torch.zeros((), device=device)
    with torch.remote.graph() as graph:
        assert torch.remote.is_current_stream_capturing()
        y = (x * 2 + 1).view(3, 1)
        count += 1
    assert not torch.remote.is_current_stream_capturing()
    assert count.item() == 0
    with pytest.raises(RuntimeError, match="a graph that has not run yet"):
        y.cpu()
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [[2 * value + 1]] * 3
    assert cost_of(device, lambda: graph.replay(times=1000)).ops == 1
    graph.replay(times=0)
    assert count.item() == 1002


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch has none")
def test_pytorchs_own_graph_class_works(device):
    with torch.remote.device(device):
        x = torch.zeros(2, device=device)
        graph = torch.accelerator.Graph()
        with torch.Stream(), graph:
            assert torch.accelerator.current_stream().is_capturing()
            x += 1
        graph.replay()
        graph.replay()
        assert x.tolist() == [2, 2]
        graph.reset()
        with pytest.raises(KeyError), graph:  # noqa: PT012
            x += 1
            raise KeyError
        with pytest.raises(RuntimeError, match="nothing to replay"):
            graph.replay()


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.norm = nn.BatchNorm1d(8, affine=False)
        self.head = nn.Linear(8, 11)

    def forward(self, tokens):
        hidden = checkpoint(self.block, self.embedding(tokens), use_reentrant=False)
        return functional.cross_entropy(self.head(self.norm(hidden.flatten(0, 1))), tokens.view(-1))


def stepper(model, optimizer, batch):
    def step():
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return step


def captured(step):
    step()
    with torch.remote.graph() as graph:
        loss = step()
    return graph, loss


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.AdamW, {"capturable": True, "eps": 1e-3}),
        (torch.optim.AdamW, {"capturable": True, "eps": 1e-3, "fused": True}),
    ],
)
def test_a_whole_training_step_trains_as_the_cpu_does(device, kind, options):
    torch.manual_seed(0)
    batches = torch.randint(0, 11, (5, 2, 6))
    model = Model()
    remote, batch = copy.deepcopy(model).to(device), batches[0].to(device)
    optimizer = kind(remote.parameters(), 0.05, **options)
    graph, loss = captured(stepper(remote, optimizer, batch))
    own = batches[0].clone()
    plain = {key: value for key, value in options.items() if key != "capturable"}
    step = stepper(model, kind(model.parameters(), 0.05, **plain), own)
    step()
    for each in batches[1:]:
        batch.copy_(own.copy_(each))
        graph.replay()
        torch.testing.assert_close(loss.cpu(), step(), rtol=1e-4, atol=1e-4)
    found = teletensor.to_cpu(remote.state_dict())
    torch.testing.assert_close(found, model.state_dict(), rtol=1e-3, atol=1e-3)


def test_replays_draw_the_numbers_that_the_ops_would_have(device):
    def train(steps):
        torch.manual_seed(1)
        model = Model(dropout=0.3).to(device)
        batch = torch.arange(8, device=device).view(2, 4)
        steps(stepper(model, torch.optim.SGD(model.parameters(), 0.1), batch))
        return teletensor.to_cpu([*model.parameters(), torch.rand(3, device=device)])

    def replays(step):
        graph, _ = captured(step)
        graph.replay()
        graph.replay(times=3)

    torch.testing.assert_close(train(replays), train(lambda step: [step() for _ in range(5)]))


def test_each_generator_moves_on_and_follows_its_seed(device):
    own = torch.Generator(device).manual_seed(3)

    def draw():
        return torch.stack([torch.rand(4, device=device, generator=g) for g in (own, None, own)])

    with torch.remote.graph() as graph:
        drawn = draw()
    found = []
    for run in (lambda: graph.replay() or drawn, draw):
        own.manual_seed(7)
        torch.manual_seed(8)
        found.append(torch.cat([run().cpu() for _ in range(2)]))
    assert torch.equal(*found)
    assert found[0].unique().numel() == 24


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda x: x.sum().item(), "reading a tensor's values"),
        (lambda x: x.to("cpu", non_blocking=True), "reading a tensor's values"),
        (lambda x: teletensor.later(x[0]), "reading a tensor's values"),
        (lambda x: x + torch.ones(3).to(x.device), "an upload from memory that is not pinned"),
        (lambda x: x.nonzero(), "aten::nonzero.*depends on values"),
        (lambda x: x[x > 0], "aten::index"),
        (lambda x: x[:2] + x, "aten::add"),
        (lambda x: torch.remote.synchronize(x.device), "waiting for a device"),
        (lambda x: torch.remote.Graph().capture_begin(), "another capture"),
    ],
)
def test_what_cannot_be_captured_raises_and_names_its_line(device, action, cause):
    x = torch.ones(3, device=device)
    graph = torch.remote.Graph()
    line = re.escape(f"{__file__}:{action.__code__.co_firstlineno};")
    with pytest.raises(RuntimeError, match=f"{cause}.*{line}"), torch.remote.graph(graph):  # noqa: PT012
        x *= 2
        action(x)
    with pytest.raises(RuntimeError, match="nothing to replay"):
        graph.replay()
    assert x.tolist() == [1, 1, 1]


def test_a_refusal_that_is_swallowed_still_fails_the_capture(device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="reading"), torch.remote.graph():  # noqa: PT012
        x += 1
        with pytest.raises(RuntimeError):
            x.cpu()


def test_an_optimizer_that_counts_on_the_cpu_is_refused(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    weight.sum().backward()
    with pytest.raises(RuntimeError, match="capturable=True"), torch.remote.graph():
        torch.optim.Adam([weight]).step()


def test_a_pinned_tensor_is_uploaded_at_each_replay(device):
    pinned = torch.zeros(2, 3).pin_memory()
    with torch.remote.graph() as graph:
        y = pinned[:, 1].to(device, torch.float64, non_blocking=True) + 1
    pinned.copy_(torch.arange(6).view(2, 3))
    graph.replay()
    assert y.tolist() == [2, 5]
    del pinned
    with pytest.raises(RuntimeError, match=r"pinned tensor that it uploads at .*test_graphs"):
        graph.replay()
    with pytest.raises(RuntimeError, match="pinned tensor"), torch.remote.graph():
        torch.ones(2).pin_memory().to(device, non_blocking=True)


def test_a_replay_after_a_tensor_was_freed_is_an_error(device):
    x = torch.ones(3, device=device)
    with torch.remote.graph() as graph:
        y = x.exp()
    graph.replay()
    del x
    successor = torch.zeros(3, device=device)
    with pytest.raises(RuntimeError, match="its aten::exp uses has been freed"):
        graph.replay()
    torch.testing.assert_close(y.cpu(), torch.ones(3).exp())
    with pytest.raises(RuntimeError, match="has been freed"), torch.remote.graph():
        successor = successor + 1


def test_what_a_capture_has_made_lasts_as_long_as_a_graph_uses_it(server):
    device = teletensor.connect(server.link)
    x = torch.ones(1 << 20, device=device)
    before = torch.remote.memory_reserved(device)
    with torch.remote.graph() as first:
        doubled = x * 2
    with torch.remote.graph(pool=first.pool()) as second:
        total = doubled.sum()
    del doubled
    torch.zeros_like(x)
    first.replay()
    second.replay()
    del first, second
    gc.collect()
    assert total.item() == 2 << 20
    torch.remote.empty_cache()
    assert torch.remote.memory_reserved(device) - before < x.nbytes


def test_a_failed_replay_costs_no_more_than_its_op_would_have(device):
    weights = torch.zeros(4, device=device)
    place = torch.zeros(1, dtype=torch.long, device=device)
    with torch.remote.graph() as graph:
        picked = weights.index_select(0, place)
        weights += picked + 1
        place += 1
    graph.replay(times=10**12)
    with pytest.raises((IndexError, RuntimeError), match="aten::index_select"):
        torch.remote.synchronize(device)
    assert (place.item(), weights.tolist()) == (4, [15] * 4)
    place.zero_()
    graph.replay()
    assert (picked.item(), weights.tolist()) == (15, [31] * 4)


@pytest.mark.usefixtures("known_values")
def test_known_values_never_outlive_what_a_replay_changes(shared_server):
    script = """
        import torch, teletensor
        device = teletensor.connect()
        count, given = torch.zeros(2).long().to(device), torch.ones(2).long().to(device)
        with torch.remote.graph() as graph:
            count += 1
            doubled = given * 2
            assert torch.arange(3, device=device).sum() == 3
        given.fill_(4)
        graph.replay(2)
        print(count.tolist(), doubled.tolist())
        fresh = torch.ones(2).long().to(device)
        try:
            with torch.remote.graph():
                bool(fresh.all())
        except RuntimeError as error:
            print(error)
    """
    assert run_script(script, shared_server.link).startswith("[2, 2] [8, 8]\nreading")


def test_other_threads_go_on_during_a_capture(device):
    x, found = torch.ones(2, device=device), []
    with torch.remote.graph() as graph:
        x *= 3
        other = threading.Thread(target=lambda: found.append((x + 1).tolist()))
        other.start()
        other.join()
    graph.replay()
    assert (found, x.tolist()) == ([[2, 2]], [3, 3])


def test_a_graph_belongs_to_one_server(device, server):
    here, there = (
        torch.ones(2, device=device),
        torch.ones(2, device=teletensor.connect(server.link)),
    )
    with pytest.raises(RuntimeError, match="a second server"), torch.remote.graph():  # noqa: PT012
        there += 1
        here += 1
    assert here.tolist() == there.tolist() == [1, 1]


def test_replays_run_once_each_across_dropped_links(shared_server):
    relay, link = through_relay(shared_server.link, rtt_ms=5)
    device = teletensor.connect(link)
    count = torch.zeros((), device=device)
    with torch.remote.graph() as graph:
        count += 1
    for _ in range(3):
        for _ in range(50):
            graph.replay(times=2)
        relay.cut()
    assert count.item() == 300


def test_a_graph_that_is_too_large_or_one_too_many_is_refused(device):
    x = torch.zeros(5000, device=device)
    with pytest.raises(ValueError, match="4096 different ops"), torch.remote.graph():  # noqa: PT012
        for size in range(1, 4200):
            x[:size].zero_()

    def capture():
        with torch.remote.graph() as graph:
            x.add_(1)
        return graph

    graphs = []
    with pytest.raises(ValueError, match="at most 1024 graphs"):  # noqa: PT012
        while True:
            graphs.append(capture())
    graphs.clear()
    capture().replay()
    assert x[0].item() == 1


def test_a_long_graph_crosses_in_pieces_and_can_be_listed(device, tmp_path):
    x = torch.zeros(1, device=device)
    ones = [torch.ones(1, device=device)] * 1000
    graph = torch.remote.Graph()
    graph.enable_debug_mode()
    with torch.remote.graph(graph):
        for _ in range(1100):
            x += torch.cat(ones).sum()
    graph.replay()
    assert x.item() == 1_100_000
    graph.debug_dump(tmp_path / "ops")
    assert (tmp_path / "ops").read_text().count("aten::cat") == 1100


def test_cudas_names_work_under_use_as_cuda(shared_server):
    script = """
        import copy, torch, teletensor
        teletensor.use_as_cuda()
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        sample = torch.randn(2, 3, 8, device="cuda", requires_grad=True)
        graphed = torch.cuda.make_graphed_callables(copy.deepcopy(model).cuda(), (sample,))
        for _ in range(2):
            x = torch.randn(2, 3, 8)
            for each, given in ((model, x), (graphed, x.cuda())):
                each.zero_grad()
                each(given.requires_grad_()).sin().sum().backward()
            grads = [[p.grad.cpu() for p in each.parameters()] for each in (model, graphed)]
            torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)

        x = torch.ones(2, device="cuda")
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle(), stream=side):
            side.wait_stream(torch.cuda.current_stream())
            x *= 2 if torch.cuda.is_current_stream_capturing() else 0
        graph.replay()
        print(x.tolist())
    """
    assert run_script(script, shared_server.link) == "[2.0, 2.0]"


def test_a_function_becomes_a_program_for_each_layout(device):
    def function(arguments):
        a, b, total, factor = arguments
        total += 1
        product = a * b * factor
        return [product, None, product[1:], a[0], a.size(0), product[:0].clone()]

    program = as_program(function)
    for rows in (2, 3, 2, 3, 2, 3):
        for is_same in (False, True):
            a, b = torch.randn(2, rows, 2)
            own = [a, a if is_same else b, torch.zeros(()), rows]
            there = [each.to(device) for each in own[:3]] + own[3:]
            there[1] = there[0 if is_same else 1]
            before = teletensor.stats(device).ops
            found = program(list(there))
            ops = teletensor.stats(device).ops - before
            expected = function(own)
            assert (found[1], found[4], there[2].item()) == (None, rows, 1)
            for place in (0, 2, 3, 5):
                torch.testing.assert_close(found[place].cpu(), expected[place])
            assert found[3].data_ptr() == there[0].data_ptr()
    assert ops == 1


def test_a_function_that_reads_runs_op_by_op(device):
    program = as_program(lambda values: [values[0].add_(1) * values[0].sum().item()])
    x = torch.zeros(2, device=device)
    assert [program([x])[0][0].item() for _ in range(3)] == [2, 8, 18]


def test_a_collective_is_refused_and_its_group_goes_on(shared_server):
    script = """
        import torch, torch.distributed as dist, teletensor
        x = torch.ones(2, device=teletensor.connect())
        dist.init_process_group("teletensor", store=dist.HashStore(), rank=0, world_size=1)
        try:
            with torch.remote.graph():
                dist.all_reduce(x + 1)
        except RuntimeError as error:
            print(error)
        dist.all_reduce(x)
        assert x.tolist() == [1, 1]
        dist.destroy_process_group()
    """
    assert run_script(script, shared_server.link).startswith("a collective can't be captured")
