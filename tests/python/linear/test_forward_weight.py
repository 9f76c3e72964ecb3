"""Dgrad on the forward pass's FP8 weights, which it reads as they lie."""

import pytest
import torch
from cases import RAGGED, offsets, relative_error, varied
from layers import dgrad_on_forward_weights, reads_forward_weights
from reference import product, values
from torch.utils._python_dispatch import TorchDispatchMode

import grouped_fp8 as g8


@pytest.fixture(params=["tensorwise", "rowwise", "blockwise"])
def recipe(request, device):
    if not reads_forward_weights(g8.Recipe(request.param), device):
        pytest.skip("this GPU's dgrad quantizes the weights' transposes")
    return g8.Recipe(request.param)


def dgrad(dy, w, *groups, **options):
    x = dy.new_ones(*dy.shape[:-1], w.shape[-1], requires_grad=True)
    return torch.autograd.grad(g8.grouped_linear(x, w, *groups, **options), x, dy)[0]


def limit(dtype):
    return 3e-3 if dtype == torch.bfloat16 else 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("n", "k"), [(8, 16), (128, 128), (35, 301), (520, 136), (17000, 24)])
def test_any_shape(device, recipe, n, k, dtype):
    sizes, w = [0, *RAGGED], g8.quantize_weight(varied(8, n, k, device=device) / 64, recipe)
    dy = varied(sum(sizes) + 5, n, device=device, dtype=dtype)
    dx = dgrad(dy, w, offsets(sizes, device))
    assert relative_error(dx[:-5], dgrad_on_forward_weights(dy[:-5], values(w), recipe, sizes)) < limit(dtype)
    assert not dx[-5:].any()


@pytest.mark.sanitized
@pytest.mark.parametrize("sm_limit", [None, 2])
def test_every_count_of_rows(device, recipe, sm_limit):
    """Each has a mainloop of its own. Under an SM limit, a block takes several tiles."""
    sizes, w = list(range(13, 257, 16)), g8.quantize_weight(varied(16, 264, 136, device=device), recipe)
    dy = varied(sum(sizes), 264, device=device, dtype=torch.bfloat16)
    with g8.override("sm90_128x256", sm_limit):
        dx = dgrad(dy, w, sizes=sizes)
    assert relative_error(dx, dgrad_on_forward_weights(dy, values(w), recipe, sizes)) < limit(dy.dtype)


@pytest.mark.parametrize("sizes", [None, [7, 0, 40]])
def test_slabs(device, recipe, sizes):
    w, dy = g8.quantize_weight(varied(3, 200, 72, device=device), recipe), varied(3, 40, 200, device=device)
    used = torch.arange(40, device=device) < torch.tensor(sizes or [40] * 3, device=device)[:, None]
    dx = dgrad(dy.where(used[..., None], torch.nan), w, sizes=sizes)
    assert relative_error(dx[used], dgrad_on_forward_weights(dy[used], values(w), recipe, sizes or [40] * 3)) < 1e-3
    assert not dx[~used].any()


@pytest.mark.sanitized
def test_a_row_of_zeros_may_have_any_scale(device):
    """Some quantizers give it 1. A row that only starts with zeros still counts."""
    plain, dy = torch.randn(2, 64, 1100, device=device) / 1e4, torch.randn(50, 64, device=device)
    plain[:, ::9], plain[:, 1, :-1], plain[:, 1, -1] = 0, 0, 0.01
    w = g8.quantize_weight(plain, "rowwise")
    w.scale[:, ::9] = 1
    dx, exact = dgrad(dy, w, [20, 50]), product(dy, values(w).mT, [20, 30])
    assert max(relative_error(dx[:, :-1], exact[:, :-1]), relative_error(dx[:, -1], exact[:, -1])) < 0.04


class Sizes(TorchDispatchMode):
    """The most bytes that an operator's result has had to itself."""

    most = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        for each in results if isinstance(results, tuple) else (results,):
            if isinstance(each, torch.Tensor) and not operator.is_view:
                self.most = max(self.most, each.untyped_storage().nbytes())
        return results


@pytest.mark.parametrize("keeps", [False, True], ids=["frozen", "kept"])
def test_backward_copies_no_weight(device, recipe, keeps):
    weights = [torch.randn(4, rows, 256, device=device) for rows in (512, 256)]
    weights = weights if keeps else [g8.quantize_weight(w, recipe) for w in weights]
    x, ids = torch.randn(8, 256, device=device, requires_grad=True), torch.randint(4, (8, 3), device=device)
    y = g8.moe(x, *weights, ids, torch.ones_like(ids, dtype=x.dtype), recipe=g8.Recipe(recipe.name, keep_weight=keeps))
    with Sizes() as sizes:
        y.backward(x.detach())
    assert 0 < sizes.most < 256 * 256
