"""The layer's fused sequence: dispatch, the up GEMM, the activation inside its quantizer, the down GEMM and combine.

csrc/bindings/layer_ops.cpp has the same as one operator, for `moe` on a joined weight with no autograd. Every other
call with a fused activation comes here, and so does that operator where the GPU lacks our kernels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _ops
from .._formats.gates import ActivationOptions, activation_options
from .._formats.recipe import MX_WEIGHTS, Recipe
from .._linear.cache import cached_weight
from .._linear.operands import Fp8, Operand, fp8_activation, fp8_weight
from .._linear.projection import Projection
from .._ops.autograd import written
from .arguments import Layer
from .gating import gates_into_blocks
from .rows import Picks, Rows, SortedRows, Tokens


@dataclass
class Options:
    recipe: Recipe
    activation: ActivationOptions
    gemm_dtype: torch.dtype
    dtype: torch.dtype  # of the result


def options_of(layer: Layer) -> Options:
    return Options(layer.recipe, activation_options(layer.activation), layer.gemm_dtype, layer.dtype)


def fused_forward(
    x: Tokens,
    rows: Rows | Picks,
    ups: Sequence[Projection],
    down: Projection,
    routing_weights: Tensor | None,
    options: Options,
    out: Tensor | None = None,
    keeps_hidden: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The result and, if asked, the up GEMM's. Each step's input is freed before the step after it allocates."""
    recipe, (name, *gate) = options.recipe, options.activation
    if isinstance(rows, Picks):
        x, rows = rows.dispatch(x, down.weight.shape[0], recipe)
    in_blocks = gates_into_blocks(recipe, options.activation, down.weight.device)
    groups, hidden = (rows.offs, rows.sizes), None
    if in_blocks and isinstance(rows, SortedRows) and len(ups) == 1 and not keeps_hidden:
        x = rows.quantize(x, recipe) if isinstance(x, Tensor) else x
        product = (*x, *ups[0].in_fp8(recipe), recipe.name, recipe.fast_accum, options.gemm_dtype)
        activated = Fp8(*_ops.gated_gemm(*product, *groups, name, *gate))
        del x, product
    else:
        hidden = rows.multiply(x, [up.in_fp8(recipe) for up in ups], recipe, options.gemm_dtype)
        del x
        if in_blocks:
            activated = Fp8(*_ops.quantize_gated(hidden, *groups, name, *gate))
        else:
            scaling = (recipe.name, name, recipe.rounding, recipe.fold, None, None)
            activated = Fp8(*_ops.quantize(hidden, *scaling, *groups, *gate))
    kept = hidden if keeps_hidden else None
    del hidden
    dtypes = (options.gemm_dtype, options.dtype)
    return rows.multiply_back(activated, down.in_fp8(recipe), recipe, *dtypes, routing_weights, out), kept


def projections(layer: Layer) -> tuple[tuple[Projection, ...], Projection]:
    """Of up, or gate and up; and of down."""

    def projection(weight: Operand, bias: Tensor | None) -> Projection:
        return Projection(weight, bias, cached_weight(layer.cache, weight, layer.recipe))

    return tuple(map(projection, layer.ups, layer.up_biases)), projection(layer.down, layer.down_bias)


def as_tokens(x: Operand, recipe: Recipe) -> Tensor | Fp8:
    return x if isinstance(x, Tensor) else fp8_activation(x, recipe, None, None)


def on_rows(layer: Layer, x: Operand, rows: SortedRows, row_weights: Tensor | None, out: Tensor | None) -> Tensor:
    """`experts`, with no autograd."""
    return fused_forward(as_tokens(x, layer.recipe), rows, *projections(layer), row_weights, options_of(layer), out)[0]


def on_pair(layer: Layer, x: Operand, picks: Picks, out: Tensor | None) -> Tensor:
    """`moe` with gate and up apart, and no autograd."""
    x_as_tokens = as_tokens(x, layer.recipe)
    return fused_forward(x_as_tokens, picks, *projections(layer), picks.weights_after, options_of(layer), out)[0]


def in_one_operator(layer: Layer, x: Operand, picks: Picks, most_scratch_bytes: int, out: Tensor | None) -> Tensor:
    """`moe` on a joined weight, with no autograd. Decoding spends its host time here."""
    recipe, cache, up, down = layer.recipe, layer.cache, layer.ups[0], layer.down
    arguments = (
        *((x, None) if isinstance(x, Tensor) else fp8_activation(x, recipe, None, None)),
        *picks,
        *(cached_weight(cache, up, recipe) or fp8_weight(up, recipe)),
        layer.up_biases[0],
        *(cached_weight(cache, down, recipe) or fp8_weight(down, recipe)),
        layer.down_bias,
        recipe.name,
        recipe.rounding,
        recipe.fold,
        recipe.fast_accum,
        *activation_options(layer.activation),
    )
    gemm_dtype = None if layer.gemm_dtype == layer.dtype else layer.gemm_dtype  # torch is slow to parse a dtype
    if out is None:
        return _ops.moe_layer(*arguments, layer.dtype, gemm_dtype, most_scratch_bytes)
    if recipe.name in MX_WEIGHTS and torch.compiler.is_compiling():  # see _ops/inductor.py
        return out.copy_(_ops.moe_layer(*arguments, layer.dtype, gemm_dtype, most_scratch_bytes))
    _ops.moe_layer_out(out, *arguments, gemm_dtype, most_scratch_bytes)
    return written(out)
