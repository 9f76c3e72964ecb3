"""Our experts inside vLLM's modular kernel, against float64."""

import threading

import vllm_setup  # noqa: F401

# isort: split
import pytest
import torch
from engine_reference import error, gated, situ, step
from layers import tolerance
from reference import FP8, quantized
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import utils
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
    apply_moe_activation,
)
from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata
from vllm.v1.worker import ubatching, workspace
from vllm_layers import EXPERTS, HIDDEN, SCHEMES, Layer, random_weight, routing

import grouped_fp8 as g8
from grouped_fp8.vllm._overlap import sharing_sms

TOKENS, SLABS = "deepep_high_throughput", "deepep_low_latency"  # dispatchers that send FP8, in the two formats
SETTINGS = {"swiglu_limit": 1.5, "swiglu_alpha": 1.3, "swiglu_beta": 0.5}
SETTINGS |= {"activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0}


# What each of vLLM's computes under SETTINGS. A test on the GPU holds this table to vLLM's own kernels.
ACTIVATIONS = {
    MoEActivation.SILU: gated(functional.silu, 1.5),
    MoEActivation.GELU: gated(functional.gelu),
    MoEActivation.GELU_TANH: gated(lambda x: functional.gelu(x, approximate="tanh")),
    MoEActivation.SWIGLUOAI: gated(lambda x: x * (1.702 * x).sigmoid(), 7, 1, interleaved=True),
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: gated(lambda x: x * (1.3 * x).sigmoid(), 1.5, 0.5),
    MoEActivation.SWIGLUSTEP: step,
    MoEActivation.SITU: situ,
    MoEActivation.SILU_NO_MUL: functional.silu,
    MoEActivation.GELU_NO_MUL: functional.gelu,
    MoEActivation.RELU2_NO_MUL: lambda x: functional.relu(x) ** 2,
}


@pytest.fixture(params=SCHEMES)
def recipe(request):
    return request.param


def quantize_on_cpu(x, static_scale, per_token, block_shape=None, is_scale_transposed=False):
    if static_scale is not None:
        return (x / static_scale).clamp(-448, 448).to(FP8), static_scale
    data, scale = quantized(x, "blockwise" if block_shape else "rowwise" if per_token else "tensorwise")
    return data.view(FP8), scale if block_shape else scale[..., None]


@pytest.fixture(autouse=True)
def worker(request, monkeypatch):
    """What a vLLM worker sets up. Its FP8 quantizers have no CPU kernels, so there the reference's stand in."""
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "cuda"
    if device == "cpu":
        monkeypatch.setattr(utils, "_fp8_quantize", quantize_on_cpu)
    workspace.init_workspace_manager(torch.device(device))
    yield
    workspace.reset_workspace_manager()


@pytest.mark.parametrize("tokens", [1, 37, 300])
@pytest.mark.parametrize("has_bias", [False, True])
def test_formats(device, recipe, has_bias, tokens):
    layer, inputs = Layer(device, recipe, has_bias), routing(device, tokens)
    assert error(layer.forward()(*inputs), layer.expected(*inputs)) < tolerance(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_has_the_bits_of_moe(device, recipe, dtype):
    layer, (x, weights, ids) = Layer(device, recipe, in_dtype=dtype), routing(device, dtype=dtype)
    direct = g8.moe(x, layer.up, layer.down, ids, weights, recipe="blockwise" if recipe == "blockwise" else "rowwise")
    assert torch.equal(layer.forward()(x, weights, ids), direct)


@pytest.mark.parametrize("all2all", [None, SLABS])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.value)
def test_activations(device, activation, all2all):
    layer, (x, *picks) = Layer(device, "rowwise", activation=activation, all2all=all2all, **SETTINGS), routing(device)
    wanted = layer.expected(3 * x, *picks, activation=ACTIVATIONS[activation])  # large enough to meet each clamp
    assert error(layer.forward()(3 * x, *picks), wanted) < tolerance(device)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.value)
def test_vllm_means_the_same_by_each_activation(activation):
    x = 4 * torch.randn(64, 256, device="cuda")
    wanted, settings = ACTIVATIONS[activation](x.double()), ApplyMoEActivationConfig(*SETTINGS.values())
    result = apply_moe_activation(activation, torch.empty_like(wanted, dtype=x.dtype), x, activation_config=settings)
    assert error(result, wanted) < 1e-5


@pytest.mark.parametrize(("limit", "meant"), [(0.0, float("inf")), (0.5, 0.5)])
def test_a_limit_from_the_quantization_method(device, limit, meant):
    layer, inputs = Layer(device, "rowwise", quant_options={"gemm1_clamp_limit": limit}), routing(device)
    wanted = layer.expected(*inputs, activation=gated(functional.silu, meant))
    assert error(layer.forward()(*inputs), wanted) < tolerance(device)


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("all2all", [None, TOKENS, SLABS])
def test_the_ranks_shares_add_up_to_the_layer(device, recipe, all2all, on_input):
    per_token = {"per_act_token_quant": True} if (recipe, all2all) == ("tensorwise", SLABS) else {}  # as we would
    layer = Layer(device, recipe, has_bias=True, quant_options=per_token, all2all=all2all)
    inputs = routing(device, picks=1 if on_input and all2all else 3)  # vLLM's dispatchers weigh one pick only
    total = sum(layer.forward(rank, 3, on_input)(*inputs) for rank in range(3))
    assert error(total, layer.expected(*inputs, on_input=on_input)) < tolerance(device)
    is_quantized_here = all2all is None or (recipe, all2all) == ("tensorwise", TOKENS)
    assert layer.kernel.fused_experts.expects_unquantized_inputs == is_quantized_here


def test_slabs_under_a_static_scale(device):
    scale, (x, *picks) = torch.tensor([2.0**-6], device=device), routing(device)
    layer = Layer(device, "tensorwise", all2all=SLABS, quant_options={"a1_scale": scale, "a2_scale": scale})
    wanted = layer.expected((x / scale).clamp(-448, 448).to(FP8).double() * scale, *picks, round_x=False)
    assert error(layer.forward()(x, *picks), wanted) < tolerance(device)


def test_slabs_as_deepep_lays_them_out(device):
    """Its scales are stored by column, and the unused rows hold whatever was there."""
    layer, sizes = Layer(device, "blockwise", all2all=SLABS), [3, 0, 16, 1, 0, 9]
    layer.forward()
    x = torch.randn(EXPERTS, 16, HIDDEN, device=device)
    data, scale = (part.to(device) for part in quantized(x, "blockwise"))
    counts = torch.tensor(sizes, dtype=torch.int32, device=device)
    used = torch.arange(16, device=device) < counts[:, None]
    data[~used], scale[~used] = 0x7F, torch.nan
    output = torch.empty_like(x)
    layer.kernel.fused_experts.apply(
        output=output,
        hidden_states=data.view(FP8),
        w1=layer.up.data,
        w2=layer.down.data,
        activation=MoEActivation.SILU,
        a1q_scale=scale.mT.contiguous().mT,
        expert_tokens_meta=ExpertTokensMetadata(counts, None),
    )
    ids = used.nonzero()[:, :1]
    assert error(output[used], layer.expected(x[used], torch.ones_like(ids), ids)) < tolerance(device)


@pytest.mark.parametrize("all2all", [None, "deepep_v2"])
def test_padding_rows_may_hold_anything(device, recipe, all2all):
    layer, (x, weights, ids) = Layer(device, recipe, all2all=all2all), routing(device)
    x[30:], weights[30:], ids[30:] = torch.nan, torch.nan, -1
    result = sum(layer.forward(rank, 2)(x, weights, ids) for rank in range(2))
    assert error(result[:30], layer.expected(x[:30], weights[:30], ids[:30])) < tolerance(device)
    assert not result[30:].any()


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("all2all", [None, TOKENS])
def test_a_models_hook_gets_each_picks_row(device, recipe, all2all, on_input):
    """This hook squares each row before it weighs it, so that a sum made earlier would show."""

    def hook(picks, output):
        places = picks.expanded_idx_to_permuted_idx
        rows = picks.gemm2_permuted[places.long()].square() * picks.expert_weights[..., None]
        output.copy_((rows * (places >= 0)[..., None]).sum(1))

    layer = Layer(device, recipe, has_bias=True, all2all=all2all)
    x, weights, ids = routing(device, picks=1 if on_input and all2all else 3)
    total = wanted = 0
    for rank in range(2):
        forward = layer.forward(rank, 2, on_input)
        layer.kernel.fused_experts.post_gemm2_hook = hook
        total += forward(x, weights, ids)
    for weight, pick in zip(weights.split(1, 1), ids.split(1, 1), strict=True):
        before, after = (weight, 1) if on_input else (torch.ones_like(weight), weight)
        wanted += layer.expected(x, before, pick, on_input=on_input).square() * after
    assert error(total, wanted) < 2 * tolerance(device)


def test_slabs_refuse_a_hook(device):
    layer = Layer(device, "rowwise", all2all=SLABS)
    layer.forward()
    with pytest.raises(ValueError, match=r"post_gemm2_hook.*choose another --all2all-backend"):
        layer.kernel.fused_experts.post_gemm2_hook = print


@pytest.mark.gpu
@pytest.mark.hopper
def test_overlapped_batches_leave_sms_for_communication(monkeypatch):
    def sms():
        with sharing_sms(torch.device("cuda"), is_expert_parallel=False):
            return g8.plan(65536, 2048, 5120, 16).blocks

    monkeypatch.setenv("VLLM_DBO_COMM_SMS", "20")
    alone = sms()
    monkeypatch.setitem(ubatching._THREAD_ID_TO_CONTEXT, threading.get_ident(), 0)  # as in a microbatch's thread
    assert alone - 24 < sms() <= alone - 20  # in whole clusters


def test_no_tokens(device):
    assert Layer(device, "rowwise").forward()(*routing(device, 0)).shape == (0, HIDDEN)


def reload(layer):
    for weight in (layer.up, layer.down):
        new = random_weight(layer.recipe, weight.device, *weight.shape)
        weight.data.copy_(new.data)
        weight.scale.copy_(new.scale)


def test_weights_reloaded_in_place(device, recipe):
    layer, inputs = Layer(device, recipe), routing(device)
    forward = layer.forward()
    forward(*inputs)
    reload(layer)
    assert error(forward(*inputs), layer.expected(*inputs)) < tolerance(device)


def test_it_compiles_whole(device, recipe):
    layer, (x, weights, ids) = Layer(device, recipe, has_bias=True), routing(device)
    wanted, experts = layer.forward()(x, weights, ids), layer.kernel.fused_experts

    def forward(x):
        output = torch.empty_like(x)
        experts.apply(output, x, layer.up.data, layer.down.data, weights, ids, MoEActivation.SILU, None, None, False)
        return output

    assert torch.equal(torch.compile(forward, fullgraph=True, backend="aot_eager")(x), wanted)


@pytest.mark.gpu
def test_a_graph_sees_new_tokens_and_weights(recipe):
    layer, inputs = Layer("cuda", recipe), routing("cuda")
    forward, graph = layer.forward(), torch.cuda.CUDAGraph()
    forward(*inputs)
    with torch.cuda.graph(graph):
        result = forward(*inputs)
    for old, new in zip(inputs, routing("cuda"), strict=True):
        old.copy_(new)
    reload(layer)
    graph.replay()
    assert error(result, layer.expected(*inputs)) < tolerance("cuda")


def copies_and_memory(call):
    call()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        call()
    copies = [event.name for event in profiler.events() if event.name in ("aten::copy_", "aten::fill_")]
    return copies, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


@pytest.mark.gpu
def test_it_copies_and_allocates_no_more_than_moe(recipe):
    layer, (x, weights, ids) = Layer("cuda", recipe), routing("cuda")
    forward, own = layer.forward(), "blockwise" if recipe == "blockwise" else "rowwise"
    direct = copies_and_memory(
        lambda: g8.moe(x, layer.up, layer.down, ids, weights, recipe=own, out=torch.empty_like(x))
    )
    assert copies_and_memory(lambda: forward(x, weights, ids)) == direct
    assert direct[0] == []
