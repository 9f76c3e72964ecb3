"""Long runs with changing routing, and growth with size."""

import gc

import pytest
import torch
from cases import offsets, random_operands, relative_error
from reference import product

import grouped_fp8 as g8

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
REPLAYS = 10_000
GROUPS, ROWS = 6, 1100


def routings(count=7):
    """Sizes from even to lopsided, which leave some groups empty and some rows unused."""
    loads = [(skew * torch.randn(GROUPS)).softmax(0) for skew in range(count - 1)]
    return [(load * ROWS).long().tolist() for load in loads] + [[0] * GROUPS]


def bits_differ(results, expected):
    pairs = zip(results, expected, strict=True)
    return torch.stack([(a.view(torch.int16) != b.view(torch.int16)).any() for a, b in pairs]).any()


def check_replays(step, offs, all_sizes):
    """Replays a graph of `step` as `offs` changes. It must give the bits of a lone call, and allocate nothing."""
    sources, expected = [offsets(sizes, "cuda") for sizes in all_sizes], []
    with torch.cuda.stream(torch.cuda.Stream()):
        for source in sources:
            torch.cuda.synchronize()
            offs.copy_(source)
            expected.append(step())
    graph, verdict = torch.cuda.CUDAGraph(), torch.zeros((), dtype=torch.bool, device="cuda")
    with torch.cuda.graph(graph):
        results = step()
    memory = []
    for replay in range(REPLAYS):
        offs.copy_(sources[replay % len(sources)])
        graph.replay()
        verdict |= bits_differ(results, expected[replay % len(sources)])
        if replay in (len(sources), REPLAYS - 1):
            memory.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert not verdict
    assert memory[0] == memory[1]
    return expected


@pytest.mark.parametrize("config", g8.configs())
def test_replays_of_a_gemm(recipe, config):
    """pad_groups writes the offsets, and may still be running when the GEMM starts and guesses them."""
    all_sizes = [[size // 32 * 32 for size in sizes] for sizes in routings()]
    x, w = random_operands([ROWS] * GROUPS, recipe, "cuda", n=1160, k=640, rows=ROWS)
    offs, rows = offsets(all_sizes[0], "cuda"), torch.zeros(ROWS, 8, device="cuda")

    def step():
        return [g8.grouped_linear(x, w, g8.pad_groups(rows, offs)[1])]

    with g8.override(config):
        expected = check_replays(step, offs, all_sizes)
    for sizes, (y,) in zip(all_sizes[:-1], expected, strict=False):
        assert relative_error(y, product(x, w, sizes)) < 4e-3


def test_replays_of_a_training_step(recipe):
    all_sizes = routings()
    x, dy, w = (
        torch.randn(*shape, device="cuda").bfloat16() for shape in [(ROWS, 384), (ROWS, 512), (GROUPS, 512, 384)]
    )
    offs = offsets(all_sizes[0], "cuda")

    def step():
        inputs = [x.detach().requires_grad_(), w.detach().requires_grad_()]
        y = g8.grouped_linear(*inputs, offs, recipe=recipe)
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)]

    expected = check_replays(step, offs, all_sizes)
    assert relative_error(expected[0][0], product(x, w, all_sizes[0])) < 0.05


def test_memory_grows_linearly(recipe):
    def peak_of_a_step(groups, rows):
        x = torch.ones(rows, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        w = torch.ones(groups, 256, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        offs = offsets([rows // groups] * groups, "cuda")
        gc.collect()  # or an earlier test's tensors could be freed during the step
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with g8.override(g8.configs()[-1]):  # a narrow tile needs less scratch for MXFP8
            g8.grouped_linear(x, w, offs, recipe=recipe).backward(x.detach())
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    usual = peak_of_a_step(128, 40960)
    for groups, rows in [(1280, 40960), (128, 409600), (1280, 409600)]:
        assert peak_of_a_step(groups, rows) <= 10.01 * usual
