"""The operands of dgrad and wgrad, at sizes where the kernels share out their work in other ways."""

import pytest
import torch

import grouped_fp8  # noqa: F401  It defines the operators.

OPS = torch.ops.grouped_fp8
ALIGNMENT = 32


def extents_of(sizes, device):
    rows = torch.empty(sum(sizes), 1, device=device)
    return OPS._group_extents(rows, None, torch.tensor(sizes, dtype=torch.int32, device=device), ALIGNMENT)


def check_transposes(device, sizes, columns):
    """Against the manual's formula. Rows and columns both span many powers of two."""
    rows, extents = sum(sizes), extents_of(sizes, device)
    values = torch.randn(rows, columns, device=device) * 2.0 ** torch.randint(-9, 7, (columns,), device=device)
    x = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    exponents = (4 * torch.randn(rows, device=device)).int()
    length = -(-rows // ALIGNMENT) * ALIGNMENT + len(sizes) * ALIGNMENT
    (carrying, scales), (other, _) = (
        OPS._transpose_fp8(x, extents, ALIGNMENT, length, exponents, carries, None) for carries in (True, False)
    )
    for scale, (first, count, column, _) in zip(scales, extents.tolist(), strict=True):
        if count == 0:
            continue
        p, e = x[first : first + count].double(), exponents[first : first + count, None].double()
        k = (e.max() - e - 6).clamp(0, 4)
        shifted = p * (e + k).exp2()
        amax = shifted.abs().amax(0)
        c = (amax / 448).frexp()
        wanted_scale = (c.exponent - (c.mantissa == 0.5).int()).double().exp2()
        assert torch.equal(scale[amax > 0].double(), wanted_scale[amax > 0])
        for ours, wanted in (carrying, shifted / wanted_scale), (other, p * (-k).exp2()):
            padded = ours[:, column : column + -(-count // ALIGNMENT) * ALIGNMENT].float().T
            assert torch.equal(padded[:count], wanted.float().to(x.dtype).float())
            assert not padded[count:].any()


@pytest.mark.sanitized
@pytest.mark.parametrize("columns", [16, 264, 515])
def test_a_columns_scale_covers_its_whole_group(device, columns):
    check_transposes(device, [700, 0, 1, 128, 129], columns)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[30_000, 5], [3, 40_000], [300_000, 0, 1000]])
def test_so_it_does_in_groups_of_more_tiles_than_the_gpu_holds(sizes):
    check_transposes("cuda", sizes, 272)


def check_prescaled(device, sizes, tokens, columns, dtype):
    x = torch.randn(tokens or sum(sizes), columns, device=device, dtype=dtype)
    index = tokens and torch.cat([torch.randperm(tokens)[:size].sort().values for size in sizes]).int().to(device)
    factors = torch.randn(len(sizes), columns, device=device).exp()
    data, scale = OPS._quantize_prescaled(x, factors, extents_of(sizes, device), index)
    of_rows = factors.repeat_interleave(torch.tensor(sizes, device=device), 0)
    wanted = (x if index is None else x[index]).double() * of_rows
    wanted_scale = wanted.abs().amax(1, keepdim=True) / 448
    torch.testing.assert_close(scale[:, None].double(), wanted_scale, rtol=1e-6, atol=0)
    torch.testing.assert_close(data.double(), wanted / wanted_scale, rtol=0.0626, atol=1.01 * 2**-10)


@pytest.mark.sanitized
@pytest.mark.parametrize("tokens", [None, 70])
@pytest.mark.parametrize(("columns", "dtype"), [(24, torch.float16), (1100, torch.float32), (16400, torch.bfloat16)])
def test_each_row_gets_its_groups_prescales(device, tokens, columns, dtype):
    check_prescaled(device, [0, 70, 0, 0, 1, 33, 0], tokens, columns, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "columns"), [(7001, 2048), (70_001, 256), (1001, 16400)])
def test_so_it_does_when_x_is_too_large_for_the_cache(tokens, columns):
    check_prescaled("cuda", [3, tokens, 0, tokens // 3, 1, 17, 0], tokens, columns, torch.bfloat16)
