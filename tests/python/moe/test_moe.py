"""The whole layer, against float64 one expert at a time."""

import math

import pytest
import torch
from cases import relative_error
from reference import ACTIVATIONS, rounded
from torch._dynamo.testing import CompileCounterWithBackend

import grouped_fp8 as g8

RECIPES = {name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")}
RECIPES["folded"] = g8.Recipe("mxfp8", fold=True, fast_accum=True)


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


def problem(device, tokens=70, groups=5, picks=3, hidden=200, inner=136, gated=True, dtype=torch.float32):
    x = torch.randn(tokens, hidden, device=device, dtype=dtype)
    w_up = torch.randn(groups, inner * (1 + gated), hidden, device=device, dtype=dtype) / hidden**0.5
    w_down = torch.randn(groups, hidden, inner, device=device, dtype=dtype) / inner**0.5
    ids = torch.randint(-1, groups + 1, (tokens, picks), device=device)  # some name no expert, and some repeat
    return x, w_up, w_down, ids, torch.rand(tokens, picks, device=device)


def biases(w_up, w_down):
    return {"bias_up": torch.randn_like(w_up[..., 0]), "bias_down": torch.randn_like(w_down[..., 0])}


def expected(x, w_up, w_down, ids, weights, recipe=None, activation="swiglu", weight_input=False, **bias):
    """Unquantized, and differentiable, if there is no recipe."""
    token, pick = ((ids >= 0) & (ids < len(w_up))).nonzero().T
    expert, weight = ids[token, pick], weights[token, pick, None].double()

    def linear(rows, w, bias):
        rows, w = (rounded(rows, recipe), rounded(w, recipe, True)) if recipe else (rows, w.double())
        return (w[expert] @ rows[..., None])[..., 0] + (0 if bias is None else bias[expert].double())

    hidden = linear(x[token].double() * (weight if weight_input else 1), w_up, bias.get("bias_up"))
    rows = linear(ACTIVATIONS[activation](hidden), w_down, bias.get("bias_down"))
    return torch.zeros_like(x, dtype=torch.float64).index_add(0, token, rows * (1 if weight_input else weight))


@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_forward(device, recipe, activation, weight_input):
    x, w_up, w_down, ids, weights = problem(device, gated=activation in ("swiglu", "geglu", "gpt_oss"))
    x *= 6  # past gpt-oss's clamps
    weights[(ids < 0) | (ids >= 5)] = math.nan
    options = {"recipe": recipe, "activation": activation, "weight_input": weight_input, **biases(w_up, w_down)}
    y = g8.moe(x, w_up, w_down, ids, weights, **options)
    # The first GEMM's rounding tips a few of the second's inputs over to their FP8 neighbours.
    assert relative_error(y, expected(x, w_up, w_down, ids, weights, **options)) < 0.015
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
@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
def test_gradients(device, recipe, activation, weight_input):
    x, w_up, w_down, ids, weights = problem(device)
    ids[ids == 2], ids[7], x[7] = 0, -1, math.nan  # an idle expert, and a token that goes nowhere
    options = {"activation": activation, "weight_input": weight_input, **biases(w_up, w_down)}
    inputs = [each.requires_grad_() for each in (x, w_up, w_down, weights, options["bias_up"], options["bias_down"])]
    dy = torch.randn_like(x)
    y = g8.moe(x, w_up, w_down, ids, weights, recipe=recipe, **options)
    assert relative_error(y, expected(x, w_up, w_down, ids, weights, recipe, **options)) < 0.015
    results = torch.autograd.grad(y, inputs, dy)
    wanted = torch.autograd.grad(expected(x, w_up, w_down, ids, weights, **options), inputs, dy.double())
    assert all(relative_error(*pair) < 0.09 for pair in zip(results, wanted, strict=True))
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

    assert relative_error(g8.moe(*inputs, activation=gate, recipe=recipe), expected(*inputs, recipe)) < 0.015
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
@pytest.mark.parametrize("slots", [1, 33, 4096, 4097, 300_001])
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
