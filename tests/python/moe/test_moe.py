"""The whole layer, against float64 one expert at a time."""

import math

import pytest
import torch
from cases import dirty, relative_error
from layers import GATES, RECIPES, biases, expected, problem, tolerance
from reference import ACTIVATIONS
from torch._dynamo.testing import CompileCounterWithBackend

import grouped_fp8 as g8


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATES], ids=str)
def test_forward(device, recipe, activation, weight_input):
    x, w_up, w_down, ids, weights = problem(device, gated=activation not in ("relu", "relu2", "gelu", "silu"))
    x *= 6  # past gpt-oss's clamps
    weights[(ids < 0) | (ids >= 5)] = math.nan
    options = {"recipe": recipe, "activation": activation, "weight_input": weight_input, **biases(w_up, w_down)}
    y = g8.moe(x, w_up, w_down, ids, weights, **options)
    assert relative_error(y, expected(x, w_up, w_down, ids, weights, **options)) < tolerance(device)
    frozen = (g8.quantize_weight(w, recipe) for w in (w_up, w_down))
    assert torch.equal(y, g8.moe(x, *frozen, ids.int(), weights, **options | {"recipe": None}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (1301, 35), (3, 1)])
def test_dtypes_widths_and_strides(device, recipe, dtype, hidden, inner):
    x, w_up, w_down, ids, weights = problem(device, hidden=hidden, inner=inner, picks=9, dtype=dtype)
    y = g8.moe(x, w_up, w_down, ids, weights.to(dtype), recipe=recipe)
    assert y.dtype == dtype and relative_error(y, expected(x, w_up, w_down, ids, weights, recipe)) < 0.04
    views = (each.mT.contiguous().mT for each in (x, w_up, w_down, ids, weights.to(dtype)))
    assert relative_error(g8.moe(*views, recipe=recipe), y.double()) < 1e-2


@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss", GATES[1]], ids=str)
def test_gradients(device, recipe, activation, weight_input):
    x, w_up, w_down, ids, weights = problem(device)
    ids[ids == 2], ids[7], x[7] = 0, -1, math.nan  # an idle expert, and a token that goes nowhere
    options = {"activation": activation, "weight_input": weight_input, **biases(w_up, w_down)}
    inputs = [each.requires_grad_() for each in (x, w_up, w_down, weights, options["bias_up"], options["bias_down"])]
    dy = torch.randn_like(x)
    y = g8.moe(x, w_up, w_down, ids, weights, recipe=recipe, **options)
    quantized = expected(x, w_up, w_down, ids, weights, recipe, **options)
    assert relative_error(y, quantized) < tolerance(device)
    results = torch.autograd.grad(y, inputs, dy)
    for pair in zip(results, torch.autograd.grad(quantized, inputs, dy.double()), strict=True):
        assert relative_error(*pair) < 2 * tolerance(device)
    wanted = torch.autograd.grad(expected(x, w_up, w_down, ids, weights, **options), inputs, dy.double())
    noise = 0.09 if isinstance(activation, str) else 0.25  # FP8's own, which carries some values across a clamp
    assert all(relative_error(*pair) < noise for pair in zip(results, wanted, strict=True))
    assert not (y[7].any() or results[0][7].any() or results[1][2].any() or results[3][ids < 0].any())


@pytest.mark.parametrize("trained", range(4))
def test_each_input_can_be_trained_alone(device, trained):
    x, w_up, w_down, ids, weights = problem(device)
    leaf = (x, w_up, w_down, weights)[trained].requires_grad_()
    held = (w if w is leaf else g8.quantize_weight(w, "rowwise") for w in (w_up, w_down))
    (result,) = torch.autograd.grad(g8.moe(x, *held, ids, weights).sum(), leaf)
    assert relative_error(result, torch.autograd.grad(expected(x, w_up, w_down, ids, weights).sum(), leaf)[0]) < 0.09


def test_a_callable_sees_every_slot_and_idle_ones_reach_nothing(device, recipe):
    inputs, seen = problem(device), []

    def gate(hidden):
        seen.append(hidden.shape)
        return ACTIVATIONS["swiglu"](hidden).where(hidden.any(1, keepdim=True), math.nan)

    wanted = expected(*inputs, recipe, ACTIVATIONS["swiglu"])
    assert relative_error(g8.moe(*inputs, activation=gate, recipe=recipe), wanted) < 0.015
    assert seen == [(210, 272)]


@pytest.mark.parametrize(("tokens", "picks"), [(0, 2), (3, 0), (3, 2)])
def test_nothing_routed(device, recipe, tokens, picks):
    x, w_up, w_down, ids, weights = problem(device, tokens, picks=picks)
    ids.fill_(2**32 + 1)  # expert 1, if it were cut to 32 bits
    assert torch.equal(g8.moe(x, w_up, w_down, ids, weights, recipe=recipe), torch.zeros_like(x))
    inputs = [each.requires_grad_() for each in (x, w_up, w_down, weights)]
    gradients = torch.autograd.grad(g8.moe(x, w_up, w_down, ids, weights, recipe=recipe).sum(), inputs)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("groups", [1, 7, 128, 1000, 4096])
@pytest.mark.parametrize("slots", [1, 33, 2048, 2049, 4097, 300_001])
def test_routing_is_a_stable_sort(device, groups, slots):
    ids = torch.randint(-1, groups + 1, (slots, 1))
    ids[slots // 2 :: 3] = groups - 1
    ends, row_of_slot, slot_of_row = (
        each.flatten().tolist() for each in torch.ops.grouped_fp8._route(ids.to(device), groups)
    )
    listed = ids.flatten().tolist()
    order = sorted((slot for slot, expert in enumerate(listed) if 0 <= expert < groups), key=listed.__getitem__)
    rows = {slot: row for row, slot in enumerate(order)}
    assert slot_of_row == order + [-1] * (slots - len(order))
    assert row_of_slot == [rows.get(slot, -1) for slot in range(slots)]
    assert ends == ids[order].flatten().bincount(minlength=groups).cumsum(0).tolist()


def test_expert_map_shares_the_layer_among_ranks(device, recipe):
    x, w_up, w_down, ids, weights = problem(device, groups=6)
    ids[0] = 2**32 + 1
    for local in ([4, 1], [0], [5, 3, 2]):
        expert_map = torch.full((6,), -1, device=device, dtype=torch.int32)
        expert_map[local] = torch.arange(len(local), device=device, dtype=torch.int32)
        y = g8.moe(x, w_up[local], w_down[local], ids, weights, recipe=recipe, expert_map=expert_map)
        own_ids = ids.where(torch.isin(ids, torch.tensor(local, device=device)), -1)
        assert relative_error(y, expected(x, w_up, w_down, own_ids, weights, recipe)) < tolerance(device)
    for nowhere in (expert_map[:0], torch.full_like(expert_map, 6)):
        assert not g8.moe(x, w_up, w_down, ids, weights, recipe=recipe, expert_map=nowhere).any()


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(("name", "is_compiled"), [*((name, False) for name in RECIPES), ("mxfp8", True)])
def test_one_ranks_gradients_with_weighted_inputs(device, name, is_compiled):
    x, w_up, w_down, ids, weights = problem(device, groups=3)
    ids, expert_map = torch.randint_like(ids, 8), torch.tensor([-1, 2, -1, -1, 0, 1, -1, -1], device=device)
    leaves, dy = [each.requires_grad_() for each in (x, w_up, w_down, weights)], torch.randn_like(x)

    def layer(x, w_up, w_down, weights):
        return g8.moe(x, w_up, w_down, ids, weights, recipe=RECIPES[name], weight_input=True, expert_map=expert_map)

    y = (torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager") if is_compiled else layer)(*leaves)
    wanted = expected(x, w_up, w_down, expert_map[ids], weights, RECIPES[name], weight_input=True)
    assert relative_error(y, wanted) < tolerance(device)
    dirty(device, ids.numel(), x.shape[1])
    with torch.autograd.detect_anomaly():  # the rows of other ranks' picks must hold no NaN
        results = torch.autograd.grad(y, leaves, dy)
    for pair in zip(results, torch.autograd.grad(wanted, leaves, dy.double()), strict=True):
        assert relative_error(*pair) < 2 * tolerance(device)


@pytest.mark.parametrize(
    "activation", ["swiglu", "gpt_oss", ACTIVATIONS["geglu"]], ids=["halves", "interleaved", "call"]
)
@pytest.mark.parametrize("name", ["rowwise", "mxfp8"])
def test_a_pair_is_the_joined_weight(device, name, activation):
    x, w_up, w_down, ids, weights = problem(device)
    bias = torch.randn_like(w_up[..., 0])
    leaves = [each.requires_grad_() for each in (x, w_up, bias)]

    def split(joined):
        return (joined[:, ::2], joined[:, 1::2]) if activation == "gpt_oss" else joined.chunk(2, 1)

    def run(w_up, bias):
        y = g8.moe(x, w_up, w_down, ids, weights, activation=activation, recipe=name, bias_up=bias)
        return y, *torch.autograd.grad(y, leaves, x)

    y, dx, *joined = run(w_up, bias)
    for given in (bias, split(bias)):
        y_apart, dx_apart, *apart = run(split(w_up), given)
        assert all(
            relative_error(*pair) < tolerance(device) for pair in zip((y_apart, *apart), (y, *joined), strict=True)
        )
        assert relative_error(dx_apart, dx) < 0.06  # gate and up may fall into other blocks of scales


def test_quantized_tokens(device, recipe):
    x, *rest = problem(device, dtype=torch.bfloat16)
    rest[2].clamp_(0, 4)  # a tensorwise scale would leave out tokens that go nowhere
    q = g8.quantize(x, recipe)
    assert torch.equal(g8.moe(q, *rest), g8.moe(x, *rest, recipe=recipe))
    y = g8.moe(q, *rest, weight_input=True, out=x.float())
    assert torch.equal(y, g8.moe(q.dequantize(), *rest, recipe=recipe, weight_input=True))


def test_out_may_be_x(device, recipe):
    x, w_up, *rest = problem(device, dtype=torch.bfloat16)
    for up in (w_up, w_up.chunk(2, 1)):
        y, version = g8.moe(x, up, *rest, recipe=recipe), x._version
        assert g8.moe(x, up, *rest, recipe=recipe, out=x) is x and torch.equal(x, y) and x._version > version


def test_x_may_change_before_backward(device):
    x, w_up, *rest = problem(device)
    y = g8.moe(x, w_up.requires_grad_(), *rest)
    (before,) = torch.autograd.grad(y.sum(), w_up, retain_graph=True)
    x += y.mul_(1)
    assert torch.equal(before, torch.autograd.grad(y.sum(), w_up)[0])


@pytest.mark.parametrize("training", [False, True])
def test_every_option_compiles(device, training):
    def layers(x, w_up, w_down, ids, weights, expert_map, sizes):
        gate, q = g8.Gate(alpha=1.5, limit=2.0, up_bias=1, interleaved=True), g8.quantize(x, "blockwise")
        out = None if training else torch.zeros_like(x)
        options = {"activation": gate, "cache": cache}
        return (
            g8.moe(q, w_up.chunk(2, 1), w_down, ids, weights, expert_map=expert_map, **options),
            g8.moe(x, w_up, w_down, ids, weights, activation=GATES[0], out=out),
            g8.experts(x.view(5, -1, 200), w_up, w_down, sizes=sizes, row_weights=weights[:, 0].view(5, -1), **options),
        )

    torch.compiler.reset()
    cache, inputs = g8.WeightCache(), problem(device)
    inputs += (torch.tensor([1, -1, 0, 4], device=device), torch.tensor([14, 0, 3, 1, 9], device=device))
    leaves = [each.requires_grad_(training) for each in (*inputs[:3], inputs[4])]
    outputs = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs), layers(*inputs)
    assert all(map(torch.equal, *outputs))
    if training:
        gradients = [torch.autograd.grad(sum(y.sum() for y in ys), leaves) for ys in outputs]
        assert all(relative_error(*pair) < 5e-3 for pair in zip(*gradients, strict=True))


@pytest.mark.parametrize("training", [False, True])
def test_one_compiled_graph(device, recipe, training):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" and recipe.name == "rowwise" else "aot_eager")
    compiled = torch.compile(lambda *inputs: g8.moe(*inputs, recipe=recipe), fullgraph=True, backend=counter)
    for tokens in (64, 65, 257):
        inputs = x, w_up, _, ids, weights = problem(device, tokens)
        for each in (x, ids, weights):
            torch._dynamo.mark_dynamic(each, 0)
        leaves = [each.requires_grad_(training) for each in (x, w_up, weights)]
        outputs = compiled(*inputs), g8.moe(*inputs, recipe=recipe)
        results = [(y, *(torch.autograd.grad(y.sum(), leaves) if training else ())) for y in outputs]
        assert all(relative_error(*pair) < 5e-3 for pair in zip(*results, strict=True))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"x must be \[T, H\]", lambda a: a.update(x=a["x"][None])),
        ("expert_ids must be int32 or int64", lambda a: a.update(expert_ids=a["expert_weights"])),
        ("expert_ids must be .* T = 70", lambda a: a.update(expert_ids=a["expert_ids"][1:])),
        (r"expert_weights must have shape \[70, 3\]", lambda a: a.update(expert_weights=a["expert_weights"][:, :1])),
        (r"w_down \[G, H, I\]", lambda a: a.update(w_down=a["w_down"].mT)),
        ("w_up needs 136 rows a group, got 272", lambda a: a.update(activation="relu")),
        ("activation must be a callable or one of", lambda a: a.update(activation="swish")),
        (r"activation's result must have shape \[210, 136\]", lambda a: a.update(activation=torch.relu)),
        (r"bias_down must have shape \[5, 200\]", lambda a: a.update(bias_down=torch.ones(200))),
        ("x is mxfp8", lambda a: a.update(x=g8.quantize(a["x"], "mxfp8"), recipe="blockwise")),
        ("a pair .* got 3 entries", lambda a: a.update(w_up=(a["w_up"],) * 3)),
        ("gate and up must have one shape", lambda a: a.update(w_up=a["w_up"].split(200, 1))),
        ("each of w_up needs 136 rows a group, got 272", lambda a: a.update(w_up=(a["w_up"],) * 2)),
        ("needs a gated activation", lambda a: a.update(w_up=a["w_up"].chunk(2, 1), activation="relu")),
        ("expert_map must be int32 or int64", lambda a: a.update(expert_map=torch.ones(5))),
        ("expert_map must be a Tensor", lambda a: a.update(expert_map=[0, 1])),
        ("expert_map must be 1-D", lambda a: a.update(expert_map=a["expert_ids"])),
        (r"out must have shape \[70, 200\]", lambda a: a.update(out=a["x"][1:])),
        ("out= does not support autograd", lambda a: a.update(out=a["x"], w_up=a["w_up"].requires_grad_())),
        ("out= does not support", lambda a: a.update(out=a["x"], expert_weights=a["expert_weights"].requires_grad_())),
        ("cache must be a WeightCache", lambda a: a.update(cache={})),
        ("w_down is mxfp8", lambda a: a.update(w_down=g8.quantize_weight(a["w_down"], "mxfp8"), recipe="rowwise")),
    ],
)
def test_errors_name_the_argument(message, change):
    arguments = dict(zip(("x", "w_up", "w_down", "expert_ids", "expert_weights"), problem("cpu"), strict=True))
    change(arguments)
    with pytest.raises((TypeError, ValueError), match=f"^moe: .*{message}"):
        g8.moe(**arguments)


@pytest.mark.gpu
def test_graph_replay_gives_the_same_bits(recipe):
    inputs = x, w_up, w_down, ids, weights = problem("cuda", 3000, groups=32, dtype=torch.bfloat16)

    def step():
        leaves = [each.detach().requires_grad_() for each in (x, w_up, w_down, weights)]
        y = g8.moe(*leaves[:3], ids, leaves[3], recipe=recipe)
        return g8.moe(*inputs, recipe=recipe), *torch.autograd.grad(y, leaves, x)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for high in (33, 2, 32):
        ids.random_(0, high)
        graph.replay()
        assert all(map(torch.equal, results, step()))
