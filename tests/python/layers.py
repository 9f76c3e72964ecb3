"""Inputs for the expert layer, and its float64 reference."""

import torch
from reference import BLOCK, E8M0, activated, quantized, rounded

import grouped_fp8 as g8

RECIPES = {name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")}
RECIPES["folded"] = g8.Recipe("mxfp8", fold=True, fast_accum=True, rounding="floor")
ROWWISE = RECIPES["rowwise"]
GATES = [
    g8.Gate(alpha=1.3, limit=4.5, up_bias=-0.5),
    g8.Gate("gelu_tanh", limit=1.5, interleaved=True),
    g8.Gate("relu", up_bias=1),
]


def tolerance(device):
    """A GPU's first GEMM is less exact, which tips more of the second's inputs over to their FP8 neighbours."""
    return 2e-3 if device == "cpu" else 0.015


def problem(device, tokens=70, groups=5, picks=3, hidden=200, inner=136, gated=True, dtype=torch.float32):
    x = torch.randn(tokens, hidden, device=device, dtype=dtype)
    w_up = torch.randn(groups, inner * (1 + gated), hidden, device=device, dtype=dtype) / hidden**0.5
    w_down = torch.randn(groups, hidden, inner, device=device, dtype=dtype) / inner**0.5
    ids = torch.randint(-1, groups + 1, (tokens, picks), device=device)  # some name no expert, and some repeat
    return x, w_up, w_down, ids, torch.rand(tokens, picks, device=device)


def biases(w_up, w_down):
    return {"bias_up": torch.randn_like(w_up[..., 0]), "bias_down": torch.randn_like(w_down[..., 0])}


def gates_into_blocks(recipe, activation, device):
    """Whether the down GEMM's input is rounded to bfloat16 and then has a scale for each 128, as docs/layer.md says."""
    is_gated = isinstance(activation, g8.Gate) or activation in ("swiglu", "geglu", "gpt_oss")
    return is_gated and recipe.name in ("rowwise", "blockwise") and g8.backend(device) in ("sm90", "portable")


def _by_group(rows, w, sizes):
    return torch.cat([part @ matrix.T for part, matrix in zip(rows.split(sizes), w, strict=True)])


def _biased(rows, bias, sizes):
    return rows if bias is None else rows + bias.repeat_interleave(torch.tensor(sizes, device=rows.device), 0)


def _wgrad(dy, x, sizes, round_dy, round_x):
    """Each operand's rows of one group go through its function first."""
    pairs = zip(dy.split(sizes), x.split(sizes), strict=True)
    return torch.stack([round_dy(a).T @ round_x(b) if len(a) else a.double().T @ b.double() for a, b in pairs])


def _powers_of_two(x, dim):
    """The least under which each row, or each column, fits FP8. A GPU's log2 is not exact for powers of two."""
    amax = x.abs().amax(dim, keepdim=True)
    fraction = amax.frexp().mantissa  # 448's is 7/8
    return (amax / fraction / 512 * (1 + (fraction > 7 / 8))).where(amax != 0, 1e-300)


def _in_fp8(x, scale):
    return (x / scale).to(torch.float8_e4m3fn).double() * scale


def _carried_wgrad(carrying, row_scales, other, sizes):
    """`carrying^T @ other` for each group. `other` holds FP8 values, and `carrying` does under its `row_scales`."""

    def of_group(a, scales, b):
        if len(a):
            share = ((scales.max() / scales).log2() - 6).clamp(0, 4).exp2()
            a, b = _in_fp8(a * share, _powers_of_two(a * share, 0)), _in_fp8(b / share, 1)
        return a.T @ b

    groups = zip(*(each.split(sizes) for each in (carrying, row_scales, other)), strict=True)
    return torch.stack([of_group(*group) for group in groups])


def _row_scales(x, recipe):
    """Of x's rows in a recipe that has one for each."""
    if recipe.fold:
        return E8M0[quantized(x, "mxfp8", rounding=recipe.rounding)[1].amax(-1).long()].to(x.device)[:, None]
    return quantized(x, "rowwise")[1].double().to(x.device)[:, None]


def reads_forward_weights(recipe, device):
    """Whether dgrad reads a kept weight, or one that is frozen in this recipe, as it lies."""
    return (recipe.fold or recipe.name not in ("mxfp8", "mxfp4")) and g8.backend(device) in ("sm90", "portable")


def operands_on_forward_weights(dy, w, recipe, sizes):
    """Of that dgrad. `w` is in the recipe's format already, and dy takes any scales that it has by row."""
    if recipe.name == "blockwise":
        return rounded(dy, ROWWISE), w.mT
    if recipe.name == "tensorwise":
        scales = w.abs().amax((1, 2))[:, None].expand(w.shape[:2]) / 448
    else:  # the largest value of a folded row need not be 448
        scales = _powers_of_two(w, 2)[..., 0] if recipe.fold else w.abs().amax(2) / 448
    scales = scales.where(w.any(2), 0)
    prescaled = dy * scales.repeat_interleave(torch.tensor(sizes, device=dy.device), 0)
    return rounded(prescaled, ROWWISE), (w / scales[..., None]).nan_to_num().mT


def dgrad_on_forward_weights(dy, w, recipe, sizes):
    return _by_group(*operands_on_forward_weights(dy, w, recipe, sizes), sizes)


class _QuantizedLayer(torch.autograd.Function):
    """Both passes as docs/training.md defines them."""

    @staticmethod
    def forward(ctx, rows, weights, w_up, w_down, bias_up, bias_down, sizes, recipe, activation, hidden_dtype):
        hidden = _biased(_by_group(rounded(rows, recipe), rounded(w_up, recipe, True), sizes), bias_up, sizes)
        hidden = hidden.to(hidden_dtype).double()
        a, in_blocks = activated(hidden, activation), gates_into_blocks(recipe, activation, rows.device)
        a = rounded(a.bfloat16(), g8.Recipe("blockwise")) if in_blocks else rounded(a, recipe)
        ctx.values = rows, weights, w_up, w_down, bias_down, hidden, sizes, recipe, activation
        return _biased(_by_group(a, rounded(w_down, recipe, True), sizes), bias_down, sizes) * weights

    @staticmethod
    def backward(ctx, dy):
        x, weights, w_up, w_down, bias_down, hidden, sizes, recipe, activation = ctx.values
        keeps = recipe.keep_weight and reads_forward_weights(recipe, dy.device)
        has_blocks = recipe.name in BLOCK and not recipe.fold and not keeps
        by_rows = recipe if has_blocks or recipe.fold else ROWWISE

        def transposed(w):
            return rounded((rounded(w, recipe, True) if recipe.keep_weight else w).mT, recipe, True)

        if keeps:
            da = dgrad_on_forward_weights(dy, rounded(w_down, recipe, True), recipe, sizes)
        else:
            da = _by_group(rounded(dy, by_rows), transposed(w_down), sizes)
        da = da.bfloat16().double()
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            a = activated(hidden, activation)
        dh, a = torch.autograd.grad(a, hidden, da * weights)[0], a.detach()
        d_weights = (a * da).sum(1, keepdim=True)
        if bias_down is not None:
            d_weights += (dy * _biased(0 * dy, bias_down, sizes)).sum(1, keepdim=True)
        d_biases = [torch.stack([part.sum(0) for part in each.split(sizes)]) for each in (dh, dy * weights)]

        exact_dh, dh_fp8 = dh, rounded(dh.bfloat16(), by_rows) if has_blocks else rounded(dh, ROWWISE)
        if recipe.wgrad_bf16 or has_blocks:

            def by_columns(part):
                return part.double() if recipe.wgrad_bf16 else rounded(part.T, recipe).T

            plain = [each.bfloat16() if recipe.wgrad_bf16 else each for each in (x, dy)]
            dw_up = _wgrad(dh.bfloat16(), plain[0], sizes, by_columns, by_columns)
            dw_down = _wgrad(plain[1], (a * weights).bfloat16(), sizes, by_columns, by_columns)
        else:
            x_scale, dy_scale = _row_scales(x, by_rows), _row_scales(dy, by_rows)
            dh, a = dh * x_scale, a * weights * dy_scale
            dh_scale, a_scale = _powers_of_two(dh, 1), _powers_of_two(a, 1)
            dh, a = _in_fp8(dh, dh_scale), _in_fp8(a, a_scale)
            dh_fp8 = dh / x_scale if ctx.needs_input_grad[2] else dh_fp8
            dw_up = _carried_wgrad(dh, dh_scale, rounded(x, by_rows) / x_scale, sizes)
            dw_down = _carried_wgrad(a, a_scale, rounded(dy, by_rows) / dy_scale, sizes).mT
        if keeps and recipe.name != "blockwise":
            dx = dgrad_on_forward_weights(exact_dh, rounded(w_up, recipe, True), recipe, sizes)
        else:
            dx = _by_group(dh_fp8, transposed(w_up), sizes)
        d_biases = [each if needed else None for each, needed in zip(d_biases, ctx.needs_input_grad[4:], strict=False)]
        return dx, d_weights, dw_up, dw_down, *d_biases, None, None, None, None


def expected_rows(
    rows,
    w_up,
    w_down,
    sizes,
    recipe=None,
    activation="swiglu",
    bias_up=None,
    bias_down=None,
    weights=None,
    hidden_dtype=torch.float64,
):
    """For rows sorted by expert. Differentiable, and unquantized if there is no recipe."""
    weights = torch.ones_like(rows[:, :1]) if weights is None else weights
    tensors = [each if each is None else each.double() for each in (rows, weights, w_up, w_down, bias_up, bias_down)]
    if recipe:
        return _QuantizedLayer.apply(*tensors, sizes, recipe, activation, hidden_dtype)
    rows, weights, w_up, w_down, bias_up, bias_down = tensors
    hidden = _biased(_by_group(rows, w_up, sizes), bias_up, sizes)
    return _biased(_by_group(activated(hidden, activation), w_down, sizes), bias_down, sizes) * weights


def sorted_picks(ids, groups):
    """The token and the pick behind each row, and each expert's number of rows."""
    token, pick = ((ids >= 0) & (ids < groups)).nonzero().T
    expert, order = ids[token, pick].sort(stable=True)
    return token[order], pick[order], expert.bincount(minlength=groups).tolist()


def expected(x, w_up, w_down, ids, weights, recipe=None, activation="swiglu", weight_input=False, **options):
    token, pick, sizes = sorted_picks(ids, len(w_up))
    weight = weights[token, pick, None].double()
    rows = x[token].double() * (weight if weight_input else 1)
    rows = expected_rows(
        rows, w_up, w_down, sizes, recipe, activation, weights=None if weight_input else weight, **options
    )
    return torch.zeros_like(x, dtype=torch.float64).index_add(0, token, rows)
