"""A pick that another rank serves, as under expert parallelism, adds nothing to a result or to a gradient."""

import pytest
import torch
from cases import relative_error
from hf_models import build, experts_of, routed
from layers import dgrad_on_forward_weights
from reference import ACTIVATIONS, rounded
from torch import nn

import grouped_fp8 as g8

ROWWISE = g8.Recipe("rowwise")


class Product(torch.autograd.Function):
    """`rows @ weight.T` for a frozen weight, with each GEMM's operands rounded as the manual says."""

    @staticmethod
    def forward(ctx, rows, weight, grad_dtype, is_gated):
        ctx.weight, ctx.dtype = rounded(weight, ROWWISE, is_weight=True), grad_dtype
        rows = rounded(rows.bfloat16(), g8.Recipe("blockwise")) if is_gated else rounded(rows, ROWWISE)
        return rows @ ctx.weight.T

    @staticmethod
    def backward(ctx, grad):
        grad = dgrad_on_forward_weights(grad, ctx.weight[None], ROWWISE, [len(grad)])
        return grad.to(ctx.dtype).double(), None, None, None


def reference(x, ids, weights, plain, deltas, norm):
    """In float64, over the local picks alone."""
    y = torch.zeros_like(x)
    for expert in range(4):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        rows = x[tokens]
        for name in ("gate_up_proj", "down_proj"):
            extra = rows @ deltas[name][expert].T if deltas else 0
            is_fused = name == "down_proj" and not deltas  # the layer's own backward keeps this gradient in bfloat16
            grad_dtype = torch.bfloat16 if is_fused else torch.float64
            rows = Product.apply(rows, plain[name][expert], grad_dtype, name == "down_proj") + extra
            rows = ACTIVATIONS["swiglu"](rows) if name == "gate_up_proj" else norm(rows)
        y = y.index_add(0, tokens, rows * weights[tokens, slots, None])
    return y


def rms_norm(rows, gain):
    return rows * (rows.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain


def with_norm(kind):
    class Normed(kind):
        """transformers' interface for a norm on each pick's result."""

        def _apply_post_expert_norm(self, picks, ids):
            return self.post_expert_norm(picks)

        def forward(self, x, ids, weights):
            if self.config._experts_implementation != "eager":
                return super().forward(x, ids, weights)
            rows, ones = x.repeat_interleave(ids.shape[1], 0), x.new_ones(ids.numel(), 1)
            picks = self.post_expert_norm(super().forward(rows, ids.reshape(-1, 1), ones))
            return (picks.unflatten(0, ids.shape) * weights[..., None]).sum(1)

    return Normed


def as_leaf(tensor):
    return tensor.detach().double().requires_grad_()


@pytest.mark.parametrize("path", ["adapters", "norm", "both"])
def test_remote_picks_count_for_nothing(path):
    experts = experts_of(build())[0]
    plain = {name: weight.detach().double() for name, weight in experts.named_parameters()}
    x, ids, weights = routed(tokens=60)
    ids[::3, 0], ids[1::4, 1], ids[5] = 4, -1, torch.tensor([9, 4])
    leaves = {x.requires_grad_(): as_leaf(x), weights.requires_grad_(): as_leaf(weights)}
    deltas, norm = {}, nn.Identity()
    if path != "adapters":
        experts.__class__, experts.post_expert_norm = with_norm(type(experts)), nn.RMSNorm(128, 1e-6)
        experts.has_post_expert_norm = True
        gain = leaves[experts.post_expert_norm.weight] = as_leaf(
            nn.init.uniform_(experts.post_expert_norm.weight, 1, 2)
        )
        norm = lambda rows: rms_norm(rows, gain)  # noqa: E731
    g8.hf.enable(experts, freeze=True)
    holder = nn.ModuleDict({"experts": experts})
    if path != "norm":
        peft = pytest.importorskip("peft", "0.22")
        targets = [f"experts.{name}" for name in plain]
        config = peft.LoraConfig(
            r=4, lora_alpha=8, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        peft.inject_adapter_in_model(config, holder)
        for layer in (each for each in holder.modules() if hasattr(each, "parameter_name")):
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight  # [G * r, K] and [N, r * G]
            leaves[a], leaves[b] = as_leaf(a), as_leaf(b)
            factors = leaves[b].unflatten(1, (4, 4)), leaves[a].unflatten(0, (4, 4))
            deltas[layer.parameter_name] = 2 * torch.einsum("nrg,grk->gnk", *factors)
        leaves = {ours.requires_grad_(): theirs for ours, theirs in leaves.items()}

    result, expected = (
        holder["experts"](x, ids, weights),
        reference(leaves[x], ids, leaves[weights], plain, deltas, norm),
    )
    assert relative_error(result, expected) < 2e-3 and not result[5].any()
    grad = torch.randn_like(result)
    result.backward(grad)
    expected.backward(grad.double())
    assert not weights.grad[(ids < 0) | (ids > 3)].any() and not x.grad[5].any()
    errors = [relative_error(ours.grad, theirs.grad) for ours, theirs in leaves.items()]
    assert max(errors) < 5e-3, errors
