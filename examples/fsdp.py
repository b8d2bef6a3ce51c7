"""Trains a model that no single device holds, with FSDP2, and checkpoints it.

    torchrun --standalone --nproc-per-node 2 examples/fsdp.py [--checkpoint FOLDER] [LINK...]

Rank r uses link r, counting round. With no links each rank starts a server on this machine. A
second run resumes from the checkpoint, with any number of ranks.
"""

import argparse
import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import teletensor

STEPS = 10
WIDTH = 63


def make_model() -> torch.nn.Sequential:
    blocks = [torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(3)]
    return torch.nn.Sequential(*blocks, torch.nn.Linear(WIDTH, 1))


def train(device: torch.device, folder: Path | None) -> None:
    mesh = init_device_mesh("remote", (dist.get_world_size(),))
    torch.manual_seed(0)
    # The whole model never exists: each rank makes room for its shards, and fills those in.
    with torch.device("meta"):
        model = make_model()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=device)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.reset_parameters()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    if folder and (folder / ".metadata").exists():
        weights, moments = get_state_dict(model, optimizer)
        checkpoint.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)  # type: ignore[attr-defined]
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    # Stands in for this rank's share of a data set.
    x = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    for step in range(STEPS):
        loss = (model(x) - x[:, :4].sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")

    if folder:
        weights, moments = get_state_dict(model, optimizer)
        checkpoint.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)  # type: ignore[attr-defined]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER")
    parser.add_argument("links", nargs="*", metavar="LINK")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    with contextlib.ExitStack() as stack:
        links = options.links or [stack.enter_context(teletensor.local_server(threads=1)).link]
        device = teletensor.connect(links[int(os.environ["RANK"]) % len(links)])
        dist.init_process_group("teletensor")
        train(device, options.checkpoint)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
