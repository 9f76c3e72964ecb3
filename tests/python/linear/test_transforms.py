"""torch.func, forward-mode autograd and torch.export: a derivative is right or an error, and never a silent zero."""

import io

import pytest
import torch
from cases import relative_error
from layers import problem
from reference import raw
from torch import func, nn
from torch.autograd import forward_ad

import grouped_fp8 as g8

torch.manual_seed(0)  # these are made on import, before the fixture that seeds each test
X, W_UP, W_DOWN, IDS, WEIGHTS = problem("cpu", 12, 3, 2, 40, 24)
IDS[0] = torch.tensor([0, 2])  # the Jacobian of a token with no expert would be all zeros
OFFS = torch.tensor([5, 5, 12])


def on(x, *tensors):
    return [tensor.to(x.device) for tensor in tensors]


CALLS = {
    "grouped_linear": lambda x, w: g8.grouped_linear(x, w, *on(x, OFFS)),
    "dense": lambda x, w: g8.grouped_linear(x, w[0], bias=w[0, :, 0], recipe="mxfp8"),
    "compat": lambda x, w: g8.compat.grouped_mm(x, w.mT, *on(x, OFFS)),
    "moe": lambda x, w: g8.moe(x, w, *on(x, W_DOWN, IDS), x[:, :2], recipe="blockwise"),
    "pair": lambda x, w: g8.moe(x, w.chunk(2, 1), *on(x, W_DOWN, IDS, WEIGHTS), weight_input=True),
    "experts": lambda x, w: g8.experts(x, w, *on(x, W_DOWN, OFFS), row_weights=x[:, 0]),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def gradients(call, x, w):
    leaves = [each.detach().requires_grad_() for each in (x, w)]
    return torch.autograd.grad(call(*leaves).square().sum(), leaves)


def test_grad_and_vjp_are_autograd(device, call):
    x, w = X.to(device), W_UP.to(device)
    wanted = gradients(call, x, w)
    y, pull_back = func.vjp(call, x, w)
    for results in (func.grad(lambda x, w: call(x, w).square().sum(), (0, 1))(x, w), pull_back(2 * y)):
        assert all(relative_error(*pair) < 1e-6 for pair in zip(results, wanted, strict=True))


def test_vmap_is_a_loop(device, call):
    xs, w = torch.stack([X, X.flip(0)]).to(device), W_UP.to(device)

    def looped(xs, w):
        return torch.stack([call(x, w) for x in xs])

    mapped = func.vmap(call, (0, None))
    assert relative_error(mapped(xs, w), looped(xs, w)) < 1e-6
    pairs = zip(gradients(mapped, xs, w), gradients(looped, xs, w), strict=True)
    assert all(relative_error(*pair) < 1e-3 for pair in pairs)
    each_sample = func.vmap(func.grad(lambda x, w: call(x, w).square().sum(), 1), (0, None))(xs, w)
    assert relative_error(each_sample[1], gradients(call, xs[1], w)[1]) < 1e-3


def test_jacrev_is_autograd(call):
    def corner(x):
        return call(x, W_UP)[0, :3]

    assert relative_error(func.jacrev(corner)(X), torch.autograd.functional.jacobian(corner, X)) < 1e-6


def test_forward_mode_is_refused(call):
    for inputs in ({"x": X}, {"w": W_UP}):
        ((name, primal),) = inputs.items()

        def of_one(value, name=name):
            return call(**{"x": X, "w": W_UP, name: value})

        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            func.jvp(of_one, (primal,), (primal,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            of_one(forward_ad.make_dual(primal, primal))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        func.jacfwd(lambda scale: call(X * scale, W_UP))(torch.ones(1))


def test_forward_mode_leaves_a_call_without_tangents_alone(call):
    y, tangent = func.jvp(lambda scale: scale * call(X, W_UP), (torch.tensor(1.0),), (torch.tensor(2.0),))
    assert torch.equal(y, call(X, W_UP)) and torch.equal(tangent, 2 * y)


def test_second_derivatives_are_refused(call):
    def slope(w):
        return func.grad(lambda x: call(x, w).sum())(X).sum() + w.sum()

    with pytest.raises(RuntimeError, match="no second derivative"):
        func.grad(slope)(W_UP)
    with pytest.raises(RuntimeError, match="no second derivative"):
        slope(W_UP.clone().requires_grad_()).backward()


def test_padding_has_every_derivative(device):
    x, offs = X[:, :2].to(device), OFFS.to(device)

    def padded(x):
        return g8.pad_groups(x, offs, 4)[0]

    wanted = torch.autograd.functional.jacobian(padded, x)
    assert wanted.sum() == x.numel()
    assert torch.equal(func.jacfwd(padded)(x), wanted) and torch.equal(func.jacrev(padded)(x), wanted)
    assert torch.equal(func.jvp(lambda x: g8.unpad_groups(padded(x), offs, 4, 12), (x,), (2 * x,))[1], 2 * x)


class Residual(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.w = call, nn.Parameter(W_UP.clone())

    def forward(self, x):
        return self.call(x, self.w)[:, :40] + x


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_runs_and_refuses_training(call, strict):
    module = Residual(call)
    program = torch.export.export(module, (X,), strict=strict)
    assert "copy_refusing" not in str(program.graph)
    for each in (program, program.run_decompositions()):
        y = each.module()(X.clone().requires_grad_())
        assert torch.equal(y, module(X))
        with pytest.raises(RuntimeError, match="no gradient inside an exported program"):
            y.sum().backward()


class Requantize(nn.Module):
    def forward(self, x, w):
        return g8.quantize(g8.grouped_linear(x, w, OFFS), x.recipe)


@pytest.mark.parametrize("strict", [False, True])
def test_quantized_tensors_go_in_and_out_of_an_exported_program(recipe, strict):
    recipe = g8.Recipe(recipe, alignment=64)
    w, saved = g8.quantize_weight(W_UP, recipe), io.BytesIO()
    program = torch.export.export(Requantize(), (g8.quantize(X, recipe), w), strict=strict)
    if recipe.name != "mxfp8":  # torch cannot save a program that has e8m0 tensors
        torch.export.save(program, saved)
        program = torch.export.load(saved)
    x = g8.quantize(X.flip(0), recipe)
    result, wanted = program.module()(x, w), Requantize()(x, w)
    assert result.recipe == recipe and torch.equal(result.dequantize(), wanted.dequantize())


def test_a_move_compiles(device, recipe):
    def moved(x, w):
        x, w = x.to(device), w.to(torch.device(device))
        return g8.grouped_linear(x, w, OFFS.to(device)), w.to("meta")

    torch.compiler.reset()
    x, w = g8.quantize(X, recipe), g8.quantize_weight(W_UP, recipe)
    y, on_meta = torch.compile(moved, fullgraph=True, backend="aot_eager")(x, w)
    assert torch.equal(raw(y), raw(moved(x, w)[0]))
    assert on_meta.scale.is_meta and on_meta.scale.stride() == w.scale.stride()


@pytest.mark.parametrize("held_as", ["plain", "transposed", "frozen"])
@pytest.mark.parametrize("name", ["rowwise", "mxfp8"])
def test_a_compiled_step_saves_no_copy_of_the_weights(name, held_as):
    x, w_up, w_down, ids, weights = problem("cpu", 8, 4, 2, 512, 256, dtype=torch.bfloat16)
    ws = [w.mT.contiguous().mT if held_as == "transposed" else w for w in (w_up, w_down)]
    ws = [g8.quantize_weight(w, name) if held_as == "frozen" else w.requires_grad_() for w in ws]
    own = {w.data.data_ptr() for w in ws}

    def layer(x, *ws):
        return g8.moe(x, *ws, ids, weights, recipe=name)

    def step(run):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = run(x.requires_grad_(), *ws)
        return sum(t.nbytes for t in saved if t.data_ptr() not in own), torch.autograd.grad(y.sum(), x)[0]

    torch.compiler.reset()
    compiled_bytes, dx = step(torch.compile(layer, fullgraph=True, backend="aot_eager_decomp_partition"))
    eager_bytes, wanted = step(layer)
    assert compiled_bytes < eager_bytes + w_down.numel() // 4 and relative_error(dx, wanted) < 0.03


def test_inductor_takes_mx_scales(device):
    def layers(x, w_up, w_down, offs, ids, weights, outs):
        g8.grouped_linear(x, w_up, offs, out=outs[0])
        g8.moe(x, w_up, w_down, ids, weights, out=outs[1])
        return *outs, g8.experts(x, w_up, w_down, offs), w_up.to("cpu").scale, w_down.dequantize()

    torch.compiler.reset()
    x, offs, ids, weights = (each.to(device) for each in (X, OFFS - 1, IDS, WEIGHTS))
    inputs = (x, *(g8.quantize_weight(w.to(device), "mxfp8") for w in (W_UP, W_DOWN)), offs, ids, weights)
    results, wanted = (
        run(*inputs, [x.new_ones(12, 48), x.new_ones(12, 40)])
        for run in (torch.compile(layers, fullgraph=True), layers)
    )
    assert all(torch.equal(raw(a), raw(b)) for a, b in zip(results, wanted, strict=True))
