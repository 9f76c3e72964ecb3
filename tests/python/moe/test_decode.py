"""The kernels for one token and for a few: they have the five kernels' bits, and they never hang."""

import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from cases import random_mxfp4, relative_error
from layers import GATES, biases, expected, problem, tolerance
from reference import raw
from torch.profiler import ProfilerActivity, profile

import grouped_fp8 as g8

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
RECIPES = ["tensorwise", "rowwise", "blockwise", "mxfp4"]
BATCHES = [*((name, 1) for name in RECIPES), ("rowwise", 3), ("blockwise", 4)]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def quantized_weight(groups, n, k, name):
    return g8.quantize_weight(torch.randn(groups, n, k, device="cuda") / k**0.5, name)


def five_kernels():
    return g8.override(sm_limit=torch.cuda.get_device_properties().multi_processor_count)


def count_token_kernels(run, name="token_kernel"):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
        torch.cuda.synchronize()
    return sum(name in event.name for event in trace.events())


@dataclass
class Tokens:
    """A layer and some batches of tokens, with what the five kernels make of each."""

    inputs: list
    wanted: torch.Tensor

    @classmethod
    def draw(cls, name, count=5, hidden=2048, inner=768, batch=1):
        weights = quantized_weight(16, 2 * inner, hidden, name), quantized_weight(16, hidden, inner, name)
        x, ids = torch.randn(count, batch, hidden).cuda().bfloat16(), torch.randint(-1, 16, (count, batch, 8)).cuda()
        tokens = cls(
            [(*each[:1], *weights, *each[1:]) for each in zip(x, ids, torch.rand(ids.shape).cuda(), strict=True)], None
        )
        with five_kernels():
            tokens.wanted = tokens.run()
        return tokens

    def run(self):
        return torch.cat([g8.moe(*each) for each in self.inputs])

    def check(self, results):
        torch.cuda.synchronize()
        assert all(torch.equal(raw(y), raw(self.wanted)) for y in results)


@pytest.mark.parametrize(("name", "batch"), BATCHES)
@pytest.mark.parametrize(
    ("hidden", "inner", "picks"), [(2048, 768, 8), (7168, 256, 8), (4096, 7168, 2), (2880, 2880, 4)]
)
def test_real_layers_take_these_kernels(hidden, inner, picks, name, batch):
    w_up, w_down = (torch.randn(9, n, k, device="cuda") / k**0.5 for n, k in [(2 * inner, hidden), (hidden, inner)])
    weights = g8.quantize_weight(w_up, name), g8.quantize_weight(w_down, name)
    x, routing = torch.randn(batch, hidden).cuda(), torch.rand(batch, 9).cuda().topk(picks)[::-1]
    kernel, count = ("token_kernel", 1) if batch == 1 else ("few_tokens_kernel", 2)
    assert count_token_kernels(lambda: g8.moe(x, *weights, *routing), kernel) == count
    y = g8.moe(x, *weights, *routing)
    with five_kernels():
        assert count_token_kernels(lambda: g8.moe(x, *weights, *routing), kernel) == 0
        assert torch.equal(y, g8.moe(x, *weights, *routing))


@pytest.mark.parametrize(("name", "batch"), BATCHES)
def test_against_float64(name, batch):
    """Over many tokens, since one has too few values to average out those that tip to an FP8 neighbour."""
    x, w_up, w_down, _, weights = problem("cuda", 24, 5, 4, 1056, 288)
    ids, options = torch.randint(-1, 5, (24, 4)).cuda(), biases(w_up, w_down)
    parts = zip(*(each.split(batch) for each in (x, ids, weights)), strict=True)
    calls = [(tokens, w_up, w_down, *routing) for tokens, *routing in parts]
    y = torch.cat([g8.moe(*call, recipe=name, **options) for call in calls])
    wanted = torch.cat([expected(*call, g8.Recipe(name), hidden_dtype=torch.bfloat16, **options) for call in calls])
    assert relative_error(y, wanted) < tolerance("cuda")
    assert abs((y * wanted).sum() / wanted.square().sum() - 1) < 0.003


def mxfp4_weight(rng, shape):
    """Perhaps with scales that are far apart: everywhere, in a few blocks, or only in blocks of zeros."""
    kind, w = rng.choice(["near", "far", "few", "zeros"]), random_mxfp4(shape, "cuda", 2)
    scale = w.scale.view(torch.uint8).sub_(8)
    is_lowered = torch.rand(scale.shape, device="cuda") < {"near": 0, "few": 0.001}.get(kind, 0.3)
    scale -= is_lowered * torch.randint_like(scale, 5, 40)
    if kind == "zeros":
        w.data.view(*scale.shape, 16)[is_lowered] = 0
    return w


def draw_call(rng, batch):
    names = [*RECIPES, "folded"] if batch == 1 else ["rowwise", "blockwise", "folded"]
    name, dtype = rng.choice(names), rng.choice(FLOATS)
    step = rng.choice([32 if name == "mxfp4" else 16, 128])
    hidden, inner = (step * round((most / step) ** rng.random()) for most in (8192, 2048))
    groups, picks = (
        rng.randint(1, rng.choice([6, 6 * batch])),
        rng.choice([1, 2, 4, 8, rng.randint(1, min(16, 32 // batch))]),
    )
    x = torch.randn(batch, hidden, device="cuda", dtype=dtype) * rng.choice([1, 1, 1, 1e-3, 30, 0])
    options = {
        "activation": rng.choice(["swiglu", "geglu", *GATES]),
        "weight_input": (picks == 1 or batch > 1) and rng.random() < 0.3,
    }
    shapes = [(groups, 2 * inner, hidden), (groups, hidden, inner)]
    if name == "folded":
        options["recipe"] = g8.Recipe("mxfp8", fold=True, rounding=rng.choice(["floor", g8.Recipe("mxfp8").rounding]))
        weights = [torch.randn(shape, device="cuda", dtype=dtype) / shape[2] ** 0.5 for shape in shapes]
    else:
        weights = [mxfp4_weight(rng, shape) if name == "mxfp4" else quantized_weight(*shape, name) for shape in shapes]
        if rng.random() < 0.25 and not options["weight_input"]:
            x = g8.quantize(x, name)
    for key, shape in zip(("bias_up", "bias_down"), shapes, strict=True):
        if rng.random() < 0.4:
            options[key] = torch.randn(shape[:2], device="cuda", dtype=rng.choice(FLOATS))
    if rng.random() < 0.3:
        options["expert_map"] = torch.randint(-1, groups, (groups + 1,), device="cuda")
    ids = torch.randint(
        -rng.randint(0, 1), groups, (batch, picks), device="cuda", dtype=rng.choice([torch.int32, torch.int64])
    )
    return (x, *weights, ids, torch.rand(batch, picks, device="cuda", dtype=rng.choice(FLOATS))), options


@pytest.mark.parametrize("kernel", ["token_kernel", "few_tokens_kernel"])
def test_the_bits_of_the_five_kernels(seeds, kernel):
    def compare():
        for seed in seeds:
            torch.manual_seed(seed)
            rng = random.Random(seed)
            inputs, options = draw_call(rng, 1 if kernel == "token_kernel" else rng.randint(2, 4))
            y = g8.moe(*inputs, **options)
            with five_kernels():
                wanted = g8.moe(*inputs, **options)
            torch.testing.assert_close(y, wanted, rtol=0, atol=0, equal_nan=True, msg=f"seed {seed}")

    assert count_token_kernels(compare, kernel) > 0.8 * len(seeds) * (1 if kernel == "token_kernel" else 2)


@pytest.mark.parametrize(("name", "batch"), BATCHES)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_token_that_is_not_finite(name, batch, value):
    tokens = Tokens.draw(name, 1, batch=batch)
    tokens.inputs[0][0][0, 77] = value
    y = tokens.run()
    assert y[0].isnan().all() and torch.equal(y[1:], tokens.wanted[1:])


@pytest.mark.parametrize("batch", [1, 4])
def test_every_pick_dropped(batch):
    x, w_up, w_down, ids, weights = Tokens.draw("rowwise", 1, batch=batch).inputs[0]
    assert not g8.moe(x, w_up, w_down, torch.full_like(ids, -1), weights * torch.nan).any()


@pytest.mark.parametrize("batch", [1, 4])
def test_fast_accum_takes_them_too(batch):
    tokens, recipe = Tokens.draw("rowwise", 1, batch=batch), g8.Recipe("rowwise", fast_accum=True)
    x, *rest = tokens.inputs[0]
    assert count_token_kernels(lambda: g8.moe(x, *rest, recipe=recipe), "grouped_gemm") == 0
    tokens.check([g8.moe(each, *rest, recipe=recipe).detach() for each in (x, x.clone().requires_grad_())])


@pytest.mark.parametrize(("name", "batch"), BATCHES)
def test_where_the_result_goes(name, batch):
    tokens = Tokens.draw(name, 1, batch=batch)
    x, *rest = tokens.inputs[0]
    strided = torch.zeros(batch, 2 * x.shape[1], device="cuda", dtype=x.dtype)
    tokens.check([g8.moe(x, *rest, out=out) for out in (torch.empty_like(x), strided[:, ::2], x)])
    assert not strided[:, 1::2].any()


@pytest.mark.parametrize(("name", "batch"), BATCHES)
@pytest.mark.parametrize("free_sms", [1, 7, 70])
def test_beside_a_kernel_that_holds_sms(name, batch, free_sms):
    """The other kernel lets go only after the layers have ended."""
    from sm_holder import SmHolder

    tokens = Tokens.draw(name, batch=batch)
    tokens.run()
    with torch.cuda.stream(torch.cuda.Stream()), SmHolder(free_sms) as holder:
        results = [tokens.run() for _ in range(3)]
    tokens.check(results)
    assert not holder.gave_up()


@pytest.mark.parametrize(("name", "batch"), BATCHES)
def test_on_several_streams(name, batch):
    layers, results = [Tokens.draw(name, batch=batch) for _ in range(6)], [[] for _ in range(6)]
    streams = [torch.cuda.Stream(priority=-(i % 2)) for i in range(6)]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
    for _ in range(20):
        for tokens, stream, each in zip(layers, streams, results, strict=True):
            with torch.cuda.stream(stream):
                each.append(tokens.run())
    for tokens, each in zip(layers, results, strict=True):
        tokens.check(each)


def captured(tokens):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tokens.run()
    return graph, y


@pytest.mark.parametrize(("name", "batch"), BATCHES)
def test_graphs_replayed_at_the_same_time(name, batch):
    """They were all captured on one stream."""
    layers = [Tokens.draw(name, batch=batch) for _ in range(4)]
    replays = [(*captured(tokens), torch.cuda.Stream(), []) for tokens in layers]
    for _ in range(200):
        for graph, y, stream, results in replays:
            with torch.cuda.stream(stream):
                graph.replay()
                results.append(y.clone())
    for tokens, (*_, results) in zip(layers, replays, strict=True):
        tokens.check(results)


@pytest.mark.slow
def test_more_graphs_than_exchanges():
    """The later ones hold other kernels, until some graphs are freed."""
    tokens = Tokens.draw("rowwise", 1, 256, 128)
    graphs = [captured(tokens) for _ in range(130)]
    assert [count_token_kernels(graphs[i][0].replay) for i in (0, -1)] == [1, 0]
    tokens.check([graphs[0][1], graphs[-1][1]])
    del graphs
    torch.cuda.synchronize()
    assert count_token_kernels(captured(tokens)[0].replay) == 1


def replay_for_a_while():
    """What each of two processes does, once both are ready."""
    tokens = Tokens.draw("rowwise")
    graph, y = captured(tokens)
    print("ready", flush=True)
    input()
    differs = torch.zeros_like(y, dtype=torch.bool)
    for _ in range(3000):
        graph.replay()
        differs |= y != tokens.wanted
    assert not differs.any()


@pytest.mark.slow
def test_in_two_processes():
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    program = f"import sys; sys.path += {folders}; import test_decode; test_decode.replay_for_a_while()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(2)]
    try:
        assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 2
        for worker in workers:
            print(file=worker.stdin, flush=True)
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
