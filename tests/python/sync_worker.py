"""Calls everything with host syncs forbidden, then in a CUDA graph, and compares the results with the CPU's."""

import torch
from cases import relative_error

import grouped_fp8 as g8
from grouped_fp8._moe import gating

RECIPES = [
    "tensorwise",
    "rowwise",
    "blockwise",
    "mxfp8",
    g8.Recipe("mxfp8", fold=True),
    g8.Recipe("rowwise", wgrad_bf16=True),
]
BLOCKWISE_LAYER = -6  # its place among the results


def everything(x, w, offs, sizes, ids):
    results = []
    for recipe in RECIPES:
        leaves = [each.detach().requires_grad_() for each in (x, w, w[..., 0])]
        y = g8.grouped_linear(*leaves[:2], offs, bias=leaves[2], recipe=recipe)
        results += [y, *torch.autograd.grad(y, leaves, x)]
        results.append(g8.grouped_linear(x.view(3, 50, 64), w, sizes=sizes, recipe=recipe, out=x.view(3, 50, 64) + 0))
    leaves = [each.detach().requires_grad_() for each in (x, w)]
    g8.moe(*leaves, leaves[1], ids.repeat(1, 2), x[:, :4], activation="relu").backward(x)  # must not wait or warn
    scale = g8.quantize(x, "mxfp8").scale.view(torch.uint8)
    return [
        *results,
        g8.moe(x, w, w, ids, x[:, :2], activation="relu"),
        g8.moe(g8.quantize(x, "blockwise"), (w, w), w, ids, x[:, :2], expert_map=sizes % 4, out=x + 0),
        g8.experts(x, (w, w), w, offs, row_weights=x[:, 0]),
        g8.experts(x.view(3, 50, 64), w, w, sizes=sizes, activation="relu", out=x.view(3, 50, 64) + 0),
        g8.quantize(x, "rowwise", amax_limit=1.0).dequantize(),
        g8.unpad_groups(g8.pad_groups(x, offs)[0], offs, 32, 150),
        g8.from_blocked(g8.to_blocked(scale, offs), scale.shape, offs),
    ]


if g8.backend("cuda") == "triton":  # it gates as the other GPUs do, so the CPU must too
    gating.BLOCK_RECIPES = ()
torch.manual_seed(0)
on_cpu = torch.randn(150, 64), torch.randn(3, 64, 64), torch.tensor([7, 7, 140]), torch.tensor([50, 0, 9])
on_cpu += (torch.randint(4, (150, 2)),)
on_gpu = [each.cuda() for each in on_cpu]
torch.cuda.set_sync_debug_mode("error")
everything(*on_gpu)
torch.cuda.set_sync_debug_mode("default")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = everything(*on_gpu)
on_gpu[2].copy_(on_cpu[2].copy_(torch.tensor([0, 149, 150])))
graph.replay()
for place, (result, expected) in enumerate(zip(captured, everything(*on_cpu), strict=True), -len(captured)):
    # Triton's sums differ from the CPU's in their last bits, so a hidden value may round to the next FP8 one.
    may_round_apart = place == BLOCKWISE_LAYER and g8.backend("cuda") == "triton"
    assert relative_error(result.cpu(), expected.double()) < (4e-3 if may_round_apart else 2e-3)
print(g8.backend("cuda"))
