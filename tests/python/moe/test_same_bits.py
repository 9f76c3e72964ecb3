"""One forward pass: the bits do not depend on autograd, on fusion or on the rest of the batch."""

import pytest
import torch
from cases import offsets, relative_error
from layers import GATES, RECIPES, biases, expected, gates_into_blocks, problem
from reference import raw
from torch.utils.checkpoint import checkpoint

import grouped_fp8 as g8

ops = torch.ops.grouped_fp8


def same_bits(a, b):
    return torch.equal(raw(a.detach()), raw(b.detach()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_with_and_without_autograd(device, name, weight_input, dtype):
    x, w_up, w_down, ids, weights = problem(device, dtype=dtype)
    options = {"recipe": RECIPES[name], "activation": GATES[weight_input], **biases(w_up, w_down)}

    def layers():
        return (
            g8.moe(x, w_up, w_down, ids, weights, weight_input=weight_input, **options),
            g8.experts(x, w_up, w_down, [9, 9, 30, 31, 66], row_weights=weights[:, 0], **options),
        )

    plain = layers()
    for leaf in (x, w_up, w_down, weights, options["bias_up"], options["bias_down"]):
        leaf.requires_grad_()
        assert all(y.requires_grad and same_bits(y, wanted) for y, wanted in zip(layers(), plain, strict=True))
        leaf.requires_grad_(False)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_gradient(device, recipe, use_reentrant):
    x, w_up, w_down, ids, weights = problem(device, dtype=torch.bfloat16)

    def block(x, w_up, w_down, weights):
        return x + g8.moe(x, w_up, w_down, ids, weights, recipe=recipe)

    def gradients(run):
        leaves = [each.clone().requires_grad_() for each in (x, w_up, w_down, weights)]
        # Through a loss and a second block, the gradients depend on the first forward pass's result.
        run(run(*leaves), *leaves[1:]).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    recomputed = gradients(lambda *inputs: checkpoint(block, *inputs, use_reentrant=use_reentrant))
    assert all(map(same_bits, recomputed, gradients(block)))


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_float16_with_activations_past_its_range(device, recipe, activation):
    x, w_up, w_down, ids, weights = problem(device, gated=activation == "swiglu", dtype=torch.float16)
    leaves = [each.requires_grad_() for each in (x * 20, w_up * 20, w_down / 256)]
    y = g8.moe(*leaves, ids, weights, activation=activation, recipe=recipe)
    with torch.no_grad():
        assert same_bits(y, g8.moe(*leaves, ids, weights, activation=activation, recipe=recipe))
    wanted, dy = expected(*leaves, ids, weights, g8.Recipe(recipe), activation), torch.randn_like(y) / 512
    pairs = zip(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(wanted, leaves, dy.double()), strict=True)
    assert relative_error(y, wanted) < 0.04 and all(relative_error(*pair) < 0.04 for pair in pairs)


@pytest.mark.gpu
@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("picks", [2, 8])
@pytest.mark.parametrize("name", RECIPES)
def test_autograd_changes_no_bit_on_one_rank_of_many(name, picks, weight_input):
    """Both paths must plan for the local picks alone, since exact MXFP8's tiles differ in their last bits."""
    expert_map = torch.arange(64, device="cuda").where(torch.arange(64, device="cuda") < 8, -1)
    for tokens in (8, 35, 100, 400):
        x, w_up, w_down, ids, weights = problem("cuda", tokens, 8, picks, 1024, 512)
        rest, options = (
            (w_down, torch.randint_like(ids, 64), weights),
            {"recipe": RECIPES[name], "expert_map": expert_map, "weight_input": weight_input},
        )
        y = g8.moe(x, w_up, *rest, **options)
        assert same_bits(y, g8.moe(x, w_up.requires_grad_(), *rest, **options).detach()), tokens


def separate_steps(x, w_up, w_down, ids, weights, recipe, gate, expert_map, bias_up, bias_down):
    scaling = (recipe.name, recipe.rounding, recipe.fold)
    up, down = (ops.quantize_weight(w, *scaling) for w in (w_up, w_down))
    data, scale, offs, row_of_slot, _ = ops._dispatch(x, None, ids, expert_map, None, len(w_up), *scaling)

    def gemm(data, scale, w, bias):
        name = "rowwise" if recipe.fold else "_mixed" if scale.ndim == w[1].ndim == 2 else recipe.name
        fast_accum = recipe.fast_accum and len(x) > 4  # `moe` ignores it on a few tokens
        return ops.grouped_gemm(data, w[0], scale, w[1], offs, name, None, bias, fast_accum, x.dtype)

    layout = "interleaved" if gate.interleaved else "halves"
    options = {"offs": offs, "gate": layout, "alpha": gate.alpha, "limit": gate.limit, "up_bias": gate.up_bias}
    hidden = gemm(data, scale, up, bias_up)
    if gates_into_blocks(recipe, gate, x.device):
        data, scale = ops._quantize_gated(hidden, sizes=None, activation=gate.function, **options)
    else:
        data, scale = ops.quantize(hidden, recipe.name, gate.function, *scaling[1:], **options)
    return ops._gather_sum(gemm(data, scale, down, bias_down), row_of_slot, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("gate", [g8.Gate(), *GATES], ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(1024, 384), (200, 136)])
@pytest.mark.parametrize("name", RECIPES)
def test_the_fused_layer_is_its_separate_steps(name, hidden, inner, gate):
    expert_map = torch.tensor([3, -1, 0, 1, -1, 2, 7, 6, 5, 4], device="cuda")
    for tokens, picks in [(1, 8), (2, 1), (7, 10), (64, 4), (300, 8), (4100, 2)]:
        inputs = problem("cuda", tokens, 8, picks, hidden, inner, dtype=torch.bfloat16)
        for mapping, bias in ((None, {"bias_up": None, "bias_down": None}), (expert_map, biases(*inputs[1:3]))):
            y = g8.moe(*inputs, recipe=RECIPES[name], activation=gate, expert_map=mapping, **bias)
            assert same_bits(y, separate_steps(*inputs, RECIPES[name], gate, mapping, **bias)), (tokens, picks)


BATCHES = [slice(0, 1), slice(5, 8), slice(100, 117), slice(3, 131), slice(1000, 1700)]


def on_hopper():
    if g8.backend("cuda") != "sm90":
        pytest.skip("promised on Hopper only")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rowwise", "blockwise"])
@pytest.mark.parametrize(("hidden", "inner"), [(2048, 768), (1000, 200)])
def test_a_token_does_not_depend_on_its_batch(name, hidden, inner):
    on_hopper()
    x, w_up, w_down, ids, weights = problem("cuda", 4000, 16, 4, hidden, inner, dtype=torch.bfloat16)
    w_up, w_down = (g8.quantize_weight(w, name) for w in (w_up, w_down))
    whole = g8.moe(x, w_up, w_down, ids, weights)
    for batch in BATCHES:
        assert same_bits(g8.moe(x[batch], w_up, w_down, ids[batch], weights[batch]), whole[batch]), batch


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rowwise", "blockwise"])
@pytest.mark.parametrize("function", ["grouped_linear", "experts"])
def test_a_row_does_not_depend_on_its_batch(name, function):
    on_hopper()
    x, w_up, w_down, *_ = problem("cuda", 4000, hidden=2048, inner=768, dtype=torch.bfloat16)
    weights = [g8.quantize_weight(w, name) for w in (w_up, w_down)][: 1 + (function == "experts")]
    run, offs = getattr(g8, function), offsets([6, 0, 104, 1200, 2690], "cuda")
    whole = run(x, *weights, offs)
    for batch in BATCHES:
        assert same_bits(run(x[batch], *weights, offs.clamp(batch.start, batch.stop) - batch.start), whole[batch]), (
            batch
        )
    for config in g8.configs():
        with g8.override(config):
            assert same_bits(run(x, *weights, offs), whole), config
    slabs = run(x[:6].expand(5, 6, -1), *weights, sizes=[6, 2, 0, 6, 1])
    assert same_bits(slabs[0], whole[:6])
