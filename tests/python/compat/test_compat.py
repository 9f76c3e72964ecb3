"""The drop-in names against float64 and, where they run, against the originals."""

import importlib
import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import offsets, random_operands, relative_error
from reference import product, values
from two_ranks import run_on_two_ranks

import grouped_fp8 as g8
from grouped_fp8 import compat

SIZES, N, K = [32, 0, 160, 64], 144, 288
BF16_ERROR = 4e-3
ROW = F.ScalingType.RowWise


def original(name):
    if name == "scaled_grouped_mm":
        return torch._scaled_grouped_mm
    pytest.importorskip("mslk")
    modules = {"matmul_fp8_row": "mslk.gemm.triton.fp8_gemm", "quantize_fp8_row": "mslk.quantize.triton.fp8_quantize"}
    return getattr(importlib.import_module(modules[name]) if name in modules else torch.ops.mslk, name)


def by_depth(recipe, device, depths=(32, 0, 160, 64)):
    """Operands whose groups divide K, each quantized on its own, and their product."""
    parts = [
        [
            g8.quantize(torch.randn(rows, max(depth, 1), device=device) * 3**group, recipe)
            for group, depth in enumerate(depths)
        ]
        for rows in (48, N)
    ]
    a, b = (torch.cat([q.data[:, :depth] for q, depth in zip(side, depths, strict=True)], 1) for side in parts)
    expected = torch.stack([values(x)[:, :d] @ values(w)[:, :d].T for x, w, d in zip(*parts, depths, strict=True)])
    offs = offsets(depths, device)
    if recipe == "rowwise":
        return (a, b.T, *(torch.cat([q.scale for q in side]) for side in parts), offs), expected
    plain = (
        torch.cat([q.scale.view(torch.uint8) for q, d in zip(side, depths, strict=True) if d], 1) for side in parts
    )
    scales = (g8.to_blocked(each.view(torch.float8_e8m0fnu), offs // 32, groups_along="columns") for each in plain)
    return (a, b.T, *scales, offs), expected


def make_call(form, device):
    """A name, its arguments and the expected result."""
    x, w = random_operands(SIZES, "mxfp8" if "mx" in form else "rowwise", device, N, K)
    offs, sizes, stacked = offsets(SIZES, device), torch.tensor(SIZES, device=device), product(x, w, SIZES)
    rowwise = (x.data, w.data, x.scale, w.scale)
    if form.endswith("2d-2d"):
        name = "mx8mx8bf16_grouped_mm" if form.startswith("mx8") else "scaled_grouped_mm"
        return name, *by_depth(x.recipe.name, device)
    if "mx" in form:
        arguments = (x.data, w.data.mT, g8.to_blocked(x.scale, offs), g8.to_blocked(w.scale), offs)
        return "mx8mx8bf16_grouped_mm" if form.startswith("mx8") else "scaled_grouped_mm", arguments, stacked
    slabs, slab_scale, batched = x.data.view(4, 64, K), x.scale.view(4, 64), product(x, w, [64] * 4).view(4, 64, N)
    valid = sizes // 3
    masked = batched * (torch.arange(64, device=device) < valid[:, None])[..., None]
    lists = (
        [x.data[:5], x.data[5:]],
        [w.data[0], w.data[1, :64]],
        [x.scale[:5], x.scale[5:]],
        [w.scale[0], w.scale[1, :64]],
    )
    bias = torch.randn(N, device=device)
    return {
        "2d-3d": ("scaled_grouped_mm", (x.data, w.data.mT, x.scale, w.scale, offs), stacked),
        "3d-2d": ("scaled_grouped_mm", (w.data, x.data.T, w.scale, x.scale, offs), stacked.T),
        "3d-3d": ("scaled_grouped_mm", (slabs, w.data.mT, slab_scale, w.scale), batched),
        "lists": (
            "f8f8bf16_rowwise_grouped",
            lists,
            [values(x)[:5] @ values(w)[0].T, values(x)[5:] @ values(w)[1, :64].T],
        ),
        "stacked": ("f8f8bf16_rowwise_grouped_stacked", (*rowwise, sizes), stacked),
        "dynamic": ("f8f8bf16_rowwise_grouped_dynamic", (slabs, w.data, slab_scale, w.scale, valid), masked),
        "dense": (
            "matmul_fp8_row",
            (slabs, w.data[0], x.scale, w.scale[0], bias),
            values(x).view(4, 64, K) @ values(w)[0].T + bias,
        ),
    }[form]


def assert_matches(result, expected, tolerance=BF16_ERROR):
    pairs = zip(result, expected, strict=True) if isinstance(expected, list) else [(result, expected)]
    for got, wanted in pairs:
        assert got.dtype == torch.bfloat16 and got.shape == wanted.shape and got.is_contiguous()
        assert relative_error(got, wanted.double()) < tolerance


ROWWISE = ["2d-3d", "3d-2d", "3d-3d", "2d-2d", "lists", "stacked", "dynamic", "dense"]


@pytest.mark.parametrize("form", [*ROWWISE, "mx 2d-3d", "mx 2d-2d", "mx8 2d-3d", "mx8 2d-2d"])
def test_against_float64(device, form):
    name, arguments, expected = make_call(form, device)
    assert_matches(getattr(compat, name)(*arguments), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ROWWISE)
def test_against_the_original(form):
    """The MXFP8 originals need Blackwell."""
    name, arguments, _ = make_call(form, "cuda")
    if form == "2d-2d":
        arguments = by_depth("rowwise", "cuda", (32, 160, 64))[0]  # torch leaves an empty group's result unwritten
    options = {"tma_persistent": False} if form == "dense" else {}  # its default needs an older Triton
    ours, theirs = (call(*arguments, **options) for call in (getattr(compat, name), original(name)))
    assert_matches(ours, theirs, 2 * BF16_ERROR)


@pytest.mark.gpu
def test_grouped_mm_against_the_original():
    a, b = (torch.randn(*size, device="cuda").bfloat16().requires_grad_() for size in ((256, K), (4, K, N)))
    outputs = [call(a, b, offsets(SIZES, "cuda")) for call in (compat.grouped_mm, torch._grouped_mm)]
    ours, theirs = ([y, *torch.autograd.grad(y, (a, b), outputs[1].detach())] for y in outputs)
    assert_matches(ours, theirs, 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [None, 1.5])
def test_quantizer_against_the_original(limit):
    arguments = torch.randn(3, 40, K, device="cuda").bfloat16(), limit and torch.tensor([limit], device="cuda")
    (data, scale), (their_data, their_scale) = (
        compat.quantize_fp8_row(*arguments),
        original("quantize_fp8_row")(*arguments),
    )
    torch.testing.assert_close(scale, their_scale, rtol=1e-6, atol=0)
    assert data.dtype == their_data.dtype and (data.float() != their_data.float()).float().mean() < 0.01


def test_quantizer_caps_the_maximum(device):
    data, scale = compat.quantize_fp8_row(torch.tensor([[1.0, -8.0, 0.5]], device=device), torch.tensor([2.0]))
    assert data.float().tolist() == [[224, -448, 112]] and scale.tolist() == pytest.approx([2 / 448])


@pytest.mark.parametrize("shape", [(5, 21), (3, 5, 21), (2, 2, 5, 21)])
def test_quantizer_options(device, shape):
    a = torch.randn(shape, device=device).bfloat16()
    a[..., 0, :] *= 1e-5
    sizes = torch.tensor([2, 0, 9, 5][: a.shape[:-2].numel()], device=device).view(shape[:-2])
    is_used = torch.arange(5, device=device) < sizes[..., None]
    arguments = a.where(is_used[..., None], torch.nan), None, sizes, False, torch.device("cpu"), 16, 1 / 512
    data, scale = compat.quantize_fp8_row(*arguments)
    assert data.is_cpu and scale.is_cpu and data.shape == (*shape[:-1], 32) and data.is_contiguous()
    a, is_used = a.double().cpu(), is_used.cpu()
    expected_scale = a.abs().amax(-1).clamp_min(1 / 512) / 448
    torch.testing.assert_close(scale.double(), expected_scale.where(is_used, 1), rtol=1e-6, atol=0)
    expected = (a / expected_scale[..., None]).to(data.dtype).double() * is_used[..., None]
    assert (data.double() != torch.nn.functional.pad(expected, (0, 11))).double().mean() < 0.01
    assert not data.double()[~is_used].any() and not data.double()[..., 21:].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dense_options(device, dtype):
    _, (a, b, _, b_scale, _), _ = make_call("dense", device)
    result = compat.matmul_fp8_row(a, b, None, b_scale, None, dtype, False, False, tma_persistent=False)
    expected = a.double() @ (b.double() * b_scale[:, None]).T
    assert result.dtype == dtype and relative_error(result, expected) < 1e-3


def test_lists_joined(device):
    x, w = random_operands([5, 9], "rowwise", device, N, K)
    lists = (x.data.split([5, 9]), w.data.unbind(), x.scale.split([5, 9]), w.scale.unbind())
    assert_matches(compat.f8f8bf16_rowwise_grouped_cat(*lists), product(x, w, [5, 9]))


@pytest.mark.parametrize("form", ["2d-3d", "3d-2d", "3d-3d", "2d-2d", "mx 2d-3d", "mx 2d-2d"])
def test_functional_scaled_grouped_mm(device, form):
    _, (a, b, a_scale, b_scale, *offs), expected = make_call(form, device)
    kind, swizzle = (F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4) if "mx" in form else (ROW, None)
    arguments = (a, b, a_scale, kind, [b_scale], [kind], swizzle, swizzle, None, *offs)
    assert_matches(compat.functional.scaled_grouped_mm(*arguments, contraction_dim=(-1, -2)), expected)
    if form == "2d-3d":
        compiled = torch.compile(compat.functional.scaled_grouped_mm, fullgraph=True, backend="aot_eager")
        assert_matches(compiled(*arguments), expected)


@pytest.mark.parametrize("name", ["grouped_mm", "scaled_grouped_mm"])
def test_functional_signatures_are_torch_s(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (compat.functional, F))
    ours, theirs = ([(each.name, each.kind, each.default) for each in side] for side in (ours, theirs))
    assert ours[: len(theirs)] == theirs


def test_functional_errors():
    _, (a, b, a_scale, b_scale, offs), _ = make_call("2d-3d", "cpu")
    good = {"scale_a": a_scale, "scale_recipe_a": ROW, "scale_b": b_scale, "scale_recipe_b": ROW, "offs": offs}
    mx = {"scale_recipe_b": F.ScalingType.BlockWise1x32, "swizzle_b": F.SwizzleType.SWIZZLE_32_4_4}
    for message, change in {
        "scale_recipe_a must be": {"scale_recipe_a": F.ScalingType.BlockWise1x16},
        "scale_a must have one entry": {"scale_a": [a_scale, a_scale]},
        "swizzle_b must be SWIZZLE_32_4_4": mx | {"swizzle_b": None},
        "scale_b must be float8_e8m0fnu": mx,
        "contraction_dim must be": {"contraction_dim": (1, 2)},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            compat.functional.scaled_grouped_mm(a, b, **good | change)
    with pytest.raises(TypeError, match=r"use compat\.functional"):
        compat.scaled_grouped_mm(a, b, a_scale, ROW, b_scale, ROW)


@pytest.mark.parametrize("shapes", [((256, K), (4, K, N)), ((4, 16, K), (4, K, N)), ((4, N, K), (K, 256))])
def test_grouped_mm_against_torch_s_on_exact_values(device, shapes):
    """Every recipe holds 1.75 times a power of two exactly, so only the sums' rounding is left."""

    def exact(*shape):
        return 1.75 * torch.randn(shape).sign() * 2.0 ** torch.randint(-2, 2, shape)

    a, b = (exact(*shape).requires_grad_() for shape in shapes)
    offs = offsets(SIZES, "cpu").int() if a.ndim + b.ndim == 5 else None
    expected = torch._grouped_mm(a, b, offs)
    moved = [each.to(device) if each is not None else None for each in (a, b, offs)]
    result = compat.functional.grouped_mm(*moved[:2], offs=moved[2], out_dtype=torch.float16).cpu()
    assert result.dtype == torch.float16 and result.is_contiguous()
    dy = exact(*expected.shape)
    ours, theirs = ([y, *torch.autograd.grad(y, (a, b), dy.to(y.dtype))] for y in (result, expected))
    assert all(relative_error(got, wanted.double()) < 1e-3 for got, wanted in zip(ours, theirs, strict=True))


def test_grouped_mm_adds_a_bias_and_refuses_groups_of_k():
    a, b, bias, offs = torch.zeros(6, 32), torch.randn(2, 32, 8), torch.randn(2, 8), torch.tensor([2, 6])
    assert compat.grouped_mm(a, b, offs, bias).equal(bias[[0, 0, 1, 1, 1, 1]])
    with pytest.raises(ValueError, match="groups along K"):
        compat.grouped_mm(a, b[0], offs)


def test_dtensor_operands():
    output = run_on_two_ranks(Path(__file__).with_name("dtensor_worker.py"))
    errors = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(errors) == 4 * 5 + 5 * 5 + 5 * 4 + 1 and max(errors) < 1e-5, output


def test_groups_of_k_of_any_size(device):
    arguments, expected = by_depth("rowwise", device, (5, 131, 0, 1))
    for result, wanted in zip(compat.scaled_grouped_mm(*arguments, out_dtype=torch.float32), expected, strict=True):
        assert (result - wanted).norm() <= 1e-3 * wanted.norm()


@pytest.mark.parametrize("form", ["mx8 2d-3d", "mx8 2d-2d"])
def test_output_argument(device, form):
    _, arguments, expected = make_call(form, device)
    output = torch.empty_like(expected, dtype=torch.bfloat16)
    assert compat.mx8mx8bf16_grouped_mm(*arguments, output, sum(SIZES)) is output
    assert_matches(output, expected)


def test_unzeroed_output_keeps_the_valid_rows(device):
    _, arguments, expected = make_call("dynamic", device)
    result = compat.f8f8bf16_rowwise_grouped_dynamic(*arguments, zeroing_output_tensor=False)
    assert_matches(result.where(expected != 0, 0), expected)


def test_errors_name_the_argument():
    _, (a, b, a_scale, b_scale, offs), _ = make_call("2d-3d", "cpu")
    _, mx, _ = make_call("mx 2d-2d", "cpu")
    for message, arguments in {
        "mat_a must be torch.float8_e4m3fn": (a.float(), b, a_scale, b_scale, offs),
        r"mat_b \[.., K, N\]": (a, b.mT, a_scale, b_scale, offs),
        "scale_b needs one scale a row": (a, b, a_scale, b_scale.T, offs),
        "offsets are needed": (a, b, a_scale, b_scale),
        "takes no bias": (a, b, a_scale, b_scale, offs, b_scale),
        "multiples of 32": (*mx[:4], mx[4] - 16),
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"^scaled_grouped_mm: .*{message}"):
            compat.scaled_grouped_mm(*arguments)
