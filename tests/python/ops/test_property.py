"""Calls drawn at random, forward and backward, against float64. `--draws` says how many."""

import math
import random
from dataclasses import dataclass

import reference
import torch
from cases import dirty, offsets, varied
from draws import FLOATS, UNTOUCHED, assert_product, draw_override, draw_recipe, draw_size, fitted, restrided, spread
from layers import operands_on_forward_weights, reads_forward_weights
from reference import rounded, values, wrapped

import grouped_fp8 as g8

MAX_ELEMENTS = {"cpu": 60_000, "cuda": 600_000}  # of one operand; the reference quantizer is slow


@dataclass
class Call:
    recipe: g8.Recipe
    layout: str
    sizes: list
    spare_rows: int  # after the last group, or in each slab after the longest
    n: int
    k: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    quantized: str  # "x", "w", both or neither
    has_bias: bool
    mode: str
    override: dict


def draw_call(rng, budget):
    layout = rng.choice(["offs", "offs", "sizes", "masked", "batched", "dense"])
    groups = 1 if layout == "dense" else rng.choice([1, 2, 3, rng.randint(1, 12), rng.randint(1, 12), 33, 300])
    first = draw_size(rng, budget // groups // 16)
    n, k = rng.sample([first, draw_size(rng, budget // groups // first)], 2)
    limit = budget // max(n, k, 32) // groups + 1
    sizes = [draw_size(rng, limit) * (rng.random() < 0.8) for _ in range(groups)]
    is_full = layout in ("batched", "dense")
    recipe = draw_recipe(rng)
    return Call(
        recipe=recipe,
        layout=layout,
        sizes=sizes[:1] * groups if is_full else sizes,
        spare_rows=0 if is_full else rng.choice([0, 0, 1, 37]),
        n=n,
        k=fitted(k, recipe),
        dtype=rng.choice(FLOATS),
        out_dtype=rng.choice(FLOATS),
        quantized=rng.choice(["", "", "w", "x", "xw"]) + "w" * (recipe.name == "mxfp4"),
        has_bias=rng.random() < 0.4,
        mode=rng.choice(["forward", "out", "backward"]),
        override=draw_override(rng),
    )


def used_rows(call, device):
    """A mask over the leading dimensions of x."""
    if call.layout in ("masked", "batched"):
        return (torch.arange(max(call.sizes) + call.spare_rows) < torch.tensor(call.sizes)[:, None]).to(device)
    return torch.arange(sum(call.sizes) + call.spare_rows, device=device) < sum(call.sizes)


def group_arguments(rng, call, device):
    if call.layout in ("batched", "dense"):
        return {}
    dtype = rng.choice([torch.int32, torch.int64])
    if call.layout == "offs":
        return {"offs": restrided(rng, offsets(call.sizes, device, dtype))}
    return {"sizes": rng.choice([call.sizes, restrided(rng, torch.tensor(call.sizes, dtype=dtype, device=device))])}


def as_quantized(rng, plain, recipe, is_weight):
    data, scale = reference.quantized(plain, recipe.name, is_weight, recipe.rounding)
    data, scale = (restrided(rng, part.to(plain.device)) for part in (data, scale))
    return wrapped(data, scale, recipe.name, is_weight)


def rounded_or_empty(tensor, recipe, is_weight=False):
    return rounded(tensor, recipe, is_weight) if tensor.numel() else tensor.double()


def check_call(rng, call, device):
    recipe, sizes, used = call.recipe, call.sizes, used_rows(call, device)
    rows = varied(sum(sizes), call.k, device=device, dtype=call.dtype) / 8
    w = varied(len(sizes), call.n, call.k, device=device, dtype=call.dtype) / 64
    bias = torch.randn(len(sizes), call.n, device=device).to(rng.choice(FLOATS)) * call.has_bias

    def given(tensor):
        return tensor[0] if call.layout == "dense" else tensor

    def plain(tensor):
        return restrided(rng, tensor).detach().requires_grad_(call.mode == "backward")

    x_is_plain, w_is_plain = "x" not in call.quantized or not rows.numel(), "w" not in call.quantized
    x_in = (
        plain(spread(rows, used, math.nan)) if x_is_plain else as_quantized(rng, spread(rows, used, 0), recipe, False)
    )
    w_in = plain(given(w)) if w_is_plain else as_quantized(rng, given(w), recipe, True)
    bias_in = plain(given(bias)) if call.has_bias else None
    out = None
    if call.mode == "out":
        out = restrided(rng, torch.full((*used.shape, call.n), UNTOUCHED, dtype=call.out_dtype, device=device))
    groups = group_arguments(rng, call, device)
    dirty(device, *used.shape, call.n)
    y = g8.grouped_linear(x_in, w_in, **groups, bias=bias_in, recipe=recipe, out_dtype=call.out_dtype, out=out)

    assert (y.shape, y.dtype) == ((*used.shape, call.n), call.out_dtype)
    assert (y[~used] == (0 if out is None else UNTOUCHED)).all()
    lefts = rounded_or_empty(rows, recipe).split(sizes)
    assert_product(y[used], lefts, rounded(w, recipe, True), bias.double(), recipe.fast_accum)
    if y.requires_grad:
        dy = varied(sum(sizes), call.n, device=device, dtype=call.out_dtype) / 64
        y.backward(restrided(rng, spread(dy, used, math.nan)))
        check_gradients(call, used, dy, x_in, w_in, bias_in)


def check_gradients(call, used, dy, x, w, bias):
    recipe, sizes, no_bias = call.recipe, call.sizes, [0] * len(call.sizes)
    x_values, w_values = (t.detach() if isinstance(t, torch.Tensor) else values(t).float() for t in (x, w))

    by_columns = g8.Recipe("rowwise") if recipe.name == "tensorwise" else recipe

    def along_tokens(part):
        return part.T.bfloat16().double() if recipe.wgrad_bf16 else rounded_or_empty(part.T, by_columns)

    if isinstance(x, torch.Tensor):
        assert (x.grad[~used] == 0).all()
        shape, is_frozen = (len(sizes), call.n, call.k), not isinstance(w, torch.Tensor)
        if is_frozen and len(dy) and reads_forward_weights(w.recipe, dy.device):
            left, transposed = operands_on_forward_weights(dy, values(w).reshape(shape), recipe, sizes)
        else:
            along_n = g8.Recipe("mxfp8", fold=True) if recipe.name == "mxfp4" else recipe
            left, transposed = rounded_or_empty(dy, recipe), rounded(w_values.reshape(shape).mT, along_n, True)
        assert_product(x.grad[used], left.split(sizes), transposed, no_bias, recipe.fast_accum)
    if isinstance(w, torch.Tensor):
        lefts, rights = ([along_tokens(part) for part in t.split(sizes)] for t in (dy, x_values[used]))
        assert_product(w.grad, lefts, rights, no_bias, False)
    if bias is not None:
        parts = dy.double().split(sizes)
        assert_product(
            bias.grad, [part.T for part in parts], [part.new_ones(1, len(part)) for part in parts], no_bias, False
        )


def test_random_calls(device, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        call = draw_call(rng, MAX_ELEMENTS[device])
        print(seed, call)  # shown only after a failure, whose call is then the last
        with g8.override(**call.override):
            check_call(rng, call, device)
