"""One of two ranks: accumulate_worker.py FOLDER.

Under DDP and FSDP2, `accumulate=True` gives the gradients that they give without it, or raises.
"""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import grouped_fp8 as g8

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, accumulate):
        super().__init__()
        self.accumulate, self.router = accumulate, nn.Linear(64, 4)
        self.up, self.down = nn.Parameter(torch.randn(4, 96, 64) / 8), nn.Parameter(torch.randn(4, 64, 48) / 8)

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        return x + g8.moe(x, self.up, self.down, ids, weights, accumulate=self.accumulate)


class Model(nn.Sequential):
    reentrant = None  # or how its last block is checkpointed

    def forward(self, x):
        x = self[0](x)
        return self[1](x) if self.reentrant is None else checkpoint(self[1], x, use_reentrant=self.reentrant)


def make(accumulate):
    torch.manual_seed(0)
    return Model(Block(accumulate), Block(accumulate)).to(DEVICE)


def sharded(model, **options):
    for module in (*model, model):
        fully_shard(module, mesh=MESH, **options)
    return model


def checkpointed(model, reentrant):
    model.reentrant = reentrant
    return model


def compiled(model):
    for block in model:
        block.compile(fullgraph=True, backend="aot_eager")
    return model


def gradients(model, syncs):
    """Of three micro-batches, which are reduced one by one or after the last. The second step reuses each `grad`."""
    torch.manual_seed(distributed.get_rank())
    for _ in range(2):
        model.zero_grad(set_to_none=False)
        for index, batch in enumerate(torch.randn(3, 24, 64, device=DEVICE)):
            is_ddp, is_synced = isinstance(model, DistributedDataParallel), syncs or index == 2
            if not is_ddp:
                model.set_requires_gradient_sync(is_synced)
            with model.no_sync() if is_ddp and not is_synced else contextlib.nullcontext():
                model(batch).float().square().mean().backward()
    whole = [each.grad.full_tensor() if hasattr(each, "full_tensor") else each.grad for each in model.parameters()]
    return torch.cat([each.flatten() for each in whole])


def give_main_grad(block, *_):
    block.down.main_grad = torch.zeros_like(block.down)


BFLOAT16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp, bucket views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "ddp, unused parameters": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "ddp, reentrant": lambda model: DistributedDataParallel(checkpointed(model, True)),
    "fsdp": sharded,
    "fsdp, bfloat16": lambda model: sharded(model, mp_policy=BFLOAT16),
    "fsdp, float32 sums": lambda model: sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "fsdp, checkpointed": lambda model: sharded(checkpointed(model, False), reshard_after_forward=False),
}

STORE, RANK = (Path(sys.argv[1]) / "store").as_uri(), int(os.environ["RANK"])
distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo", STORE, rank=RANK, world_size=2)
MESH = init_device_mesh(DEVICE, (2,))
for name, wrap in WRAPPERS.items():
    for syncs in (False, True) if name in ("ddp", "fsdp") else (False,):
        found, wanted = (gradients(wrap(make(accumulate)), syncs) for accumulate in (True, False))
        assert torch.equal(found, wanted), (name, syncs)

for reentrant in (None, True):
    give_main_grad((model := checkpointed(make(True), reentrant))[1])
    with pytest.raises(RuntimeError, match="w_down has a main_grad, which DistributedDataParallel would never reduce"):
        gradients(DistributedDataParallel(model), True)
(model := sharded(make(True)))[1].register_forward_pre_hook(give_main_grad)
with pytest.raises(RuntimeError, match="w_down has a main_grad, which FSDP would never reduce"):
    gradients(model, True)
give_main_grad((model := compiled(make(True)))[0])
with pytest.raises(Exception, match="compiled code on several ranks"):
    gradients(DistributedDataParallel(model), True)
print("passed")
distributed.destroy_process_group()
