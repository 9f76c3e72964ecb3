"""GroupedLinear: training, freezing and its state."""

import pytest
import torch
from cases import offsets, relative_error
from reference import FP8, product, raw

import grouped_fp8 as g8


@pytest.fixture(params=["tensorwise", "rowwise", "blockwise", "mxfp8", g8.Recipe("mxfp8", fold=True)], ids=str)
def recipe(request):
    return request.param


def layer(recipe, device="cpu"):
    return g8.GroupedLinear(3, 200, 136, bias=True, recipe=recipe, device=device)


def test_freezing_keeps_the_output(device, recipe):
    module, x = layer(recipe, device), torch.randn(20, 200, device=device, requires_grad=True)
    y = module(x, sizes=[5, 0, 15])
    assert relative_error(y, product(x, module.weight, [5, 0, 15], module.bias)) < 0.05
    y.sum().backward()
    assert module.weight.grad[0].any() and not module.weight.grad[1].any()
    assert module.freeze() is module.freeze() is module
    assert [name for name, _ in module.named_parameters()] == ["bias"]
    assert set(module.state_dict()) == {"weight", "weight_scale", "bias"}
    for call in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        frozen_y = call(x, offsets([5, 0, 15], device))
        assert torch.equal(frozen_y, y)
        assert relative_error(torch.autograd.grad(frozen_y.sum(), x)[0], x.grad) < 0.05


def test_casts_leave_a_frozen_weight_alone(device, recipe):
    module = layer(recipe).freeze()
    data, scale = module.weight, module.weight_scale
    torch.nn.Sequential(module).to(device, torch.bfloat16).half()
    assert (module.weight.dtype, module.weight_scale.dtype, module.bias.dtype) == (FP8, scale.dtype, torch.float16)
    assert module.weight.device.type == device and module.weight.stride() == data.stride()
    assert torch.equal(raw(module.weight), raw(data)) and torch.equal(raw(module.weight_scale), raw(scale))


@pytest.mark.parametrize("source_frozen", [False, True])
@pytest.mark.parametrize("target_frozen", [False, True])
def test_either_state_loads_into_either(device, recipe, source_frozen, target_frozen):
    source, target = layer(recipe), layer(recipe, device)
    state = torch.nn.Sequential(source.freeze() if source_frozen else source).state_dict()
    keys = set(state)
    torch.nn.Sequential(target.freeze() if target_frozen else target).load_state_dict(state)
    x = torch.randn(3, 4, 200)
    assert relative_error(target(x.to(device)).cpu(), source(x)) < 1e-3
    assert set(state) == keys and (target.weight.dtype == FP8) == target_frozen


def test_a_state_that_does_not_fit_is_refused():
    state = layer("blockwise").freeze().state_dict()
    with pytest.raises(RuntimeError, match="does not fit a rowwise GroupedLinear"):
        layer("rowwise").load_state_dict(state)
    del state["weight_scale"]
    with pytest.raises(RuntimeError, match="needs its weight_scale"):
        layer("blockwise").load_state_dict(state)
