"""One projection of a rank's experts: its parameters, their first values and their place in a checkpoint."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import Tensor, nn

Offsets = tuple[tuple[int, int, int], ...]  # each is an axis, this rank's piece of it, and the number of pieces


class Place(NamedTuple):
    """Which experts a rank holds, and which share of each."""

    experts: range
    all_experts: int
    share: int
    shares: int  # the degree of expert tensor parallelism
    replica: int

    @staticmethod
    def of(groups: Any, count: int) -> "Place":
        first, all_experts = get_pg_rank(groups.ep) * count, get_pg_size(groups.ep) * count
        shares = get_pg_rank(groups.expt_tp), get_pg_size(groups.expt_tp)
        return Place(range(first, first + count), all_experts, *shares, get_pg_rank(groups.expt_dp))


class StackedLinear(nn.Module):
    """`weight` is `[experts, N, K]`. Tensor parallelism cuts an expert's `axis`, in each of `parts` by itself."""

    def __init__(self, config: Any, place: Place, shape: tuple[int, int], axis: int, parts: int = 1) -> None:
        super().__init__()
        self.place, self.axis, self.parts, self.whole_shape = place, axis, parts, shape
        rows, columns = (size // place.shares if dim == axis else size for dim, size in enumerate(shape))
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        empty = partial(torch.empty, len(place.experts), dtype=config.params_dtype, device=device)
        self.weight = nn.Parameter(empty(rows, columns))
        self.bias = nn.Parameter(empty(rows).zero_()) if config.add_bias_linear else None
        # Otherwise the experts' data-parallel ranks are the other layers'.
        has_own_groups = (
            config.expert_model_parallel_size > 1
            or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
            or config.expert_gtp_weight_remat_size != config.gtp_weight_remat_size
        )
        for parameter in self.parameters():
            parameter.allreduce = not has_own_groups  # type: ignore[attr-defined]
            if self._is_cut(parameter):
                tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 1 + axis, parts)

    def _is_cut(self, parameter: Tensor) -> bool:
        return 1 + self.axis < parameter.ndim

    def forward(self) -> tuple[Tensor, Tensor | None]:
        """Under `overlap_param_gather`, calling a module is what waits for its parameters."""
        return self.weight, self.bias

    @torch.no_grad()
    def initialize(self, expert: int, method: Callable[[Tensor], object], on_cpu: bool) -> None:
        """Draws what Megatron's own linear layers draw."""
        if on_cpu:
            method(whole := torch.empty(self.whole_shape, dtype=torch.float32))
            pieces = whole.chunk(self.parts * self.place.shares, self.axis)
            self.weight[expert] = torch.cat(pieces[self.place.share :: self.place.shares], self.axis)
            return
        with tensor_parallel.get_cuda_rng_tracker().fork(tensor_parallel.get_expert_parallel_rng_tracker_name()):
            method(self.weight[expert])

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, bias={self.bias is not None}"

    # Megatron's own layers ask a checkpoint for an extra state, which holds Transformer Engine's scales or nothing.
    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: object) -> None:
        pass

    def shards(self, prefix: str, name: str, offsets: Offsets, by_expert: bool) -> dict[str, Any]:
        """Under the keys of Megatron's own experts. `by_expert` gives each expert a key, and not a place on an axis."""
        place, state = self.place, {}
        for kind, parameter in self.named_parameters():
            build = partial(self._pieces, offsets, by_expert)
            merge = partial(_merged, shape=parameter.shape)
            replica = (0, 0 if self._is_cut(parameter) else place.share, place.replica)
            key = f"{prefix}experts.{name}.{kind}"
            state[f"{prefix}{name}.{kind}"] = ShardedTensorFactory(key, parameter, build, merge, replica)
        key, replica = f"{prefix}experts.{name}._extra_state", (0, place.share, place.replica)
        located = (self._locate(key, expert, offsets, by_expert) for expert in place.experts)
        extra = [make_sharded_object_for_checkpoint(None, *each, replica_id=replica) for each in located]
        return state | {f"{prefix}{name}._extra_state": extra}

    def _locate(self, key: str, expert: int, offsets: Offsets, by_expert: bool) -> tuple[str, Offsets]:
        if not by_expert:
            return key, (*offsets, (len(offsets), expert, self.place.all_experts))
        before, experts, after = key.rpartition("experts.")
        return f"{before}{experts}{expert}.{after}", offsets

    def _pieces(
        self, offsets: Offsets, by_expert: bool, key: str, tensor: Tensor, replica: Any, flattened_range: slice | None
    ) -> list[ShardedTensor]:
        """`tensor` is a parameter, or an optimizer's state for it."""
        place, pieces = self.place, []
        for expert, values in zip(place.experts, tensor.detach(), strict=True):
            own_key, outer = self._locate(key, expert, offsets, by_expert)
            options = {"replica_id": replica, "prepend_axis_num": len(outer), "flattened_range": flattened_range}
            for index, part in enumerate(values.chunk(self.parts)):
                suffix, piece, count = "", index * place.shares + place.share, self.parts * place.shares
                if by_expert and self.parts == 2:
                    suffix, piece, count = ("_w", "_v")[index], place.share, place.shares
                inner = [(len(outer) + self.axis, piece, count)] if self._is_cut(tensor) else []
                pieces.append(ShardedTensor.from_rank_offsets(own_key + suffix, part, *outer, *inner, **options))
        return pieces


def _merged(pieces: list[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat(pieces).view(shape)
