"""The kernels that each GPU gets, against float64: in the interpreter, or on a GPU that Triton is forced on."""

import os

import pytest
import torch
from cases import linear32, offsets, random_mxfp4, relative_error, varied
from reference import product

import grouped_fp8 as g8
from grouped_fp8._backends.triton import gemm, tiles

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if IS_INTERPRETED:
    import interpreter

    interpreter.serve_the_cpu()
elif not (torch.cuda.is_available() and g8.backend("cuda") == "triton"):
    pytest.skip("needs TRITON_INTERPRET=1, or a GPU and GROUPED_FP8_PORTABLE=triton", allow_module_level=True)

DEVICE, TOLERANCE = ("cpu", 1e-6) if IS_INTERPRETED else ("cuda", 1e-3)
MX = [(target, recipe) for target in (89, 100, 120) for recipe in ("mxfp8", "mxfp4")]
FP8 = [(target, recipe) for target in (89, 120) for recipe in ("rowwise", "blockwise")]


@pytest.fixture(autouse=True)
def as_target(monkeypatch, target):
    torch.manual_seed(0)
    monkeypatch.setattr(gemm, "_AS_IF", str(target))
    if IS_INTERPRETED:
        monkeypatch.setattr(gemm, "_capability", lambda device: 90)


def operands(recipe, rows, groups, n, k):
    """Scales differ between rows and between blocks, so that a misplaced one shows."""
    x = g8.quantize(varied(rows, k, device=DEVICE), recipe)
    if recipe == "mxfp4":
        return x, random_mxfp4((groups, n, k), DEVICE)
    levels = 2.0 ** torch.randint(-4, 5, (groups, n, -(-k // 32))).repeat_interleave(32, -1)[..., :k]
    return x, g8.quantize_weight(varied(groups, n, k, device=DEVICE) * levels.to(DEVICE), recipe)


@pytest.mark.parametrize("mean", tiles.MEAN_ROWS)
@pytest.mark.parametrize(("target", "recipe"), MX + FP8)
def test_each_tile(recipe, mean):
    sizes = [2 * mean - 3, 3]
    x, w = operands(recipe, 2 * mean, 2, 136, 160 if IS_INTERPRETED else 928)
    y = linear32(x, w, offsets(sizes, DEVICE))
    assert relative_error(y, product(x, w, sizes)) < TOLERANCE


@pytest.mark.parametrize("k", [7, 137, 360])
@pytest.mark.parametrize(("target", "recipe"), [case for case in MX + FP8 if case[1] != "mxfp4"])
def test_rows_that_end_within_a_vector(recipe, k):
    x, w = operands(recipe, 40, 2, 24, k)
    for data in (x.data, w.data):  # NaN between the rows
        between = (data.shape[:-1].numel() - 1, data.stride(-2) - k), (data.stride(-2), 1), data.storage_offset() + k
        data.view(torch.uint8).as_strided(*between).fill_(0x7F)
    assert relative_error(linear32(x, w, offsets([0, 37], DEVICE)), product(x, w, [0, 37])) < TOLERANCE


@pytest.mark.parametrize(("target", "recipe"), MX)
def test_a_nan_scale_spoils_its_own_column_alone(recipe):
    x, w = operands(recipe, 4, 1, 24, 160)
    w.scale.view(torch.uint8)[0, 5, 4] = 255
    is_nan = linear32(x, w, offsets([4], DEVICE)).isnan().cpu()
    assert torch.equal(is_nan, (torch.arange(24) == 5).expand(4, -1))


@pytest.mark.parametrize(("target", "recipe"), [(100, "mxfp8"), (120, "mxfp8"), (120, "rowwise"), (120, "blockwise")])
def test_gradients(recipe):
    """Each value is 1.75 times a power of two, which every recipe holds exactly."""
    sizes, shapes = [3, 0, 130], ((135, 48), (3, 16, 48), (135, 16))
    x, w, dy = (1.75 * 2.0 ** torch.randint(-2, 3, shape).to(DEVICE) for shape in shapes)
    y = g8.grouped_linear(x.requires_grad_(), w.requires_grad_(), offsets(sizes, DEVICE), recipe=recipe)
    expected = torch.autograd.grad(product(x, w, sizes), (x, w), dy.double())
    for gradient, exact in zip(torch.autograd.grad(y, (x, w), dy), expected, strict=True):
        assert relative_error(gradient, exact) < TOLERANCE


@pytest.mark.parametrize("target", ["90", "blackwell"])
def test_an_unknown_target_is_refused(target):
    with pytest.raises(
        (ValueError, RuntimeError), match=f"GROUPED_FP8_TRITON_AS must be 89, 100 or 120.* got '{target}'"
    ):
        linear32(*operands("rowwise", 1, 1, 8, 16), offsets([1], DEVICE))
