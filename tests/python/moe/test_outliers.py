"""Each row and column of a weight's gradient must survive outliers. A whole tensor's error would hide their loss."""

from dataclasses import replace

import pytest
import torch
from layers import RECIPES, expected, problem
from reference import activated
from test_layer_backward import assert_close, gradients, trainable

import grouped_fp8 as g8

RECIPES = RECIPES | {"folded": g8.Recipe("mxfp8", fold=True)}  # rounding down would clip
RECIPES |= {f"{name}_kept": g8.Recipe(name, keep_weight=True) for name in ("rowwise", "blockwise")}


def massive_token(x, w_up, dy):
    x[0] *= 1000


def massive_value(x, w_up, dy):
    x[0, 3] = 1000


def massive_channel(x, w_up, dy):
    x[:, 3] *= 100


def massive_token_and_channel(x, w_up, dy):
    x[:, 3] *= 100
    w_up[..., 3] /= 100
    x[0] *= 1000


def many_equal_massive_tokens(x, w_up, dy):
    """As when each sequence starts with the same one."""
    x[::2], dy[::2] = 1000 * x[0], dy[0].clone()


def massive_gradient(x, w_up, dy):
    dy[0] *= 1e5


def massive_feature(x, w_up, dy):
    w_up[:, [5, 133]] *= 30


OUTLIERS = [
    massive_token,
    massive_value,
    massive_channel,
    massive_token_and_channel,
    many_equal_massive_tokens,
    massive_gradient,
    massive_feature,
]


def with_outliers(device, plant, groups=2):
    """Each expert gets the same 256 tokens."""
    x, w_up, w_down, _, _ = problem(device, 256, groups, hidden=256, inner=128)
    dy, ids = torch.randn_like(x), torch.arange(groups, device=device).repeat(256, 1)
    plant(x, w_up, dy)
    return (x, w_up, w_down, ids, torch.ones_like(ids, dtype=x.dtype)), dy


def in_a_layer(inputs, dy, recipe):
    """Each gradient, beside that of wgrads that round to bfloat16 alone. The other GEMMs' errors are in both."""
    leaves = trainable(inputs[1:3])
    ours = torch.autograd.grad(g8.moe(*inputs, recipe=recipe), leaves, dy)
    exact = torch.autograd.grad(expected(*inputs, replace(recipe, wgrad_bf16=True)), leaves, dy.double())
    return zip(ours, exact, strict=True)


def in_grouped_linear(inputs, dy, recipe):
    """On the first expert's exact operands."""
    x, w_up, w_down = inputs[0], *trainable([inputs[1][0].detach(), inputs[2][0].detach()])
    hidden = x @ w_up.T
    a = activated(hidden, "swiglu")
    (dh,) = torch.autograd.grad(a, hidden, dy @ w_down)
    for rows, weight, grad in (x, w_up, dh), (a.detach(), w_down, dy):
        (ours,) = torch.autograd.grad(g8.grouped_linear(rows, weight, recipe=recipe), weight, grad)
        yield ours, grad.double().T @ rows.double()


def line_errors(pairs):
    """Of up's rows and its columns, and then of down's. None may be zero."""
    pairs = list(pairs)
    assert all(ours.any(dim).all() for ours, _ in pairs for dim in (-1, -2))
    return [(ours - exact).norm(dim=dim) / exact.norm(dim=dim) for ours, exact in pairs for dim in (-1, -2)]


@pytest.mark.parametrize("plant", OUTLIERS)
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("run", [in_a_layer, in_grouped_linear])
def test_no_recipe_loses_more_lines_than_blockwise(device, name, plant, run):
    """A line whose terms nearly cancel is far off under any recipe."""
    inputs, dy = with_outliers(device, plant)
    ours, blockwise = (line_errors(run(inputs, dy, RECIPES[each])) for each in (name, "blockwise"))
    for errors, allowed in zip(ours, blockwise, strict=True):
        assert errors.median() < 0.06
        assert (errors > 0.5).float().mean() < (allowed > 0.5).float().mean() + 0.03


@pytest.mark.sanitized
@pytest.mark.parametrize("plant", [massive_token, massive_value])
def test_the_other_tokens_lines_are_as_the_manual_has_them(device, plant):
    """These are the features whose gate the outlier closes."""
    inputs, dy = with_outliers(device, plant, 1)
    is_closed = inputs[1][0, :128] @ inputs[0][0] < -30
    up, down = gradients(inputs, trainable(inputs[1:3]), dy, recipe=RECIPES["rowwise"])
    assert is_closed.sum() > 20
    assert_close([[each[0, is_closed.repeat(2)] for each in up], [each[0, :, is_closed] for each in down]], device)
