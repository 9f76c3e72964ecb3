"""The twin of the operator `_moe`. It serves a GPU that lacks our kernels, and cuts up a call that is too long."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._backends.choice import backend
from .._formats.gates import is_gated
from .._formats.recipe import Recipe, stored_recipe
from .._linear.operands import Fp8
from .._linear.projection import Projection
from .._ops.definition import implement_in_steps
from .._tensors.tensor import wrap
from .chunks import MAX_CHUNKS_AT_ONCE, even_parts, row_bytes
from .forward import Options, fused_forward
from .rows import Picks


class _Call(NamedTuple):
    """The arguments of `_moe_out`."""

    out: Tensor
    x: Tensor
    x_scale: Tensor | None
    expert_ids: Tensor
    expert_weights: Tensor
    expert_map: Tensor | None
    weight_input: bool
    w_up: Tensor
    up_scale: Tensor
    bias_up: Tensor | None
    w_down: Tensor
    down_scale: Tensor
    bias_down: Tensor | None
    recipe: Any
    rounding: Any
    fold: bool
    fast_accum: bool
    activation: str
    gate: str | None
    alpha: float
    limit: float | None
    up_bias: float
    gemm_dtype: torch.dtype | None = None
    most_scratch_bytes: int = 0
    most_rows: int = 0
    condition: Tensor | None = None

    def is_gated(self) -> bool:
        return self.gate is not None or is_gated(self.activation)

    def scaling(self) -> Recipe:
        return Recipe(self.recipe, rounding=self.rounding, fold=self.fold, fast_accum=self.fast_accum)

    def of_tokens(self, part: slice) -> "_Call":
        scale = self.x_scale[part] if self.x_scale is not None and self.x_scale.ndim else self.x_scale
        picks: dict[str, Any] = {"expert_ids": self.expert_ids[part], "expert_weights": self.expert_weights[part]}
        return self._replace(out=self.out[part], x=self.x[part], x_scale=scale, most_scratch_bytes=0, **picks)

    def only_if(self, condition: Tensor) -> "_Call":
        return self._replace(expert_ids=self.expert_ids.where(condition, -1), condition=condition)


def _run(call: _Call) -> None:
    recipe = call.scaling()
    stored, out = stored_recipe(recipe, call.fold, is_weight=True), call.out
    up = Projection(wrap(call.w_up, call.up_scale, stored), call.bias_up)
    down = Projection(wrap(call.w_down, call.down_scale, stored), call.bias_down)
    activation = (call.activation, call.gate, call.alpha, call.limit, call.up_bias)
    options = Options(recipe, activation, call.gemm_dtype or out.dtype, out.dtype)
    x = call.x if call.x_scale is None else Fp8(call.x, call.x_scale)
    picks = Picks(call.expert_ids, call.expert_weights, call.expert_map, call.weight_input)
    y, _ = fused_forward(x, picks, [up], down, picks.weights_after, options, out if call.condition is None else None)
    if call.condition is not None:
        out.copy_(y.where(call.condition, out))


def _chunks_at_once(call: _Call) -> int:
    """How many chunks' local picks are likely to fill at most three quarters of the room of one."""
    if call.expert_map is None or backend(call.x.device) != "sm90":
        return 1  # only our kernels can do with less room than there are picks
    return min(max(3 * len(call.expert_map) // (4 * len(call.w_up)), 1), MAX_CHUNKS_AT_ONCE)


def _run_in_chunks(call: _Call, most: int) -> None:
    """Under expert parallelism, small chunks would leave each expert few rows, and most of the room unused.

    So several chunks run as one if their local picks fit, and otherwise one by one. Only the GPU knows which, so both
    are launched.
    """
    room = most * call.expert_ids.shape[1]
    for part in even_parts(len(call.x), most * _chunks_at_once(call)):
        span = call.of_tokens(part)
        if len(span.x) > most:
            fits = _ops.route(span.expert_ids, len(span.w_up), span.expert_map)[0][-1] <= room
            _ops.moe_layer_out(*span.only_if(fits)._replace(most_rows=room))
            span = span.only_if(~fits)
        for chunk in even_parts(len(span.x), most):
            _ops.moe_layer_out(*span.of_tokens(chunk))


def _chunk_tokens(call: _Call) -> int | None:
    """The most that a chunk may have, or None if the call needs no chunks."""
    (count, picks), sizes = call.expert_ids.shape, (call.x.shape[1], call.w_up.shape[1] // (1 + call.is_gated()))
    token_bytes = picks * row_bytes(call.scaling(), *sizes, call.gemm_dtype or call.out.dtype)
    is_long = 0 < call.most_scratch_bytes < count * token_bytes
    return max(call.most_scratch_bytes // token_bytes, 1) if is_long else None


def _goes_back(call: _Call) -> bool:
    """Whether the operator sent this call here only because its own bound on the scratch was too high."""
    return call.most_scratch_bytes > 0 and backend(call.x.device) == "sm90" and _chunk_tokens(call) is None


def _moe_out(*arguments: Any) -> None:
    call = _Call(*arguments)
    if _goes_back(call):
        _ops.moe_layer_out(*call._replace(most_scratch_bytes=0))
    elif most := _chunk_tokens(call):
        _run_in_chunks(call, most)
    else:
        _run(call)


def _moe(x: Tensor, *rest: Any) -> Tensor:
    """Its arguments are `_moe_out`'s, but with the result's dtype before the optional ones."""
    at = [type(each) for each in rest].index(torch.dtype)
    call = _Call(x.new_empty(0, dtype=rest[at]), x, *rest[:at], *rest[at + 1 :])
    if _goes_back(call):  # the operator allocates its result last, which lowers the peak
        return _ops.moe_layer(x, *rest[: at + 1], call.gemm_dtype, 0)
    out = call.out.new_empty(x.shape)
    _moe_out(*call._replace(out=out))
    return out


implement_in_steps("_moe", _moe)
implement_in_steps("_moe_out", _moe_out)
