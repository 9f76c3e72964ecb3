"""A grouped product of DTensors, as each rank's product of its shards."""

from collections.abc import Callable

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

# How a, b and their product may lie on one dimension of the mesh, by the dimensions of a. These are the ways in which
# torch shards its own grouped GEMM. Stacked rows are never split, because offs counts them across all ranks.
_STRATEGIES: dict[int, list[tuple[Placement, Placement, Placement]]] = {
    2: [(Replicate(), Shard(2), Shard(1)), (Shard(1), Shard(1), Partial())],
    3: [
        (Shard(0), Shard(0), Shard(0)),
        (Replicate(), Shard(2), Shard(2)),
        (Shard(2), Shard(1), Partial()),
        (Shard(1), Replicate(), Shard(1)),
    ],
}


def _strategy(a_dims: int, of_a: Placement, of_b: Placement) -> tuple[Placement, Placement, Placement]:
    """Keeps b where it is if it can, else a, and else replicates both."""
    keeps_b = [each for each in _STRATEGIES[a_dims] if each[1] == of_b and of_b.is_shard()]
    keeps_a = [each for each in _STRATEGIES[a_dims] if each[0] == of_a and of_a.is_shard()]
    return [*keeps_b, *keeps_a, (Replicate(), Replicate(), Replicate())][0]


def _local(operand: DTensor, placements: tuple[Placement, ...], of_result: tuple[Placement, ...]) -> Tensor:
    # An operand that every rank holds whole gets a part of its gradient from each rank's share of the work.
    of_gradient = [
        Partial() if own.is_replicate() and not result.is_replicate() else own
        for own, result in zip(placements, of_result, strict=True)
    ]
    return operand.redistribute(placements=placements).to_local(grad_placements=of_gradient)


def sharded_product(
    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor], a: Tensor, b: Tensor, offs: Tensor | None
) -> Tensor:
    """`[M, K]` or `[G, C, K]` by `[G, K, N]`."""
    if not isinstance(a, DTensor) or not isinstance(b, DTensor):
        raise TypeError("grouped_mm: a and b must both be DTensors, or neither; use DTensor.from_local or to_local")
    if a.device_mesh != b.device_mesh:
        raise ValueError(f"grouped_mm: a and b must be on one mesh, got {a.device_mesh} and {b.device_mesh}")
    strategies = [_strategy(a.ndim, *pair) for pair in zip(a.placements, b.placements, strict=True)]
    of_a, of_b, of_result = zip(*strategies, strict=True)
    offs = offs.full_tensor() if isinstance(offs, DTensor) else offs
    local = multiply(_local(a, of_a, of_result), _local(b, of_b, of_result), offs)
    shape = a.shape[:-1] + b.shape[-1:]
    strides = (shape[-2] * shape[-1], shape[-1], 1)[-a.ndim :]
    return DTensor.from_local(local, a.device_mesh, of_result, shape=shape, stride=strides)
