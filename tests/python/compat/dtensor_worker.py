"""Runs compat.grouped_mm on every placement of its operands, and prints each one's error against float64."""

from itertools import product

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

from grouped_fp8 import compat

OFFS = torch.tensor([3, 3, 11], dtype=torch.int32)
# Each pair of shapes with its product. Odd sizes make the shards uneven.
FORMS = (
    ((11, 37), (3, 37, 9), lambda a, b: torch.cat([a[:3] @ b[0], a[3:] @ b[2]])),
    ((3, 5, 37), (3, 37, 9), torch.bmm),
    ((3, 9, 37), (37, 11), lambda a, b: torch.cat([a[0] @ b[:, :3], a[2] @ b[:, 3:]], 1)),
)


def exact(*shape):
    """Values that FP8 holds with no error, whichever shard they are scaled with."""
    return 1.75 * torch.randn(shape).sign() * 2.0 ** torch.randint(-2, 2, shape)


def placed(whole, placement):
    if placement.is_partial():
        return DTensor.from_local(whole / 2, mesh, [placement]).requires_grad_()
    return distribute_tensor(whole, mesh, [placement]).requires_grad_()


def report(call, form, of_a, of_b):
    a, b = exact(*form[0]), exact(*form[1])
    wide = [each.double().requires_grad_() for each in (a, b)]
    expected = form[2](*wide)
    dy = exact(*expected.shape)
    operands = placed(a, of_a), placed(b, of_b)
    result = call(*operands, distribute_tensor(OFFS, mesh, [Replicate()]) if a.ndim + b.ndim == 5 else None)
    ours = [result, *torch.autograd.grad(result.full_tensor(), operands, dy)]
    theirs = [expected, *torch.autograd.grad(expected, wide, dy.double())]
    error = max((got.full_tensor() - want).norm() / want.norm() for got, want in zip(ours, theirs, strict=True))
    if dist.get_rank() == 0:
        print(a.ndim, b.ndim, of_a, of_b, error.item())
    return result.placements[0]


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
for form in FORMS:
    for of_a, of_b in product(*([Replicate(), Partial(), *map(Shard, range(len(shape)))] for shape in form[:2])):
        of_result = report(compat.grouped_mm, form, of_a, of_b)
        if form is FORMS[0] and of_b in (
            Shard(1),
            Shard(2),
        ):  # tensor parallelism must leave the weights where they are
            assert of_result == (Partial() if of_b.dim == 1 else Shard(1))
report(torch.compile(compat.grouped_mm, fullgraph=True, backend="aot_eager"), FORMS[0], Replicate(), Shard(2))
dist.destroy_process_group()
