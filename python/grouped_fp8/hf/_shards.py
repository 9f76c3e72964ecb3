"""FP8 weights and scales as DTensors."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ._scales import Grid

if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

_DATA_PARALLEL = ("fsdp", "efsdp", "dp_replicate")  # transformers' names for these mesh dimensions


def is_sharded(tensor: Any) -> bool:
    return torch.distributed.is_available() and isinstance(tensor, DTensor)


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gathers a DTensor, so every rank must call it. FP8 travels as bytes, which gloo needs."""
    if not is_sharded(tensor):
        return tensor
    part, placements, shape = tensor.to_local(), tensor.placements, list(tensor.shape)
    part = part.detach().view(torch.uint8) if tensor.element_size() == 1 else part
    if len(placements) == 1 and hasattr(packed := placements[0], "split_factor"):
        # Gate and up are each split, which torch 2.11 cannot gather until they are a dimension of their own.
        dim, parts = packed.dim % tensor.ndim, packed.split_factor
        part, placements = part.unflatten(dim, (parts, -1)), [Shard(dim + 1)]
        shape[dim : dim + 1] = parts, shape[dim] // parts
    gathered = _from_part(part, tensor.device_mesh, placements, shape).full_tensor().reshape(tensor.shape)
    return gathered.view(tensor.dtype) if tensor.element_size() == 1 else gathered


def on_first_rank(tensor: Tensor) -> Tensor:
    """A DTensor whole, on the host of the rank that saves. The others get an empty tensor."""
    if not is_sharded(tensor):
        return tensor
    gathered = whole(tensor.detach())
    return gathered.cpu() if torch.distributed.get_rank() == 0 else torch.empty(0)


def resident(tensor: Any) -> Any:
    """A parameter as a forward can use it. transformers' wrappers hand over plain shards, and sum the results."""
    if not is_sharded(tensor):
        return tensor
    warnings.warn(
        "grouped_fp8.hf: the parallel plan shards a weight but does not wrap its module, so it is gathered on every "
        "call; hf.from_pretrained avoids that",
        stacklevel=1,
    )
    return whole(tensor)


@contextmanager
def local_parameters(module: Any) -> Iterator[None]:
    sharded = dict(module._parameters)
    module._parameters.update({name: local(parameter) for name, parameter in sharded.items()})
    try:
        yield
    finally:
        module._parameters.update(sharded)


def _from_part(part: Tensor, mesh: Any, placements: Any, shape: Sequence[int]) -> Any:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride)


def _distribute(tensor: Tensor, mesh: Any, placements: Any) -> Tensor:
    as_bytes = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    part = distribute_tensor(as_bytes.detach(), mesh, placements, src_data_rank=None).to_local()
    part = part.clone(memory_format=torch.contiguous_format).view(tensor.dtype)  # a view would keep the whole alive
    return _from_part(part, mesh, placements, tensor.shape)


def shard_like(tensor: Tensor, like: Any, transposed: bool = False) -> Tensor:
    """This rank's part of a whole tensor. With `transposed`, `like` has the last two dimensions swapped."""
    if not is_sharded(like):
        return tensor
    placements = list(like.placements)
    for index, placement in enumerate(placements if transposed else ()):
        if (dim := getattr(placement, "dim", 0) % 3) > 0:
            split = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
            placements[index] = type(placement)(3 - dim, **split)
    return _distribute(tensor, like.device_mesh, placements)


def shard_scale(scale: Tensor, data: Any, grid: Grid) -> Tensor:
    """Splits a scale as tensor or expert parallelism splits its weight. Data parallelism leaves it whole."""
    if not is_sharded(data):
        return scale
    mesh, placements = data.device_mesh, data.placements
    if names := mesh.mesh_dim_names:
        kept = {name: each for name, each in zip(names, placements, strict=True) if name not in _DATA_PARALLEL}
        if not kept:
            return scale
        mesh, placements = mesh if len(kept) == len(names) else mesh[tuple(kept)], kept.values()
    chosen = []
    for ranks, placement in zip(mesh.shape, placements, strict=True):
        dim = getattr(placement, "dim", None)
        axis = -1 if dim is None else dim % data.ndim - (data.ndim - 2)  # 0 for rows and 1 for columns
        if axis >= 0 and not grid.block[axis]:
            placement = Replicate()
        elif axis >= 0 and data.shape[dim] % (ranks * getattr(placement, "split_factor", 1) * grid.block[axis]):
            raise ValueError(
                f"grouped_fp8.hf: splitting a weight {list(data.shape)} among {ranks} ranks along dimension {dim} "
                f"would cut its {grid.name} blocks of {grid.block[axis]}; use fewer ranks or expert parallelism"
            )
        chosen.append(placement)
    return _distribute(scale, mesh, chosen)


def enter_partial_sum(tensor: Tensor, mesh: Any) -> Tensor:
    """For an input that every rank holds, so that the ranks' gradients are summed."""
    replicated = DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)
    return replicated.to_local(grad_placements=[Partial()])


def sum_over_ranks(tensor: Tensor, mesh: Any) -> Tensor:
    return DTensor.from_local(tensor, mesh, [Partial()], run_check=False).full_tensor()
