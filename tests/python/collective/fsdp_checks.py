"""What each rank of test_fsdp.py runs, under torchrun: `fsdp_checks.py FOLDER LINK...`.

It runs every check in turn, and writes what failed to a file of its own in the folder.
"""

import copy
import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import teletensor
from harness import cost_of
from ranks_harness import run_checks

RANKS = 2
WORDS, WIDTH = 37, 18
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class Net(torch.nn.Module):
    """Its first axes don't divide by the ranks, and its output layer is its embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(WORDS, WIDTH)
        torch.nn.init.normal_(self.embedding.weight, std=0.2)
        self.blocks = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(WIDTH, 3, 35, dropout=0, batch_first=True, bias=False)
            for _ in range(2)
        )
        self.head = torch.nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x).flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, tokens.roll(1, 1).flatten())


def batch(step):
    return torch.randint(WORDS, (2 * RANKS, 6), generator=torch.Generator().manual_seed(step))


def new_net(seed=0):
    torch.manual_seed(seed)
    return Net()


def new_optimizer(net):
    return torch.optim.AdamW(net.parameters(), lr=1e-3, eps=1e-6)


def train(net, optimizer, steps, share=lambda tokens: tokens):
    for step in steps:
        net(share(batch(step))).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def trained_alone(steps):
    net = new_net()
    train(net, new_optimizer(net), range(steps))
    return net


class Rank:
    def __init__(self, folder, links):
        self.folder = folder
        self.rank = int(os.environ["RANK"])
        self.device = teletensor.connect(links[self.rank])
        dist.init_process_group("teletensor", timeout=datetime.timedelta(seconds=60))
        self.mesh = init_device_mesh("remote", (RANKS,))

    def sharded(self, net, **options):
        for module in (*net.blocks, net):
            fully_shard(module, **({"mesh": self.mesh} | options))
        return net

    def share(self, tokens):
        return tokens.chunk(RANKS)[self.rank].to(self.device)


def assert_same_weights(sharded, plain, tolerance=1e-5):
    found = {name: value.full_tensor().cpu() for name, value in sharded.state_dict().items()}
    torch.testing.assert_close(found, dict(plain.state_dict()), rtol=0, atol=tolerance)


@check
def ten_steps_match_one_process(own):
    net = own.sharded(new_net())
    assert net.head.bias.to_local().shape == ((19,), (18,))[own.rank]
    assert net.head.bias.to_local().device == own.device
    train(net, new_optimizer(net), range(10), own.share)
    expected = trained_alone(10)
    assert (expected.head.bias - new_net().head.bias).abs().max() > 1e-3
    assert_same_weights(net, expected)


@check
def a_step_takes_no_round_trip(own):
    net = own.sharded(new_net())
    optimizer = new_optimizer(net)
    train(net, optimizer, range(2), own.share)
    cost = cost_of(own.device, lambda: train(net, optimizer, range(2), own.share))
    assert cost.round_trips == 0
    assert cost.ops > 0


@check
def weights_are_whole_only_while_they_are_used(own):
    layer_bytes = 512 * 512 * 4
    net = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(12)))
    before = torch.remote.memory_allocated()
    for module in (*net, net):
        fully_shard(module, mesh=own.mesh)
    loss = net(torch.ones(1, 512, device=own.device)).sum()
    assert torch.remote.memory_allocated() - before < 8 * layer_bytes
    loss.backward()
    assert torch.remote.memory_allocated() - before < 13 * layer_bytes


@check
def mixed_precision_and_a_mesh_of_two_axes_work(own):
    mesh = init_device_mesh("remote", (RANKS, 1), mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for options, tolerance in (({"mesh": mesh}, 1e-6), ({"mp_policy": policy}, 5e-3)):
        net, plain = own.sharded(new_net(), **options), new_net()
        net(own.share(batch(0))).backward()
        plain(batch(0)).backward()
        for ours, theirs in zip(net.parameters(), plain.parameters(), strict=True):
            found = ours.grad.full_tensor().cpu()
            torch.testing.assert_close(found, theirs.grad, rtol=0, atol=tolerance)


@check
def each_shard_of_a_meta_model_draws_its_own_numbers(own):
    torch.manual_seed(0)
    layer = fully_shard(torch.nn.Linear(100, 64, device="meta"), mesh=own.mesh)
    layer.to_empty(device=own.device).reset_parameters()
    first, second = layer.weight.full_tensor().cpu().chunk(RANKS)
    assert (first == second).sum() == 0
    for half in (first, second):
        assert 0.09 < half.abs().max() <= 0.1


@check
def a_checkpoint_resumes_training(own):
    net = own.sharded(new_net())
    optimizer = new_optimizer(net)
    train(net, optimizer, range(3), own.share)
    weights, moments = get_state_dict(net, optimizer)
    checkpoint.save({"model": weights, "optimizer": moments}, checkpoint_id=own.folder / "saved")

    net = own.sharded(new_net(seed=1))
    optimizer = new_optimizer(net)
    weights, moments = get_state_dict(net, optimizer)
    checkpoint.load({"model": weights, "optimizer": moments}, checkpoint_id=own.folder / "saved")
    set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=moments)
    train(net, optimizer, range(3, 6), own.share)
    assert_same_weights(net, trained_alone(6))


@check
def whole_weights_come_and_go_by_way_of_rank_0(own):
    net, source = own.sharded(new_net()), new_net(seed=1)
    given = copy.deepcopy(source.state_dict()) if own.rank == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(net, given, options=options)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    found = get_model_state_dict(net, options=options)
    torch.testing.assert_close(found, dict(source.state_dict()) if own.rank == 0 else {})


def main():
    own = Rank(Path(sys.argv[1]), sys.argv[2:])
    run_checks(CHECKS, own, own.folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
