"""Inputs for the expert layer, and its float64 reference."""

import torch
from reference import activated, rounded

import grouped_fp8 as g8

RECIPES = {name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")}
RECIPES["folded"] = g8.Recipe("mxfp8", fold=True, fast_accum=True, rounding="floor")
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


def _by_group(rows, w, sizes):
    return torch.cat([part @ matrix.T for part, matrix in zip(rows.split(sizes), w, strict=True)])


class _QuantizedProduct(torch.autograd.Function):
    """Each of the three products quantizes its operands along the dimension that it sums."""

    @staticmethod
    def forward(ctx, rows, w, sizes, recipe):
        ctx.values = rows.detach(), w.detach(), sizes, recipe
        return _by_group(rounded(rows, recipe), rounded(w, recipe, True), sizes)

    @staticmethod
    def backward(ctx, dy):
        rows, w, sizes, recipe = ctx.values
        dw = [
            rounded(left.T, recipe) @ rounded(right.T, recipe).T if len(left) else left.T @ right
            for left, right in zip(dy.split(sizes), rows.split(sizes), strict=True)
        ]
        return _by_group(rounded(dy, recipe), rounded(w.mT, recipe, True), sizes), torch.stack(dw), None, None


def expected_rows(rows, w_up, w_down, sizes, recipe=None, activation="swiglu", bias_up=None, bias_down=None):
    """For rows sorted by expert. Differentiable, and unquantized if there is no recipe."""
    counts = torch.tensor(sizes, device=rows.device)

    def linear(rows, w, bias):
        y = _QuantizedProduct.apply(rows, w, sizes, recipe) if recipe else _by_group(rows, w, sizes)
        return y if bias is None else y + bias.double().repeat_interleave(counts, 0)

    return linear(activated(linear(rows.double(), w_up.double(), bias_up), activation), w_down.double(), bias_down)


def sorted_picks(ids, groups):
    """The token and the pick behind each row, and each expert's number of rows."""
    token, pick = ((ids >= 0) & (ids < groups)).nonzero().T
    expert, order = ids[token, pick].sort(stable=True)
    return token[order], pick[order], expert.bincount(minlength=groups).tolist()


def expected(x, w_up, w_down, ids, weights, recipe=None, activation="swiglu", weight_input=False, **bias):
    token, pick, sizes = sorted_picks(ids, len(w_up))
    weight = weights[token, pick, None].double()
    rows = x[token].double() * (weight if weight_input else 1)
    rows = expected_rows(rows, w_up, w_down, sizes, recipe, activation, **bias)
    return torch.zeros_like(x, dtype=torch.float64).index_add(0, token, rows * (1 if weight_input else weight))
