"""One of two ranks that compile a model under DDP. It prints whether the graph was cut."""

import sys

import torch
from torch import nn

import teletensor


class Layers(nn.Sequential):
    def forward(self, x):  # Under DDP, Dynamo would skip PyTorch's own.
        for layer in self:
            x = layer(x).tanh()
        return x


device = teletensor.connect()
torch.distributed.init_process_group("teletensor")
torch.manual_seed(0)
model = Layers(*(nn.Linear(600, 600) for _ in range(3)))
batches = torch.randn(2, 4, 600)
expected = torch.autograd.grad(model(batches).square().sum() / 2, list(model.parameters()))
compiled = torch.compile(nn.parallel.DistributedDataParallel(model.to(device), bucket_cap_mb=1))
for _ in range(2):
    model.zero_grad()
    compiled(batches[torch.distributed.get_rank()].to(device)).square().sum().backward()
found = [parameter.grad.cpu() for parameter in model.parameters()]
torch.testing.assert_close(found, list(expected), rtol=1e-4, atol=1e-5)
sys.stdout.write(f"{torch._dynamo.utils.counters['aot_autograd']['ok'] > 1}\n")
torch.distributed.destroy_process_group()
