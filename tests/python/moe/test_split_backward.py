"""Backward in two passes, one for the inputs and one for the weights, as zero-bubble pipelines run it."""

from collections import Counter

import pytest
import torch
from layers import RECIPES, biases, problem
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

import grouped_fp8 as g8


class Calls(TorchDispatchMode):
    """Counts our operators."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "grouped_fp8":
            self.counts[operator._opname] += 1
        return operator(*args, **kwargs or {})

    def gemms(self):
        names = ("gemm", "_multiply_tokens", "_write_used_rows")
        return sum(count for name, count in self.counts.items() if any(each in name for each in names))


def setting(kind, device, **options):
    """The result, the inputs that come from earlier layers, and the parameters."""
    x, w_up, w_down, ids, scores = problem(device, inner=128, dtype=torch.bfloat16)
    bias = biases(w_up, w_down)
    for each in (x, w_up, w_down, scores, *bias.values()):
        each.requires_grad_()
    if kind == "linear":
        y = g8.grouped_linear(x, w_up, sizes=[20, 0, 30, 5, 15], bias=bias["bias_up"], **options)
        return y, [x], [w_up, bias["bias_up"]]
    return g8.moe(x, w_up, w_down, ids, scores, **bias, **options), [x, scores], [w_up, w_down, *bias.values()]


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize(("kind", "gemms"), [("moe", 2), ("linear", 1)])
def test_each_gemm_runs_once(device, kind, gemms, recipe, accumulate):
    y, inputs, parameters = setting(kind, device, recipe=RECIPES[recipe], accumulate=accumulate)
    dy = torch.randn_like(y)
    wanted = torch.autograd.grad(y, inputs + parameters, dy, retain_graph=True)
    with Calls() as first:
        found = torch.autograd.grad(y, inputs, dy, retain_graph=True)
    with Calls() as second:
        found += torch.autograd.grad([get_gradient_edge(y)], parameters, [dy])
    assert all(map(torch.equal, found, wanted))
    assert (first.gemms(), first.counts["_wgrad_gemm"]) == (gemms, 0)
    assert (second.gemms(), second.counts["_wgrad_gemm"]) == (gemms, gemms)


@pytest.mark.parametrize("change", ["another gradient", "written in place", "inputs again", "twice"])
@pytest.mark.parametrize("kind", ["moe", "linear"])
def test_a_pass_that_continues_no_other_starts_afresh(device, kind, change):
    y, inputs, parameters = setting(kind, device)
    dy, other = torch.randn_like(y), torch.randn_like(y)
    asked = parameters + inputs if change == "inputs again" else parameters
    wanted = torch.autograd.grad(y, parameters + inputs, other, retain_graph=True)
    torch.autograd.grad(
        y, inputs, dy if change in ("another gradient", "written in place") else other, retain_graph=True
    )
    if change == "written in place":
        other = dy.copy_(other)
    for _ in range(1 + (change == "twice")):
        assert all(map(torch.equal, torch.autograd.grad(y, asked, other, retain_graph=True), wanted))


def test_a_weight_that_is_no_leaf_can_be_asked_for_alone(device):
    x, w_up, w_down, ids, scores = problem(device)
    w_up = w_up.requires_grad_() * 2
    y = g8.moe(x.requires_grad_(), w_up, w_down, ids, scores).sum()
    with torch.inference_mode():
        (dx,) = torch.autograd.grad(y, x, retain_graph=True)
    (dw,) = torch.autograd.grad(y, w_up, retain_graph=True)
    assert all(map(torch.equal, (dx, dw), torch.autograd.grad(y, (x, w_up))))
