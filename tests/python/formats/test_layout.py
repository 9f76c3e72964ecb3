"""Group padding and the blocked scale layout."""

import math

import pytest
import torch
from cases import RAGGED, dirty, offsets
from reference import raw

import grouped_fp8 as g8


def padded_by_hand(x, sizes, alignment):
    parts = [
        part
        for group in x[: sum(sizes)].split(sizes)
        for part in (group, x.new_zeros(-len(group) % alignment, *x.shape[1:]))
    ]
    total = math.ceil((len(x) + len(sizes) * (alignment - 1)) / alignment) * alignment
    return torch.cat([*parts, x.new_zeros(total - sum(map(len, parts)), *x.shape[1:])])


@pytest.mark.parametrize("alignment", [1, 7, 32, 128])
@pytest.mark.parametrize(
    ("dtype", "trailing"),
    [
        (torch.bfloat16, (1304,)),
        (torch.float8_e4m3fn, (33,)),
        (torch.float16, (3,)),
        (torch.float32, ()),
        (torch.int64, (3, 5)),
    ],
    ids=str,
)
def test_pad_and_unpad(device, alignment, dtype, trailing):
    sizes = [0, *RAGGED, 0, 128]
    x = torch.randint(1, 100, (sum(sizes) + 5, *trailing), device=device).to(dtype)
    offs = offsets(sizes, device, torch.int64 if alignment == 7 else torch.int32)
    expected = padded_by_hand(raw(x), sizes, alignment)
    dirty(device, *expected.shape)
    padded, padded_offs = g8.pad_groups(x, offs, alignment)
    assert torch.equal(raw(padded), expected)
    assert padded_offs.dtype == offs.dtype
    assert torch.equal(padded_offs, offsets([size + -size % alignment for size in sizes], device, offs.dtype))
    restored = raw(g8.unpad_groups(padded, offs, alignment, len(x)))
    assert torch.equal(restored[:-5], raw(x)[:-5]) and not restored[-5:].any()


@pytest.mark.parametrize("sizes", [[0, 0], [2] * 33, [2] * 1025, [2] * 4096], ids=len)
def test_any_number_of_groups(device, sizes):
    x = torch.randn(8, sum(sizes), device=device).T
    padded, _ = g8.pad_groups(x, offsets(sizes, device))
    assert torch.equal(padded, padded_by_hand(x, sizes, 32))
    assert torch.equal(g8.unpad_groups(padded, offsets(sizes, device), 32, len(x)), x)
    scale = torch.randint(1, 255, (sum(sizes), 3), dtype=torch.uint8, device=device)
    blocked = g8.to_blocked(scale, offsets(sizes, device))
    assert torch.equal(g8.from_blocked(blocked, scale.shape, offsets(sizes, device)), scale)


def test_padding_is_differentiable(device):
    x = torch.randn(12, 3, dtype=torch.float64, device=device, requires_grad=True)
    offs = offsets([3, 0, 7], device)
    assert torch.autograd.gradcheck(lambda x: g8.pad_groups(x, offs, 4)[0], x)
    assert torch.autograd.gradcheck(lambda x: g8.unpad_groups(x, offs, 4, 11), x)
    g8.pad_groups(x, offs, 4)[0].sum().backward()
    assert x.grad[:, 0].tolist() == [1] * 10 + [0] * 2


@pytest.mark.parametrize("bad", [[32, 16, 64], [-1, 16, 64], [16, 32, 2**30]])
def test_bad_offsets(device, bad):
    x, scale = torch.ones(64, 8, device=device), torch.ones(64, 64, dtype=torch.uint8, device=device)
    calls = [
        lambda offs: g8.pad_groups(x, offs)[0].isnan(),
        lambda offs: g8.pad_groups(x, offs)[1] == -1,
        lambda offs: g8.unpad_groups(x, offs, 1, 64).isnan(),
        lambda offs: g8.to_blocked(scale, offs) == 255,
        lambda offs: g8.to_blocked(scale, offs, groups_along="columns") == 255,
        lambda offs: g8.from_blocked(scale, (64, 4), offs) == 255,
    ]
    for call in calls:
        for offs in (bad, torch.tensor(bad, device=device)):
            if device == "cuda" and isinstance(offs, torch.Tensor):
                assert call(offs).all()
            else:
                with pytest.raises(ValueError, match="offs must"):
                    call(offs)


def test_buffers_too_small_for_the_offsets(device):
    offs = offsets([1, 1], device)
    calls = [
        lambda: g8.unpad_groups(torch.ones(40, 2, device=device), offs, 32, 2).isnan().all(),
        lambda: (g8.from_blocked(torch.ones(512, dtype=torch.uint8, device=device), (2, 4), offs)[1] == 255).all(),
    ]
    for call in calls:
        if device == "cuda":
            assert call()
        else:
            with pytest.raises(ValueError, match="got"):
                call()


def blocked_by_hand(matrix):
    """Tiles of 128x4 in row-major order, each stored as [32][4][4]."""
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % 4, 0, -matrix.shape[0] % 128))
    return padded.reshape(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


@pytest.mark.parametrize(
    ("shape", "blocked_shape"), [((200, 9), (256, 12)), ((3, 130, 5), (3, 2048)), ((1, 1), (128, 4))]
)
def test_blocked_without_offsets(device, shape, blocked_shape):
    scale = torch.randint(1, 255, shape, dtype=torch.uint8, device=device).mT.contiguous().mT
    dirty(device, *blocked_shape)
    blocked = g8.to_blocked(scale.view(torch.float8_e8m0fnu))
    assert (blocked.shape, blocked.dtype) == (blocked_shape, torch.float8_e8m0fnu)
    assert torch.equal(
        raw(blocked).flatten(), torch.cat([blocked_by_hand(m) for m in raw(scale).view(-1, *shape[-2:])])
    )
    assert torch.equal(raw(g8.from_blocked(blocked, shape)), raw(scale))


@pytest.mark.parametrize(("along", "sizes"), [("rows", [1, 0, 129, 128, 40]), ("columns", [1, 0, 6, 4, 9])])
def test_blocked_by_group(device, along, sizes):
    dim = int(along == "columns")
    scale = torch.randint(1, 255, (300, 22), dtype=torch.uint8, device=device)
    expected = torch.cat([blocked_by_hand(part) for part in scale.narrow(dim, 0, sum(sizes)).split(sizes, dim)])
    blocked = g8.to_blocked(scale, offsets(sizes, device), groups_along=along)
    assert blocked.shape == ((1024, 24), (384, 40))[dim]
    assert torch.equal(blocked.flatten()[: len(expected)], expected) and not blocked.flatten()[len(expected) :].any()
    scale.narrow(dim, sum(sizes), 2).zero_()
    assert torch.equal(g8.from_blocked(blocked, scale.shape, offsets(sizes, device), groups_along=along), scale)
