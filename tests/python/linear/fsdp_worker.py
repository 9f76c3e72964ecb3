"""Trains under FSDP2 and in one process, and prints for each recipe how far apart the updates end up."""

import copy

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import grouped_fp8 as g8


class Block(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.cache = None
        self.recipe, self.router = recipe, nn.Linear(64, 4)
        self.up, self.down = nn.Parameter(torch.randn(4, 96, 64) / 8), nn.Parameter(torch.randn(4, 64, 48) / 8)

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        return x + g8.moe(x, self.up, self.down, ids, weights, recipe=self.recipe, cache=self.cache)


def train(model, steps):
    """Each step is a list of batches, whose gradients are averaged as FSDP averages the ranks'."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batches in steps:
        optimizer.zero_grad()
        for batch in batches:
            (model(batch).square().mean() / len(batches)).backward()
        optimizer.step()


def flattened(parameters):
    return torch.cat([parameter.detach().flatten() for parameter in parameters])


distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
for name in ("tensorwise", "rowwise", "blockwise", "mxfp8"):
    torch.manual_seed(0)
    whole, data = nn.Sequential(Block(name), Block(name)), torch.randn(5, 2, 40, 64)
    sharded, initial = copy.deepcopy(whole), flattened(whole.parameters())
    sharded[0].cache = g8.WeightCache()  # the gathered weight keeps its address and version while its values change
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    train(whole, data)
    train(sharded, data[:, distributed.get_rank(), None])
    ours, expected = flattened(p.full_tensor() for p in sharded.parameters()), flattened(whole.parameters())
    print(f"{name} {(ours - expected).norm() / (expected - initial).norm()}\n", end="")
distributed.destroy_process_group()
