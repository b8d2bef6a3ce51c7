"""A training script as people write them for CUDA. It runs on the CPU too."""

import argparse
import json
import sys

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--folder")
parser.add_argument("--amp", action="store_true")
options = parser.parse_args()

use_cuda = torch.cuda.is_available()
device = torch.device("cuda:0" if use_cuda else "cpu")
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True

data = torch.utils.data.TensorDataset(torch.randn(64, 3, 8, 8), torch.randint(4, (64,)))
loader = torch.utils.data.DataLoader(data, 16, num_workers=1, pin_memory=use_cuda)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)
)
if use_cuda:
    torch.cuda.set_device(0)
    model = nn.DataParallel(model.cuda())
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
scaler = torch.amp.GradScaler("cuda", init_scale=128, enabled=options.amp)
losses = []
for _ in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast(device.type, enabled=options.amp):
            logits = model(x.to(device, non_blocking=True)) + torch.zeros((), device=device)
            loss = nn.functional.cross_entropy(logits, y.to(device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())

torch.save(model.state_dict(), f"{options.folder}/model.pt")
model.load_state_dict(torch.load(f"{options.folder}/model.pt", map_location=device))
if use_cuda:
    end.record()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert min(start.elapsed_time(end), torch.cuda.max_memory_allocated()) > 0
    print(torch.cuda.get_device_name(0), file=sys.stderr)
print(json.dumps({"losses": losses, "dtype": str(logits.dtype), "on_gpu": logits.is_cuda}))
