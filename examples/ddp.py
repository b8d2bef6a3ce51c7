"""DistributedDataParallel on remote devices. The ranks run here; their servers exchange gradients.

    torchrun --standalone --nproc-per-node 2 examples/ddp.py LINK LINK

Ranks take the links in turn, and those that share a server take its devices in turn. With no links,
each rank starts a server on this machine.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import teletensor

STEPS = 20
ROWS_PER_RANK = 32


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def make_batch(step: int, ranks: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for a data set. Each rank takes its own rows of this."""
    x = torch.randn(ranks * ROWS_PER_RANK, 16, generator=torch.Generator().manual_seed(step))
    return x, x[:, :4].sum(1, keepdim=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("links", nargs="*", metavar="LINK")
    parser.add_argument("--save", metavar="FILE", help="where the last rank saves the weights")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --standalone --nproc-per-node 2 ...")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    links = options.links or [teletensor.local_server().link]

    teletensor.connect(links[rank % len(links)])
    device = torch.device("remote", rank // len(links) % teletensor.remote.device_count())
    teletensor.remote.set_device(device)
    dist.init_process_group("teletensor")

    torch.manual_seed(rank)  # DistributedDataParallel gives every rank the weights of the first.
    model = make_model().to(device)
    parallel = DistributedDataParallel(model)
    optimizer = make_optimizer(model)
    for step in range(STEPS):
        x, y = (part.chunk(ranks)[rank].to(device) for part in make_batch(step, ranks))
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(parallel(x), y)
        loss.backward()
        optimizer.step()
        mean_loss = loss.detach()
        dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
        if rank == 0:
            print(f"step {step + 1}: loss {mean_loss.item():.6f}")  # Only this line waits.

    if options.save and rank == ranks - 1:
        torch.save({name: value.cpu() for name, value in model.state_dict().items()}, options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
