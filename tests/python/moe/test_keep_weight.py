"""Under `keep_weight`, backward reads the forward pass's FP8 weights and never the plain ones."""

from dataclasses import replace

import pytest
import torch
from cases import relative_error
from layers import RECIPES, expected, problem
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import grouped_fp8 as g8

KEEPING = {name: replace(recipe, keep_weight=True) for name, recipe in RECIPES.items()}


def joined(x, w_up, w_down, ids, weights, **options):
    return g8.moe(x, w_up, w_down, ids, weights, **options)


def apart(x, w_up, *rest, **options):
    return g8.moe(x, w_up.chunk(2, 1), *rest, **options)


def in_steps(*inputs, **options):
    return g8.moe(*inputs, activation=lambda hidden: g8.Gate()(hidden), **options)


def trainable_problem(device, is_transposed=False):
    x, w_up, w_down, ids, weights = problem(device, inner=128)
    w_up, w_down = (w.mT.contiguous().mT if is_transposed else w for w in (w_up, w_down))
    return x.requires_grad_(), w_up.requires_grad_(), w_down.requires_grad_(), ids, weights


def gradients(layer, inputs, **options):
    return torch.autograd.grad(layer(*inputs, **options), inputs[:3], inputs[0].detach())


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("layer", [joined, apart, in_steps])
@pytest.mark.parametrize("name", RECIPES)
def test_backward_does_not_read_the_plain_weights(device, name, layer, is_transposed):
    inputs = trainable_problem(device, is_transposed)
    wanted = gradients(expected, inputs)
    y = layer(*inputs, recipe=KEEPING[name])
    assert torch.equal(y, layer(*inputs, recipe=RECIPES[name]))
    for weight in inputs[1:3]:
        weight.data.fill_(torch.nan)
    for ours, exact in zip(torch.autograd.grad(y, inputs[:3], inputs[0].detach()), wanted, strict=True):
        assert relative_error(ours, exact) < (0.15 if name == "folded" else 0.09)  # it rounds down, which clips


@pytest.mark.parametrize("name", RECIPES)
def test_xs_gradient_is_that_of_the_same_weights_frozen(device, name):
    x, *weights, ids, scores = inputs = trainable_problem(device)
    for weight in weights:
        weight.data[:, 3] = 0  # whose scale only a frozen weight must have corrected
    frozen = [g8.quantize_weight(weight.detach(), RECIPES[name]) for weight in weights]
    frozen = [weight.fold() for weight in frozen] if name == "folded" else frozen
    ys = (g8.moe(x, *each, ids, scores, recipe=KEEPING[name]) for each in ([w.detach() for w in weights], frozen))
    assert torch.equal(*(torch.autograd.grad(y, x, inputs[0].detach())[0] for y in ys))


@pytest.mark.parametrize("name", ["rowwise", "blockwise", "mxfp8"])
def test_a_cache_or_the_compiler_changes_no_bit(device, name):
    inputs, cache = trainable_problem(device), g8.WeightCache()
    wanted = gradients(joined, inputs, recipe=KEEPING[name])
    compiled = torch.compile(joined, fullgraph=True, backend="aot_eager")
    for layer, options in [(joined, {"cache": cache}), (joined, {"cache": cache}), (compiled, {})]:
        assert all(map(torch.equal, gradients(layer, inputs, recipe=KEEPING[name], **options), wanted))
    assert len(cache) == 2


class Fp8Weights(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.grouped_fp8.quantize_weight.default:
            self.made.append(StorageWeakRef(result[0].untyped_storage()))
        return result


@pytest.mark.parametrize("checkpoints", [False, True])
def test_activation_checkpointing_frees_them(device, checkpoints):
    inputs, options = trainable_problem(device), {"recipe": KEEPING["rowwise"]}
    with Fp8Weights() as weights:
        y = checkpoint(joined, *inputs, use_reentrant=False, **options) if checkpoints else joined(*inputs, **options)
    assert [each.expired() for each in weights.made] == [checkpoints] * 2
    y.sum().backward()
    assert all(each.expired() for each in weights.made)


def test_frozen_formats_refuse_it():
    with pytest.raises(ValueError, match="keep_weight needs trainable weights, got recipe 'mxfp4'"):
        g8.Recipe("mxfp4", keep_weight=True)
