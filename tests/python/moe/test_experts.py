"""The layer on rows that are sorted already."""

import math

import pytest
import torch
from cases import offsets, relative_error
from draws import spread
from layers import GATES, RECIPES, biases, expected_rows, problem, tolerance
from reference import activated

import grouped_fp8 as g8

SIZES = [30, 0, 1, 37, 9]


def laid_out(layout, device):
    """Which rows are in use, and the argument that says so."""
    sizes = torch.tensor(SIZES, device=device)
    if layout == "masked":
        return torch.arange(40, device=device) < sizes[:, None], {"sizes": sizes}
    groups = {"offs": offsets(SIZES, device)} if layout == "offs" else {"sizes": sizes}
    return torch.arange(90, device=device) < sum(SIZES), groups


@pytest.mark.parametrize("layout", ["offs", "sizes", "masked"])
@pytest.mark.parametrize("name", RECIPES)
def test_result_and_gradients(device, name, layout):
    rows, w_up, w_down, _, weights = problem(device, sum(SIZES), picks=1)
    used, groups = laid_out(layout, device)
    options = {"recipe": RECIPES[name], "activation": GATES[0], **biases(w_up, w_down)}
    leaves = [each.requires_grad_() for each in (rows, w_up, w_down, weights, options["bias_up"], options["bias_down"])]
    padded, row_weights = spread(rows, used, math.nan), spread(weights, used, math.nan)[..., 0]
    y = g8.experts(padded, w_up, w_down, **groups, row_weights=row_weights, **options)
    wanted = expected_rows(rows, w_up, w_down, SIZES, weights=weights, **options)
    assert relative_error(y[used], wanted) < tolerance(device) and not y[~used].any()

    dy = torch.randn_like(rows)
    *results, d_padded, d_weights = torch.autograd.grad(y, [*leaves, padded, row_weights], spread(dy, used, math.nan))
    for pair in zip(results, torch.autograd.grad(wanted, leaves, dy.double()), strict=True):
        assert relative_error(*pair) < 2 * tolerance(device)
    assert not d_padded[~used].any() and not d_weights[~used].any()

    with torch.no_grad():
        assert g8.experts(padded, w_up, w_down, **groups, row_weights=row_weights, out=padded, **options) is padded
    assert torch.equal(padded[used], y[used]) and padded[~used].isnan().all()


@pytest.mark.parametrize("layout", ["offs", "masked"])
def test_quantized_rows(device, recipe, layout):
    rows, w_up, w_down, *_ = problem(device, sum(SIZES), dtype=torch.bfloat16)
    used, groups = laid_out(layout, device)
    rows = spread(rows, used, math.nan)
    y = g8.experts(g8.quantize(rows, recipe, **groups), w_up, w_down, **groups)
    assert torch.equal(y, g8.experts(rows, w_up, w_down, **groups, recipe=recipe))


def test_full_slabs_and_a_callable(device):
    rows, w_up, w_down, *_ = problem(device, 20)
    y = g8.experts(rows.view(5, 4, -1), w_up, w_down, activation=lambda hidden: GATES[1](hidden))
    wanted = expected_rows(rows, w_up, w_down, [4] * 5, RECIPES["rowwise"], lambda hidden: activated(hidden, GATES[1]))
    assert relative_error(y.flatten(0, 1), wanted) < tolerance(device)


def test_no_rows(device, recipe):
    rows, w_up, w_down, _, weights = problem(device, 0)
    y = g8.experts(rows, w_up.requires_grad_(), w_down, [0] * 5, row_weights=weights[:, 0], recipe=recipe)
    assert y.shape == rows.shape and not torch.autograd.grad(y.sum(), w_up)[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [[32, 16, 64, 64, 64], [1, 2, 3, 4, -1], [0, 0, 0, 0, 2**30]])
def test_bad_offsets_make_the_result_nan(recipe, bad):
    rows, w_up, w_down, _, weights = problem("cuda")
    offs = torch.tensor(bad, device="cuda")
    assert g8.experts(rows, w_up, w_down, offs, row_weights=weights[:, 0], recipe=recipe).isnan().all()


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"rows must be \[M, H\] or \[G, C, H\]", {"rows": torch.ones(200)}),
        ("with G = 5", {"rows": torch.ones(2, 3, 200)}),
        ("needs offs or sizes", {"offs": None}),
        ("not both", {"sizes": [1] * 5}),
        (r"pass offs\[1:\]", {"offs": [0, 1, 2, 3, 4, 5]}),
        ("offs must stay within the 70 rows", {"offs": [1, 2, 3, 4, 71]}),
        (r"row_weights must have shape \[70\]", {"row_weights": torch.ones(70, 1)}),
        ("out= does not support", {"out": torch.ones(70, 200), "row_weights": torch.ones(70, requires_grad=True)}),
    ],
)
def test_errors_name_the_argument(message, change):
    arguments = dict(zip(("rows", "w_up", "w_down"), problem("cpu"), strict=False), offs=[1, 2, 3, 4, 5])
    with pytest.raises(ValueError, match=f"^experts: .*{message}"):
        g8.experts(**arguments | change)
