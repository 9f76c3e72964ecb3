"""What holds for every operator: its fake kernel, meta operands, and rows that it leaves unwritten."""

import pytest
import torch
from layers import RECIPES, problem
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import grouped_fp8 as g8

ops = torch.ops.grouped_fp8
KEEPING = [g8.Recipe(name, keep_weight=True) for name in ("rowwise", "blockwise")]


class Recorder(TorchDispatchMode):
    """Keeps each call of our operators, with its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "grouped_fp8":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.Tensor.detach, args), result))
        return result


def recorded_calls(device):
    x, w_up, w_down, ids, weights = problem(device, 9, 3, 2, 200, 40)
    offs, expert_map = torch.tensor([2, 2, 8], device=device), torch.tensor([2, -1, 0], device=device)
    with Recorder() as recorder:
        for recipe in (*RECIPES.values(), g8.Recipe("rowwise", wgrad_bf16=True), *KEEPING):
            options = {"recipe": recipe, "expert_map": expert_map, "activation": g8.Gate("gelu_tanh", limit=3)}
            for tokens in (x, g8.quantize(x, recipe)):
                for up, out in ((w_up, None), (w_up, x + 0), (w_up.chunk(2, 1), x + 0)):
                    g8.moe(tokens, up, w_down, ids, weights, out=out, **options)
            leaves = [each.detach().requires_grad_() for each in (x, w_up, weights, w_up[..., 0], w_down[..., 0])]
            frozen, biases = g8.quantize_weight(w_down, recipe), {"bias_up": leaves[3], "bias_down": leaves[4]}
            g8.moe(*leaves[:2], frozen, ids, leaves[2], **biases, **options).sum().backward()
        in_blocks = problem(device, 9, 3, 2, 200, 128, dtype=torch.bfloat16)
        g8.moe(
            *(each.requires_grad_(each.is_floating_point()) for each in in_blocks), recipe="blockwise"
        ).sum().backward()
        g8.experts(x, w_up, w_down, offs)
        leaf = w_up.detach().requires_grad_()
        leaf.grad = torch.zeros_like(leaf)
        g8.grouped_linear(x, leaf, offs, accumulate=True).sum().backward()
        g8.grouped_linear(x, w_up, offs, out=x.new_empty(9, 80))
        packed = g8.quantize_weight(w_up[..., :64], "mxfp4")
        g8.grouped_linear(x[:, :64].detach().requires_grad_(), packed, offs).sum().backward()
        g8.pad_groups(x, offs)
        g8.to_blocked(g8.quantize(x, "mxfp8").scale, offs)
        (a, a_scale), (b, b_scale) = ops.quantize(x, "mxfp8"), ops.quantize_weight(w_up, "mxfp8")
        scales = a_scale.view(torch.uint8), b_scale.view(torch.uint8)
        ops._mx_gemm_out(x.new_empty(9, 80), a, b, *scales, offs, "mxfp8", None, None)
        ops._sparse_gemm_out(x.new_empty(9, 80), a, b, a_scale, b_scale, offs, "mxfp8", None, None, False, None, 4)
        ops._dequantize(a, a_scale, "mxfp8", torch.bfloat16)
        ops._copy_quantized(a, a_scale, "mxfp8", a.device)
        ops._route(ids, 3, expert_map)
        ops._pad_columns(x.T.to(torch.uint8), ops._group_extents(x, offs, None, 128), 128, 512)
        ops._dgrad_weight(x, w_up, None, None, None, None, "rowwise", None, False)
    return recorder.calls


def test_every_operator_is_called():
    defined = {
        name.removeprefix("grouped_fp8::") for name in torch._C._dispatch_get_all_op_names() if "grouped_fp8::" in name
    }
    called = {operator.__name__.removesuffix(".default") for operator, *_ in recorded_calls("cpu")}
    assert {name for name in defined - called if not name.startswith("_portable_")} == {
        "_refuse_backward",
        "_copy_refusing_backward",
    }


def layouts(result):
    """A stride matters only along a dimension with more than one element."""
    return [
        (t.dtype, t.shape, [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1 and t.numel()])
        for t in tree_leaves(result)
        if t is not None
    ]


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def test_fake_kernels_give_the_real_shapes_and_strides(device):
    for operator, args, result in recorded_calls(device):
        args = tree_map_only(torch.device, lambda _: torch.device("meta"), tree_map_only(torch.Tensor, on_meta, args))
        assert layouts(operator(*args)) == layouts(result), operator


def test_no_operator_answers_for_a_meta_operand_beside_a_real_one(device):
    for operator, args, _ in recorded_calls(device):
        positions = [index for index, value in enumerate(args) if isinstance(value, torch.Tensor)]
        for index in positions if len(positions) > 1 else ():
            with pytest.raises(ValueError, match=f"got {operator._schema.arguments[index].name} on the meta device"):
                operator(*args[:index], on_meta(args[index]), *args[index + 1 :])


class UnwrittenRowsAreNaN(TorchDispatchMode):
    """The CUDA quantizers skip the rows past the last group, where the portable ones happen to write zeros."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        at = {ops.quantize.default: 7, ops._quantize_gated.default: 1, ops._gated_gemm.default: 8}.get(
            operator, len(args)
        )
        is_grouped = len(args) > at and args[at] is not None
        if is_grouped or operator is ops._dispatch.default:
            end = (args[at] if is_grouped else result[2])[-1]
            for tensor in result[: 1 + bool(result[1].ndim)]:
                tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)[end:].fill_(
                    0xFF if tensor.element_size() == 1 else -1
                )
        return result


@pytest.mark.parametrize("name", RECIPES)
def test_unwritten_rows_reach_nothing(name):
    x, w_up, w_down, ids, weights = problem("cpu")
    leaves = [each.requires_grad_() for each in (x, w_up, w_down, weights)]

    def step():
        y = g8.moe(x, w_up, w_down, ids, weights, recipe=RECIPES[name])
        y = y + g8.moe(g8.quantize(x, RECIPES[name]), w_up.chunk(2, 1), w_down, ids, weights)
        return y, *torch.autograd.grad(y.sum(), leaves)

    with UnwrittenRowsAreNaN():
        results = step()
    assert all(map(torch.equal, results, step()))


def test_a_recipes_options_reach_every_operator_that_takes_them():
    """The CPU's results cannot show whether fast_accum was passed on."""
    x, w_up, w_down, ids, weights = problem("cpu", 9, 3, 2, 64, 32)
    recipe, seen = g8.Recipe("mxfp8", rounding="floor", fold=True, fast_accum=True), set()
    with Recorder() as recorder:
        for is_training in (False, True):
            leaves = [each.detach().requires_grad_(is_training) for each in (x, w_up, w_down)]
            y = g8.moe(*leaves, ids, weights, recipe=recipe) + g8.experts(*leaves, [2, 2, 9], recipe=recipe)
            y = y + g8.moe(*leaves, ids, weights, recipe=recipe, weight_input=True)
        y.sum().backward()
    for operator, args, _ in recorder.calls:
        for index, parameter in enumerate(operator._schema.arguments):
            if parameter.name in ("rounding", "fold", "fast_accum"):
                assert args[index : index + 1] == (getattr(recipe, parameter.name),), (operator, parameter.name)
                seen.add(operator)
    assert {ops._moe.default, ops._dispatch.default, ops.grouped_gemm.default, ops.quantize.default} <= seen
