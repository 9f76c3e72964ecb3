"""`accumulate=True`, on all three functions."""

import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from cases import relative_error
from layers import RECIPES, biases, expected, problem
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from two_gpu_ranks import run_on_two_gpu_ranks
from two_ranks import run_on_two_ranks

import grouped_fp8 as g8
from grouped_fp8._moe import chunks

TOKENS, GROUPS, HIDDEN, INNER = 48, 3, 96, 64
UP, HALF, DOWN = (GROUPS, 2 * INNER, HIDDEN), (GROUPS, INNER, HIDDEN), (GROUPS, HIDDEN, INNER)


def picks(x):
    ids = torch.arange(2 * TOKENS, device=x.device).view(-1, 2) % GROUPS
    return ids, x[:, :2].detach().sigmoid()


def sizes(x):
    return torch.arange(GROUPS, device=x.device) * 15  # one group is empty


def slabs(x):
    return x.view(GROUPS, -1, HIDDEN)


# Each call's weights, and the call.
CALLS = {
    "moe": ((UP, DOWN), lambda x, up, down, **o: g8.moe(x, up, down, *picks(x), **o)),
    "pair": ((HALF, HALF, DOWN), lambda x, gate, up, down, **o: g8.moe(x, (gate, up), down, *picks(x), **o)),
    "callable": ((HALF, DOWN), lambda x, up, down, **o: g8.moe(x, up, down, *picks(x), activation=torch.tanh, **o)),
    "weight_input": ((UP, DOWN), lambda x, up, down, **o: g8.moe(x, up, down, *picks(x), weight_input=True, **o)),
    "experts": ((UP, DOWN), lambda x, up, down, **o: g8.experts(x, up, down, sizes=sizes(x), **o)),
    "slabs": ((UP, DOWN), lambda x, up, down, **o: g8.experts(slabs(x), up, down, **o)),
    "linear": ((UP,), lambda x, w, **o: g8.grouped_linear(x, w, sizes=sizes(x), **o)),
    "dense": ((UP[1:],), lambda x, w, **o: g8.grouped_linear(slabs(x), w, **o)),
}


def setting(name, device, main_grad=None, dtype=torch.bfloat16):
    """The call, its input and its weights. Each `main_grad` is a part of one buffer, as in Megatron."""
    torch.manual_seed(0)
    shapes, call = CALLS[name]
    x = torch.randn(TOKENS, HIDDEN, device=device, dtype=dtype, requires_grad=True)
    weights = [torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype) / 8) for shape in shapes]
    if main_grad is not None:
        counts = [weight.numel() for weight in weights]
        buffer = torch.zeros(sum(counts), device=device, dtype=main_grad)
        for weight, part in zip(weights, buffer.split(counts), strict=True):
            weight.main_grad = part.view(weight.shape)
    return call, x, weights


def train(call, x, weights, **options):
    """Both forward passes come first, as in a pipeline."""
    losses = [call(x * factor, *weights, **options).float().square().sum() for factor in (1, -0.7)]
    for loss in losses:
        loss.backward()


def totals(weights):
    return [getattr(weight, "main_grad", weight.grad) for weight in weights]


def by_autograd(name, device, **options):
    call, x, weights = setting(name, device)
    train(call, x, weights, **options)
    return x.grad, totals(weights)


def assert_same_totals(weights, wanted):
    for weight, found, gradient in zip(weights, totals(weights), wanted, strict=True):
        assert weight.grad is None or not hasattr(weight, "main_grad")
        if found.dtype == gradient.dtype:
            assert torch.equal(found, gradient)
        else:  # a float32 total has never been rounded to bfloat16
            assert relative_error(found, gradient) < 4e-3
            assert (found != found.bfloat16()).sum() > 0.9 * found.count_nonzero()


@pytest.mark.parametrize("main_grad", [None, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_the_total_is_autograds(device, name, main_grad):
    dx, wanted = by_autograd(name, device)
    call, x, weights = setting(name, device, main_grad)
    train(call, x, weights, accumulate=True, cache=g8.WeightCache())
    assert_same_totals(weights, wanted)
    assert torch.equal(x.grad, dx)


@pytest.mark.parametrize("recipe", [*RECIPES.values(), g8.Recipe("rowwise", wgrad_bf16=True)], ids=str)
def test_every_recipe_adds_a_gradient_of_the_right_size(device, recipe):
    x, w_up, w_down, ids, scores = problem(device, 300, inner=128)
    bias, dy = biases(w_up, w_down), torch.randn_like(x)
    weights = [w_up.requires_grad_(), w_down.requires_grad_()]
    for each in bias.values():
        each.requires_grad_().main_grad = torch.zeros_like(each)
    w_up.main_grad, w_down.grad = torch.ones_like(w_up), torch.ones_like(w_down)
    g8.moe(x, *weights, ids, scores, recipe=recipe, accumulate=True, **bias).backward(dy)
    exact = torch.autograd.grad(expected(x, *weights, ids, scores, **bias), weights, dy.double())
    for total, wanted in zip(totals(weights), exact, strict=True):
        assert relative_error(total - 1, wanted) < 0.12
        scale = ((total - 1) * wanted).sum() / wanted.double().square().sum()
        assert abs(scale - 1) < (0.03 if recipe.rounding == "floor" else 7e-3)
    assert all(each.grad.any() and not each.main_grad.any() for each in bias.values())


@pytest.mark.parametrize("name", ["moe", "pair", "experts", "linear", "dense"])
def test_no_gradient_passes_through_autograd(device, name):
    call, x, weights = setting(name, device)
    train(call, x, weights, accumulate=True)
    seen, addresses = [], [weight.grad.data_ptr() for weight in weights]
    for node in (nodes := [torch.autograd.graph.get_gradient_edge(weight).node for weight in weights]):
        node.register_prehook(lambda grads: seen.append(grads[0].is_sparse and grads[0]._nnz() == 0))
    train(call, x, weights, accumulate=True)
    assert seen == [True] * 2 * len(nodes)
    assert addresses == [weight.grad.data_ptr() for weight in weights]


@pytest.mark.parametrize("name", ["moe", "slabs"])
def test_a_call_in_chunks(device, name, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 16000)
    _, wanted = by_autograd(name, device, recipe="tensorwise")
    call, x, weights = setting(name, device, torch.float32)
    train(call, x, weights, accumulate=True, recipe="tensorwise")
    for total, gradient in zip(totals(weights), wanted, strict=True):
        assert relative_error(total, gradient) < 6e-3


@pytest.mark.parametrize("total_is_transposed", [False, True])
def test_a_transposed_leaf(device, total_is_transposed):
    call, x, (weight,) = setting("linear", device, dtype=torch.float32)
    weight = weight.detach().mT.contiguous().mT.requires_grad_()
    (wanted,) = torch.autograd.grad(call(x, weight).square().sum(), weight)
    weight.main_grad = torch.zeros_like(weight) if total_is_transposed else weight.new_zeros(weight.shape)
    call(x, weight, accumulate=True).square().sum().backward()
    assert torch.equal(weight.main_grad, wanted)


def test_the_total_is_looked_up_in_backward(device):
    call, x, weights = setting("moe", device)
    wanted = torch.autograd.grad(call(x, *weights).sum(), weights)
    stale = weights[0].grad = torch.ones_like(weights[0])
    loss = call(x, *weights, accumulate=True).sum()
    weights[0].grad, weights[1].main_grad = None, torch.zeros_like(weights[1])
    loss.backward()
    assert_same_totals(weights, wanted)
    assert (stale == 1).all()


def test_other_uses_of_the_weight_count(device):
    call, x, (weight,) = setting("linear", device, dtype=torch.float32)
    (wanted,) = torch.autograd.grad(call(x, weight).sum(), weight)
    weight.grad = torch.zeros_like(weight)
    (sum(call(x, weight, accumulate=each).sum() for each in (True, True, False)) + weight.sum()).backward()
    torch.testing.assert_close(weight.grad, 3 * wanted + 1)


def test_frozen_weights_and_no_grad(device):
    call, x, (up, down) = setting("moe", device)
    for frozen in (up.detach(), g8.quantize_weight(up.detach(), "rowwise")):
        (wanted,), down.grad = torch.autograd.grad(call(x, frozen, down).sum(), down), torch.zeros_like(down)
        call(x, frozen, down, accumulate=True).sum().backward()
        assert torch.equal(down.grad, wanted) and up.grad is None
    with torch.no_grad():
        assert torch.equal(call(x, up * 1, down, accumulate=True), call(x, up, down))


@pytest.mark.parametrize("main_grad", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["moe", "linear"])
def test_only_a_pass_that_accumulates_touches_the_total(device, name, main_grad):
    call, x, weights = setting(name, device, main_grad)
    wanted = torch.autograd.grad(call(x, *weights).sum(), weights)
    for weight in weights if main_grad is None else ():
        weight.grad = torch.zeros_like(weight)
    for retains in (False, True):
        torch.autograd.grad(call(x, *weights, accumulate=True).sum(), x, retain_graph=retains)
        call(x, *weights, accumulate=True).sum().backward(inputs=[x], retain_graph=retains)
        found = torch.autograd.grad(call(x, *weights, accumulate=True).sum(), weights, retain_graph=retains)
        assert all(map(torch.equal, found, wanted))
    assert not any(total.any() for total in totals(weights))
    call(x, *weights, accumulate=True).sum().backward(inputs=weights[-1:])
    assert [bool(total.any()) for total in totals(weights)] == [False] * (len(weights) - 1) + [True]


def test_hooks_on_the_weight_run(device):
    call, x, (weight,) = setting("linear", device)
    (wanted,), seen = torch.autograd.grad(call(x, weight).sum(), weight), []
    weight.grad = torch.zeros_like(weight)
    weight.register_post_accumulate_grad_hook(lambda _: seen.append(totals([weight])[0].clone()))
    call(x, weight, accumulate=True).sum().backward()
    with weight.register_hook(lambda gradient: -gradient):
        call(x, weight, accumulate=True).sum().backward()
    weight.main_grad = torch.zeros_like(weight)
    call(x, weight, accumulate=True).sum().backward()
    assert torch.equal(torch.stack(seen), torch.stack([wanted, 0 * wanted, wanted]))


def _saving_ours(context, operator, *arguments, **options):
    return CheckpointPolicy.PREFER_RECOMPUTE if operator.namespace == "aten" else CheckpointPolicy.MUST_SAVE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, _saving_ours)},
}


@pytest.mark.parametrize("main_grad", [None, torch.float32], ids=str)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing(device, kind, main_grad):
    call, x, weights = setting("moe", device, main_grad)
    train(lambda x, *w: checkpoint(lambda x: call(x, *w, accumulate=True), x, **CHECKPOINTS[kind]), x, weights)
    assert_same_totals(weights, by_autograd("moe", device)[1])


COMPILED = [("moe", None), *itertools.product(["moe", "experts", "dense", "checkpointed"], [torch.float32])]


@pytest.mark.parametrize(("name", "main_grad"), COMPILED, ids=str)
def test_compiled(device, name, main_grad):
    call_name = "moe" if name == "checkpointed" else name
    call, wanted = CALLS[call_name][1], by_autograd(call_name, device)[1]

    def layer(*inputs):
        accumulating = partial(call, accumulate=True)
        return checkpoint(accumulating, *inputs, use_reentrant=False) if name != call_name else accumulating(*inputs)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if name == "experts" else "aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):  # as two layers share one graph
            _, x, weights = setting(call_name, device, main_grad)
            train(compiled, x, weights)
            for weight, total, gradient in zip(weights, totals(weights), wanted, strict=True):
                assert relative_error(total, gradient) < 4e-3 and (weight.grad is None or main_grad is None)


@pytest.mark.gpu
@pytest.mark.parametrize("main_grad", [None, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["moe", "experts", "linear"])
def test_each_replay_of_a_graph_adds(name, main_grad):
    call, x, weights = setting(name, "cuda", main_grad)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call(x, *weights, accumulate=True).sum().backward()
    torch.cuda.synchronize()
    wanted = [total.clone() for total in totals(weights)]
    with torch.cuda.graph(graph, stream=stream):
        call(x, *weights, accumulate=True).sum().backward()
    for total in totals(weights):
        total.zero_()
    for _ in range(3):
        graph.replay()
    assert_same_totals(weights, wanted)


@pytest.mark.parametrize(("name", "label"), [("moe", "w_up"), ("pair", r"w_up\[0\]"), ("linear", "weight")])
def test_refusals(name, label):
    call, x, (weight, *others) = setting(name, "cpu")
    with pytest.raises(TypeError, match="accumulate must be True or False, got 1"):
        call(x, weight, *others, accumulate=1)
    call = partial(call, accumulate=True)
    for computed in (weight.float(), weight[:]):
        with pytest.raises(ValueError, match=f"with accumulate=True, {label} must be a leaf"):
            call(x, computed, *others)
    with pytest.raises(ValueError, match=r"does not support torch\.func"):
        torch.func.grad(lambda w: call(x, w, *others).sum())(weight)
    for main_grad, error, message in [
        ([], TypeError, "must be a Tensor or None, got list"),
        (torch.zeros(weight.shape, dtype=torch.float16), TypeError, "must be float32 or bfloat16, got torch.float16"),
        (torch.zeros(weight.shape[1:]), ValueError, "must have the weight's shape and device"),
        (torch.zeros(weight.shape, device="meta"), ValueError, "must have the weight's shape and device.* on meta"),
    ]:
        weight.main_grad = None
        loss = call(x, weight, *others).sum()
        weight.main_grad = main_grad
        for step in (loss.backward, partial(call, x, weight, *others)):
            with pytest.raises(error, match=rf"{label}\.main_grad {message}"):
                step()
    weight.main_grad = torch.zeros_like(weight)
    with weight.register_hook(lambda gradient: None), pytest.raises(RuntimeError, match="has a hook"):
        call(x, weight, *others)


def test_ddp_and_fsdp2(device, tmp_path):
    launch = run_on_two_ranks if device == "cpu" else run_on_two_gpu_ranks
    assert launch(Path(__file__).parent / "accumulate_worker.py", tmp_path).count("passed") == 2
