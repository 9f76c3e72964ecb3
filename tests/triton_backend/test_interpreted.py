"""The Triton kernels' results, on the CPU. The interpreter is slow, so the cases are few and small."""

import math
import os
from functools import partial

import interpreter
import pytest
import torch
from cases import assert_exact, dirty, linear32, offsets, random_operands, relative_error, stepped, steps
from reference import product, values

import grouped_fp8 as g8
from grouped_fp8._backends.triton import gemm, schedule, tiles

if os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip("needs TRITON_INTERPRET=1", allow_module_level=True)
interpreter.serve_the_cpu()

RECIPES = ["tensorwise", "rowwise", "blockwise", "mxfp8"]


@pytest.fixture(autouse=True)
def on_ada(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(gemm, "_capability", lambda device: 89)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("tile", tiles.TILES, ids=lambda tile: tile.name)
def test_each_tile_with_nothing_aligned(monkeypatch, tile, recipe):
    monkeypatch.setattr(tiles, "choose_tile", lambda *_: tile)
    sizes = [tile.tokens + 1, 0, 2]
    x, w = random_operands(sizes, recipe, "cpu", n=131, k=137, rows=sum(sizes) + 3)
    for data in (x.data, w.data):  # NaN between the rows
        data.view(torch.uint8).as_strided((data.shape[:-1].numel() - 1, 7), (144, 1), 137).fill_(0x7F)
    bias = torch.randn(131, 3).half().T
    dirty("cpu", len(x.data), 131)
    y = linear32(x, w, offsets(sizes, "cpu"), bias=bias)
    assert relative_error(y, product(x, w, sizes, bias)) < 1e-6


@pytest.mark.parametrize("recipe", RECIPES)
def test_masked_batched_and_dense(recipe):
    x, w = stepped((2, 5, 160), recipe, False, "cpu"), stepped((2, 24, 160), recipe, True, "cpu")
    full, used = values(x) @ values(w).mT, (torch.arange(5) < torch.tensor([[0], [3]]))[..., None]
    assert_exact(linear32(x, w), full)
    assert_exact(linear32(x, w, sizes=[0, 3]), full * used)
    for out in (torch.full((2, 5, 24), 3.0), torch.full((24, 5, 2), 3.0).permute(2, 1, 0)):
        assert_exact(g8.grouped_linear(x, w, sizes=[0, 3], out=out), full.where(used, 3.0))
    dense = stepped((24, 160), recipe, True, "cpu")
    assert_exact(g8.grouped_linear(x, dense), (values(x) @ values(dense).T).bfloat16())


@pytest.mark.parametrize("recipe", RECIPES)
def test_row_weights(recipe):
    x, w = random_operands([3, 0, 20], recipe, "cpu", n=24, k=160, rows=25)
    bias, weights = torch.randn(3, 24), torch.randn(50)[::2]
    operands = (x.data, w.data, x.scale, w.scale, offsets([3, 0, 20], "cpu"), recipe, None, bias)
    y = torch.ops.grouped_fp8.grouped_gemm(*operands, out_dtype=torch.float32, row_weights=weights)
    assert relative_error(y, product(x, w, [3, 0, 20], bias) * weights[:, None]) < 1e-6


@pytest.mark.parametrize(
    "recipe", [*RECIPES, g8.Recipe("rowwise", wgrad_bf16=True), g8.Recipe("rowwise", alignment=32)]
)
def test_gradients(recipe):
    """Each value is 1.75 times a power of two, which every recipe holds exactly."""
    sizes = [3, 0, 130]
    x, w, dy = (1.75 * 2.0 ** torch.randint(-2, 3, shape) for shape in ((135, 20), (3, 12, 20), (135, 12)))
    y = g8.grouped_linear(x.requires_grad_(), w.requires_grad_(), offsets(sizes, "cpu"), recipe=recipe)
    expected = torch.autograd.grad(product(x, w, sizes), (x, w), dy.double())
    for gradient, exact in zip(torch.autograd.grad(y, (x, w), dy), expected, strict=True):
        assert relative_error(gradient, exact) < 1e-6


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_every_code_on_a_gpu_without_fp8(monkeypatch, recipe):
    monkeypatch.setattr(gemm, "_capability", lambda device: 80)
    x, w, _ = steps([1], recipe, "cpu", n=256, k=1)
    w.data.view(torch.uint8).copy_(torch.arange(256).view(1, 256, 1))
    assert_exact(linear32(x, w, [1]), product(x, w, [1]))


def test_blocks_take_many_tiles_under_an_sm_limit():
    x, w, expected = steps([1] * 10, "rowwise", "cpu", n=80, k=16)
    with g8.override(sm_limit=3):
        assert_exact(linear32(x, w, sizes=[1] * 10), expected)


def test_blocked_weight_scales():
    x, w, expected = steps([3, 4], "mxfp8", "cpu", 40, 160)
    multiply = partial(torch.ops.grouped_fp8.grouped_gemm, out_dtype=torch.float32)
    assert_exact(multiply(x.data, w.data, x.scale, g8.to_blocked(w.scale), offsets([3, 4], "cpu"), "mxfp8"), expected)


@pytest.mark.parametrize(
    ("name", "groups"),
    [("offs", [3, 2]), ("offs", [-1, 2]), ("offs", [2, 2**32 + 3]), ("sizes", [3, 4]), ("sizes", [2**63 - 1] * 2)],
)
def test_bad_groups_give_nan(name, groups):
    x, w, _ = steps([3, 3], "rowwise", "cpu", 8, 16)
    y = g8.grouped_linear(x, w, out=torch.zeros(6, 8), **{name: torch.tensor(groups)})
    assert_exact(y, torch.full((6, 8), math.nan))


def test_the_schedule_of_many_groups():
    sizes = torch.zeros(4096, 2, dtype=torch.int64)[:, 1]
    sizes[[7, 300, 4095]] = torch.tensor([17, 1, 2])
    table = torch.full((6, 4), -7, dtype=torch.int32)
    schedule.write_table(table, torch.empty(40, 1), None, sizes, 16, fills=True)
    assert table.tolist() == [
        [7, 0, 16, 16],
        [7, 16, 1, 1],
        [300, 17, 1, 1],
        [4095, 18, 2, 16],
        [4095, 34, 0, 6],
        [0] * 4,
    ]
