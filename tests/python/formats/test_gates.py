"""Gate, and the quantizer's groups."""

import dataclasses
import io
import math

import pytest
import torch
from cases import offsets, relative_error, varied
from layers import GATES
from reference import activated, raw, rounded, values

import grouped_fp8 as g8

NAMED = {
    "swiglu": g8.Gate(),
    "geglu": g8.Gate("gelu"),
    "gpt_oss": g8.Gate(alpha=1.702, limit=7, up_bias=1, interleaved=True),
}


@pytest.mark.sanitized
@pytest.mark.parametrize("gate", [*GATES, g8.Gate("gelu_tanh"), g8.Gate("gelu", limit=2, interleaved=True)], ids=str)
@pytest.mark.parametrize("width", [512, 270])
def test_a_gate_is_its_formula(device, recipe, gate, width):
    x = 3 * torch.randn(67, width, device=device)
    wanted = activated(x.double(), gate)
    assert relative_error(gate(x), wanted) < 1e-6
    assert relative_error(values(g8.quantize(x, recipe, activation=gate)), rounded(wanted, g8.Recipe(recipe))) < 3e-3


@pytest.mark.parametrize("name", NAMED)
def test_names_stand_for_gates(device, recipe, name):
    x = 4 * torch.randn(9, 270, device=device)
    named, gated = (g8.quantize(x, recipe, activation=each) for each in (name, NAMED[name]))
    assert torch.equal(raw(named.data), raw(gated.data)) and torch.equal(raw(named.scale), raw(gated.scale))


def test_a_clamp_keeps_nan(device):
    x = torch.ones(3, 64, device=device)
    x[0, 0] = x[1, 32] = math.nan
    assert g8.quantize(x, "rowwise", activation=g8.Gate("relu", limit=7)).scale.isnan().tolist() == [True, True, False]


def test_a_gate_is_a_value():
    saved = io.BytesIO()
    torch.save(GATES[0], saved)
    assert {torch.load(io.BytesIO(saved.getvalue()))} == {GATES[0]}
    with pytest.raises(dataclasses.FrozenInstanceError):
        GATES[0].limit = 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"function": "swiglu"}, "function must be one of"),
        ({"function": "relu", "alpha": 2}, "alpha applies to 'silu' only"),
        ({"alpha": math.nan}, "alpha must be finite"),
        ({"up_bias": "1"}, "up_bias must be a number"),
        ({"limit": 0}, "limit must be positive"),
        ({"limit": math.nan}, "limit must be positive"),
        ({"interleaved": 1}, "interleaved must be True or False"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises((TypeError, ValueError), match=f"^Gate: {message}"):
        g8.Gate(**fields)


@pytest.mark.sanitized
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("layout", ["offs", "sizes", "masked"])
def test_rows_outside_the_groups_are_not_read(device, recipe, layout, activation):
    sizes = torch.tensor([5, 0, 33], device=device)
    x, groups = varied(3, 40, 400, device=device), {"sizes": sizes}
    used = torch.arange(40, device=device) < sizes[:, None]
    if layout != "masked":
        x, used = x.flatten(0, 1), torch.arange(120, device=device) < 38
        groups = {"offs": offsets(sizes.tolist(), device)} if layout == "offs" else groups
    x[~used] = math.nan
    q = g8.quantize(x, recipe, activation=activation, **groups)
    assert torch.equal(values(q)[used], values(g8.quantize(x[used], recipe, activation=activation)))


def test_bad_groups_are_named():
    with pytest.raises(ValueError, match=r"quantize: sizes needs one size per group \(3\), got 2"):
        g8.quantize(torch.ones(3, 4, 8), "rowwise", sizes=[1, 2])
    with pytest.raises(ValueError, match="quantize: sizes must stay within the 4 rows available, got 5"):
        g8.quantize(torch.ones(3, 4, 8), "rowwise", sizes=torch.tensor([1, 2, 5]))
    with pytest.raises(ValueError, match=r"quantize: x must be \[M, K\] or \[G, C, K\]"):
        g8.quantize(torch.ones(8), "rowwise", offs=[1])
