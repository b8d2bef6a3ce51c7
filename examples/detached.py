"""Trains with the laptop's lid closed.

    python detached.py start     queues the whole run on $TELETENSOR_SERVER, and exits
    teletensor sessions          shows how far it has come
    python detached.py check     tries the latest checkpoint, at any time

The task is to tell in which quarter of a noisy image a bright square lies.
"""

import argparse

import torch

import teletensor
from teletensor import remote

DATA, CHECKPOINT = "squares/data", "squares/checkpoint"


def make_data(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = torch.randn(count, 1, 16, 16), torch.randint(4, (count,))
    for quarter in range(4):
        row, column = 2 + 8 * (quarter // 2), 2 + 8 * (quarter % 2)
        images[labels == quarter, :, row : row + 4, column : column + 4] += 1
    return images, labels


def make_model() -> torch.nn.Module:
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 4))


def start(device: torch.device, steps: int, checkpoints: int) -> None:
    teletensor.save(make_data(8192), DATA, device)
    loader = teletensor.DataLoader(DATA, batch_size=64, shuffle=True, device=device)
    model = make_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def step() -> None:
        images, labels = loader.draw()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    step()  # The optimizer makes its state now, and not in each replay.
    with remote.graph() as graph:
        step()
    for _ in range(checkpoints):
        graph.replay(times=steps // checkpoints)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        teletensor.save(state | {"loader": loader.state_dict()}, CHECKPOINT)
    session = teletensor.detach(device)
    print(f"session {session} trains by itself now; `teletensor sessions` shows its progress")


def check(device: torch.device) -> None:
    checkpoint = teletensor.load(CHECKPOINT, device)
    model = make_model().to(device)
    model.load_state_dict(checkpoint["model"])
    images, labels = (each.to(device) for each in make_data(1024))
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"accuracy {accuracy:.3f} after {checkpoint['loader']['position'].item()} images")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("start", "check"))
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    device = teletensor.connect()
    if options.action == "start":
        start(device, options.steps, checkpoints=10)
    else:
        check(device)


if __name__ == "__main__":
    main()
