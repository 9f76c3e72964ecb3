"""Calls of `moe` and `experts` drawn at random. `--draws` says how many.

A small error in the first GEMM tips some of the second's FP8 inputs over to their neighbours. So each stage is held
to float64 on the quantized operands that it was really given, and the layer to the last stage's bound.
"""

import math
import random
from dataclasses import dataclass, replace

import pytest
import torch
from cases import dirty, offsets, varied
from draws import (
    FLOATS,
    UNTOUCHED,
    assert_product,
    draw_override,
    draw_recipe,
    draw_size,
    fitted,
    product_and_bound,
    restrided,
    rounding_bound,
    spread,
)
from layers import gates_into_blocks, sorted_picks
from reference import ACTIVATIONS, activated, raw, values

import grouped_fp8 as g8
from grouped_fp8._formats.gates import activation_options

LIMITS = {"cpu": (40, 300, 150_000), "cuda": (5000, 3000, 8_000_000)}  # tokens, features, elements of an operand
UNGATED = ("relu", "relu2", "gelu", "silu")


@dataclass
class Call:
    layout: str  # "moe", or the layout of `experts`
    recipe: g8.Recipe
    activation: str | g8.Gate
    tokens: int
    picks: int
    groups: int
    hidden: int
    inner: int
    skew: float
    dtype: torch.dtype
    quantized: str  # "x", "w", both or neither
    has: set
    mode: str
    override: dict


def draw_activation(rng):
    if rng.random() < 0.5:
        return rng.choice([*ACTIVATIONS, "swiglu", "swiglu", "swiglu"])
    function = rng.choice(["silu", "gelu", "gelu_tanh", "relu"])
    alpha = rng.choice([1, 1.702]) if function == "silu" else 1
    fields = {"limit": rng.choice([None, 0.7, 7]), "up_bias": rng.choice([0, 1]), "interleaved": rng.random() < 0.5}
    return g8.Gate(function, alpha=alpha, **fields)


def draw_call(rng, most_tokens, most_features, budget):
    layout = rng.choice(["moe"] * 5 + ["offs", "sizes", "masked"])
    groups = rng.choice([1, 2, 8, rng.randint(1, 12), 33, 128 if budget > 10**6 else 5])
    hidden = draw_size(rng, most_features)
    inner = draw_size(rng, min(most_features, budget // groups // hidden // 2))
    picks = rng.randint(1, 10)
    room = budget // max(hidden, 2 * inner) // picks // (groups if layout == "masked" else 1)
    tokens = min(round(most_tokens ** rng.random()), max(room, 1))
    has = {name for name in ("pair", "bias", "map", "weight_input", "row_weights") if rng.random() < 0.3}
    activation, quantized = draw_activation(rng), rng.choice(["", "w", "w", "x", "xw"])
    has -= {"pair"} if activation in UNGATED else set()
    has -= {"weight_input"} if "x" in quantized or layout != "moe" else set()
    recipe = draw_recipe(rng)
    quantized += "w" * (recipe.name == "mxfp4")
    shape = (tokens, picks, groups, fitted(hidden, recipe), fitted(inner, recipe), rng.choice([0, 1, 4]))
    mode, override = rng.choice(["forward", "out", "backward"]), draw_override(rng) if rng.random() < 0.3 else {}
    return Call(layout, recipe, activation, *shape, rng.choice(FLOATS), quantized, has, mode, override)


def draw_routing(rng, call, device):
    """The ids as given, the map, and the local ids that they come to."""
    known = call.groups * (rng.choice([1, 2, 8]) if "map" in call.has else 1)
    load = (call.skew * torch.randn(known)).exp()
    ids = torch.multinomial(load, call.tokens * call.picks, True).view(call.tokens, call.picks)
    ids = ids.where(torch.rand(ids.shape) >= rng.choice([0, 0, 0.2]), rng.choice([-1, known])).to(device)
    given = restrided(rng, ids.to(rng.choice([torch.int32, torch.int64])))
    if "map" not in call.has:
        return given, None, ids
    places = torch.randperm(known).to(device)
    expert_map = places.where(places < call.groups, -1)
    local = expert_map[ids.clamp(0, known - 1)].where((ids >= 0) & (ids < known), -1)
    return given, restrided(rng, expert_map.to(rng.choice([torch.int32, torch.int64]))), local


def lay_out(call, sizes, device):
    """Which rows are in use, and the argument that says so."""
    if call.layout == "masked":
        listed = torch.tensor(sizes, device=device)
        return torch.arange(max(sizes) + 1, device=device) < listed[:, None], {"sizes": listed}
    groups = {"sizes": sizes} if call.layout == "sizes" else {"offs": offsets(sizes, device)}
    return torch.arange(call.tokens * call.picks, device=device) < sum(sizes), groups


def multiplied(q, recipe):
    return values(q.fold() if recipe.fold else q)


def first_gemm(rows, w, groups, bias, recipe, dtype, likely_unused):
    """Exact MXFP8's tiles differ in their last bits, so this is planned for one rank's rows, as the layer is."""
    y = g8.grouped_linear(rows, w, **groups, bias=bias, recipe=recipe, out_dtype=dtype)
    if likely_unused and recipe.name == "mxfp8" and not recipe.fold:
        operands = (rows.data, w.data, rows.scale, w.scale, groups["offs"], "mxfp8")
        torch.ops.grouped_fp8._sparse_gemm_out(y.zero_(), *operands, None, bias, False, None, likely_unused)
    return y


def staged_reference(call, rows, used, groups, sizes, likely_unused, ups, down, up_biases, down_bias, dtype):
    """Checks the first GEMM and the activation, and gives the second GEMM's rows in float64 with their bounds."""
    recipe, activation, zeros = call.recipe, call.activation, [0] * len(sizes)
    if call.layout == "moe" and call.tokens <= 4:  # which ignores it
        recipe = replace(recipe, fast_accum=False)
    lefts, halves = multiplied(rows, recipe)[used].split(sizes), []
    for w, bias in zip(ups, up_biases, strict=True):
        halves.append(first_gemm(rows, w, groups, bias, recipe, dtype, likely_unused))
        added = zeros if bias is None else bias.double()
        assert_product(halves[-1][used], lefts, multiplied(w, recipe), added, recipe.fast_accum)
    if len(ups) == 2 and activation not in ("swiglu", "geglu"):
        gate = g8.Gate(alpha=1.702, limit=7, up_bias=1) if activation == "gpt_oss" else activation
        activation = replace(gate, interleaved=False)
    hidden = torch.cat(halves, -1)
    if gates_into_blocks(recipe, activation, hidden.device):
        listed = (
            None if each is None else torch.as_tensor(each, device=hidden.device)
            for each in map(groups.get, ("offs", "sizes"))
        )
        gated = torch.ops.grouped_fp8._quantize_gated(hidden, *listed, *activation_options(activation))
        q = g8.QuantizedTensor(*gated, "blockwise")
    else:
        q = g8.quantize(hidden, recipe, activation=activation, **groups)
    wanted = activated(hidden[used].double(), activation)
    if len(wanted):
        assert ((values(q)[used] - wanted).abs() <= 0.13 * wanted.abs() + 1e-5 * (1 + wanted.abs().max())).all()
    lefts, added = multiplied(q, recipe)[used].split(sizes), zeros if down_bias is None else down_bias.double()
    return product_and_bound(lefts, multiplied(down, recipe), added, recipe.fast_accum, dtype)


def check_call(rng, call, device):
    recipe, has, is_moe = call.recipe, call.has, call.layout == "moe"

    def drawn(*shape, scale=1.0, dtype=call.dtype):
        return restrided(rng, varied(*shape, device=device, dtype=dtype) * scale)

    count = 2 if "pair" in has else 1
    width = call.inner * (1 if call.activation in UNGATED or count == 2 else 2)
    ups = [drawn(call.groups, width, call.hidden, scale=0.1 / call.hidden**0.5) for _ in range(count)]
    down = drawn(call.groups, call.hidden, call.inner, scale=0.002 / call.inner**0.5)
    up_biases = [drawn(call.groups, width, scale=0.1) if "bias" in has else None for _ in ups]
    down_bias = drawn(call.groups, call.hidden, scale=0.01) if "bias" in has else None
    x = drawn(call.tokens, call.hidden, scale=0.1)
    weights = drawn(call.tokens, call.picks, scale=0.02, dtype=rng.choice(FLOATS))
    ids, expert_map, local = draw_routing(rng, call, device)
    token, pick, sizes = sorted_picks(local, call.groups)
    used, groups = lay_out(call, sizes, device)
    is_routed = (local >= 0) & (local < call.groups)
    x[~is_routed.any(1)], weights[~is_routed] = 0 if "x" in call.quantized else math.nan, math.nan
    weight = weights[token, pick, None]

    plain_rows = spread(x[token].float() * weight.float() if "weight_input" in has else x[token], used, math.nan)
    rows = g8.quantize(plain_rows, recipe, **groups)
    frozen = [g8.quantize_weight(w, recipe) for w in (*ups, down)]
    given = frozen if "w" in call.quantized else [*ups, down]
    source = (g8.quantize(x, recipe) if is_moe else rows) if "x" in call.quantized else x if is_moe else plain_rows
    dtype = torch.bfloat16 if "x" in call.quantized else call.dtype
    options = {"activation": call.activation, "recipe": recipe, "bias_down": down_bias}
    options["bias_up"] = tuple(up_biases) if count == 2 and "bias" in has else up_biases[0]
    if is_moe:
        options |= {"expert_ids": ids, "expert_weights": weights, "expert_map": expert_map}
        options["weight_input"] = "weight_input" in has
    else:
        options |= groups | {"row_weights": spread(weight, used, math.nan)[..., 0] if "row_weights" in has else None}
    if call.mode == "out":
        dtype = rng.choice([dtype, *FLOATS])
        options["out"] = restrided(rng, torch.full(source.shape, UNTOUCHED, dtype=dtype, device=device))

    def run():
        dirty(device, *used.shape, call.hidden)
        return (g8.moe if is_moe else g8.experts)(source, given[:2] if count == 2 else given[0], given[-1], **options)

    y = run()
    assert (y.shape, y.dtype) == (source.shape, dtype)
    stages = (frozen[:-1], frozen[-1], up_biases, down_bias, dtype)
    known = len(expert_map) if is_moe and "map" in has else call.groups
    likely_unused = ids.numel() * (known - call.groups) // known
    expected, allowed = staged_reference(call, rows, used, groups, sizes, likely_unused, *stages)
    if "weight_input" not in has if is_moe else "row_weights" in has:
        expected, allowed = expected * weight.double(), allowed * weight.double().abs()
        allowed += rounding_bound(0 * expected, dtype) / 2  # float16 rounds a pick once it is weighted
    if is_moe:
        expected, allowed = (expected.new_zeros(y.shape).index_add(0, token, each) for each in (expected, allowed))
    else:
        assert (y[~used] == (UNTOUCHED if call.mode == "out" else 0)).all()
    assert (((y if is_moe else y[used]) - expected).abs() <= allowed + rounding_bound(expected, dtype)).all()

    if call.mode == "backward":
        inputs = (source, *given, *up_biases, down_bias, weights if is_moe else options["row_weights"])
        leaves = [each.requires_grad_() for each in inputs if isinstance(each, torch.Tensor) and rng.random() < 0.7]
        recorded = run()
        assert torch.equal(raw(recorded.detach()), raw(y))
        gradients = torch.autograd.grad(recorded, leaves, torch.randn_like(y) / 64) if leaves else ()
        assert all(gradient.isfinite().all() for gradient in gradients)


def check_seeds(seeds, device, limits):
    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        call = draw_call(rng, *limits)
        print(seed, call)  # shown only after a failure, whose call is then the last
        with g8.override(**call.override):
            check_call(rng, call, device)


def test_random_layers(device, seeds):
    check_seeds(seeds, device, LIMITS[device])


@pytest.mark.gpu
@pytest.mark.sanitized
def test_small_random_layers():
    check_seeds(range(1000, 1040), "cuda", (200, 300, 150_000))
