"""The layer's own backward pass, against float64 on the operands as docs/training.md has them rounded."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from cases import relative_error
from layers import GATES, RECIPES, biases, expected, problem, tolerance
from reference import ACTIVATIONS, values
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import grouped_fp8 as g8

WITH_OPTIONS = RECIPES | {
    "aligned_32": g8.Recipe("rowwise", alignment=32),
    "rowwise_bf16": g8.Recipe("rowwise", wgrad_bf16=True),
    "blockwise_bf16": g8.Recipe("blockwise", wgrad_bf16=True),
}
WITH_OPTIONS |= {f"{name}_kept": replace(recipe, keep_weight=True) for name, recipe in WITH_OPTIONS.items()}
UNGATED = ("relu", "relu2", "gelu", "silu")


def gradients(inputs, leaves, dy, **options):
    """Ours, each beside the reference's."""
    ours = torch.autograd.grad(g8.moe(*inputs, **options), leaves, dy)
    return list(zip(ours, torch.autograd.grad(expected(*inputs, **options), leaves, dy.double()), strict=True))


def assert_close(pairs, device):
    # Each rounding to bfloat16 that float32's error tips over may tip one to FP8 as well.
    assert max(relative_error(*pair) for pair in pairs) < (4e-3 if device == "cpu" else 2 * tolerance(device))
    # Those errors have no sign of their own, so they hide no error in a gradient's size.
    assert all(abs((ours * wanted).sum() / wanted.double().square().sum() - 1) < 4e-3 for ours, wanted in pairs)


def trainable(inputs):
    return [each.requires_grad_() for each in inputs if each.is_floating_point()]


@pytest.mark.sanitized
@pytest.mark.parametrize("picks", [1, 2, 4])
@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_every_recipe(device, name, picks):
    inputs = problem(device, 300, picks=picks)
    assert_close(gradients(inputs, trainable(inputs), torch.randn_like(inputs[0]), recipe=WITH_OPTIONS[name]), device)


@pytest.mark.parametrize("name", ["rowwise", "blockwise", "rowwise_kept"])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATES], ids=str)
def test_every_activation(device, name, activation):
    inputs = problem(device, gated=activation not in UNGATED)
    inputs[0].mul_(3)
    options = {"recipe": WITH_OPTIONS[name], "activation": activation}
    assert_close(gradients(inputs, trainable(inputs), torch.randn_like(inputs[0]), **options), device)


@pytest.mark.parametrize("name", ["rowwise", "mxfp8", "rowwise_kept"])
@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss", "relu2"])
@pytest.mark.parametrize(("hidden", "inner"), [(301, 35), (32, 768), (16, 1730), (16, 4200)])
def test_widths(device, name, activation, hidden, inner):
    inputs = problem(device, 60, 2, hidden=hidden, inner=inner, gated=activation not in UNGATED)
    options = {"recipe": WITH_OPTIONS[name], "activation": activation}
    assert_close(gradients(inputs, trainable(inputs), torch.randn_like(inputs[0]), **options), device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rowwise", "blockwise", "folded", "blockwise_kept"])
def test_gathering_gemms(name):
    inputs = problem("cuda", 3000, 8, 8, hidden=1024, inner=128)
    assert_close(gradients(inputs, trainable(inputs), torch.randn_like(inputs[0]), recipe=WITH_OPTIONS[name]), "cuda")


@pytest.mark.parametrize("name", ["rowwise", "blockwise", "rowwise_bf16"])
def test_any_inputs_may_be_trained(device, name):
    inputs = x, w_up, w_down, _, weights = problem(device, hidden=64, inner=32)
    options, dy = {"recipe": WITH_OPTIONS[name], **biases(w_up, w_down)}, torch.randn_like(x)
    tensors = (x, w_up, w_down, weights, options["bias_up"], options["bias_down"])
    for chosen in itertools.chain(*(itertools.combinations(range(6), count) for count in (1, 2, 5))):
        for index, tensor in enumerate(tensors):
            tensor.requires_grad_(index in chosen)
        assert_close(gradients(inputs, [tensors[index] for index in chosen], dy, **options), device)


@pytest.mark.parametrize("picks", [2, 3])
@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_gate_and_up_apart(device, name, picks):
    x, w_up, w_down, ids, weights = inputs = problem(device, picks=picks, inner=128)
    recipe, leaves, dy, cache = WITH_OPTIONS[name], trainable(inputs), torch.randn_like(x), g8.WeightCache()
    w_up.data[:, [0, 128], 0] = 1  # so that both halves have one tensorwise scale
    joined = torch.autograd.grad(g8.moe(*inputs, recipe=recipe), leaves, dy)
    for _ in range(2):
        apart = g8.moe(x, w_up.chunk(2, 1), w_down, ids, weights, recipe=recipe, cache=cache)
        assert_close(list(zip(torch.autograd.grad(apart, leaves, dy), joined, strict=True)), device)
    assert len(cache) == (3 if recipe.keep_weight else 5)
    frozen = [g8.quantize_weight(half.detach(), recipe) for half in w_up.chunk(2, 1)]
    (dx,) = torch.autograd.grad(g8.moe(x, frozen, w_down, ids, weights, recipe=recipe), x, dy)
    assert relative_error(dx, joined[0]) < 0.08  # a frozen weight is quantized twice


def test_the_cache_tells_one_up_from_another():
    x, w_up, *rest = problem("cpu")
    (gate, up), cache = (half.clone() for half in w_up.chunk(2, 1)), g8.WeightCache()
    x.requires_grad_()
    for factor in (1, 2, 3):
        both = (
            torch.autograd.grad(g8.moe(x, (gate, up * factor), *rest, cache=each).sum(), x) for each in (cache, None)
        )
        assert torch.equal(*(dx for (dx,) in both)) and len(cache) <= 5


@pytest.mark.parametrize("name", RECIPES)
def test_small_gradients_are_their_own(device, name):
    """A token's, and also an expert's, all of whose tokens have small ones."""
    x, _, _, ids, _ = inputs = problem(device)
    ids.clamp_(1, 4)
    ids[::7] = 0
    dy = torch.randn_like(x)
    dy[::7] *= 2**-22
    dy[1] *= 2**-12
    leaves = trainable(inputs)
    ours = torch.autograd.grad(g8.moe(*inputs, recipe=RECIPES[name]), leaves, dy)
    wanted = torch.autograd.grad(expected(*inputs), leaves, dy.double())
    noise = 0.15 if name == "folded" else 0.1  # it rounds down, which clips
    for index, part in [(0, 1), (0, 7), (1, 0), (2, 0), (3, slice(None, None, 7))]:
        assert relative_error(ours[index][part], wanted[index][part]) < noise


@pytest.mark.parametrize("factor", [0, 2**-60, 2**40])
def test_tokens_of_any_size_pass_their_gradient_on(device, factor):
    x, w_up, w_down, ids, _ = inputs = problem(device)
    ids.clamp_(0, 4)
    x[3] *= factor
    options, leaves = {"activation": GATES[2], **biases(w_up, w_down)}, trainable(inputs)
    ours, wanted = (torch.autograd.grad(layer(*inputs, **options).sum(), leaves) for layer in (g8.moe, expected))
    assert relative_error(ours[0][3], wanted[0][3]) < 0.3  # ReLU's edge falls elsewhere in FP8
    assert all(gradient.isfinite().all() for gradient in ours)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_gradient_reaches_its_own_token_and_experts(device, name, bad):
    x, _, _, ids, _ = inputs = problem(device)
    ids[5] = torch.tensor([1, 3, -1])
    dy = torch.randn_like(x)
    dy[5, 0] = bad
    leaves = trainable(inputs)
    dx, dw_up, dw_down, _ = torch.autograd.grad(g8.moe(*inputs, recipe=RECIPES[name]), leaves, dy)
    assert dx.isnan().any(1).nonzero().flatten().tolist() == [5]
    assert all(dw.isnan().flatten(1).any(1).tolist() == [False, True, False, True, False] for dw in (dw_up, dw_down))


@pytest.mark.parametrize("picks", [1, 2, 8])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("compiled", [False, True])
def test_forward_saves_little_more_than_x_and_the_pre_activation(device, name, picks, compiled):
    x, w_up, w_down, ids, _ = inputs = problem(device, 1024, 2, picks, 256, 256, dtype=torch.bfloat16)
    recipe, saved = RECIPES[name], {}
    torch.compiler.reset()

    def layer(*inputs):
        return g8.moe(*inputs, recipe=recipe)

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

    trainable(inputs)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        (torch.compile(layer, fullgraph=True, backend="aot_eager_decomp_partition") if compiled else layer)(*inputs)
    del saved[w_up.data_ptr()], saved[w_down.data_ptr()]
    assert sum(saved.values()) <= 1.15 * (x.nbytes + ids.numel() * w_up.shape[1] * 2)


@pytest.mark.parametrize("retains", [False, True])
def test_the_pre_activation_is_freed_before_the_weights_gradients_are_made(device, retains):
    inputs = problem(device, 64, 2, 2, 96, 80, dtype=torch.bfloat16)
    storages, is_alive = [], []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.grouped_fp8._activation_backward.default:
                storages.append(StorageWeakRef(args[0].untyped_storage()))
            if operator is torch.ops.grouped_fp8._wgrad_gemm.default:
                is_alive.append(not storages[-1].expired())
            return operator(*args, **kwargs or {})

    trainable(inputs)
    loss = g8.moe(*inputs).sum()
    with Watcher():
        (first,) = torch.autograd.grad(loss, inputs[1], retain_graph=retains)
    assert is_alive == [retains, retains]
    if retains:
        assert torch.equal(torch.autograd.grad(loss, inputs[1])[0], first)


@pytest.mark.parametrize("is_pair", [False, True])
@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_frozen_weights_pass_on_a_gradient_of_the_right_size(device, name, is_pair):
    """A frozen weight's own values are the reference's weights."""
    x, w_up, w_down, ids, weights = problem(device, 300, inner=128)
    ups = [g8.quantize_weight(w, name) for w in w_up.chunk(1 + is_pair, 1)]
    down, leaves, dy = g8.quantize_weight(w_down, name), trainable([x, weights]), torch.randn_like(x)
    ours = torch.autograd.grad(g8.moe(x, ups if is_pair else ups[0], down, ids, weights), leaves, dy)
    exact = expected(x, torch.cat([values(up) for up in ups], 1), values(down), ids, weights)
    for found, wanted in zip(ours, torch.autograd.grad(exact, leaves, dy.double()), strict=True):
        assert relative_error(found, wanted) < 0.08
        assert abs((found * wanted).sum() / wanted.double().square().sum() - 1) < 7e-3


@pytest.mark.parametrize("larger", [0, 1], ids=["gate", "up"])
def test_a_pairs_dgrad_has_scales_that_cover_both_halves(device, larger):
    x, w_up, w_down, ids, weights = inputs = problem(device, 300)
    w_up.chunk(2, 1)[larger].mul_(8)
    leaves, dy = trainable([x]), torch.randn_like(x)
    ours = torch.autograd.grad(g8.moe(x, w_up.chunk(2, 1), w_down, ids, weights), leaves, dy)
    assert_close(
        list(zip(ours, torch.autograd.grad(expected(*inputs, RECIPES["rowwise"]), leaves, dy.double()), strict=True)),
        device,
    )
