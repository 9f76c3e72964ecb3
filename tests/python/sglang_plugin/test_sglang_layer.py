"""SGLang's `FusedMoE` with each of its settings, against float64."""

import re

from sglang_setup import DEVICE

# isort: split
import pytest
import torch
from engine_models import EXPERTS, build
from engine_reference import error, expected, gated, situ, step
from layers import tolerance
from reference import FP8, quantized, values
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang_checkpoints import write
from sglang_loading import routing, run
from torch.nn import functional

import grouped_fp8 as g8


def oai(x):
    return x * (1.3 * x).sigmoid()


OAI = {"gemm1_alpha": 1.3, "gemm1_clamp_limit": 1.5}
ACTIVATIONS = {
    "swiglu_limit": ({"swiglu_limit": 1.5}, gated(functional.silu, 1.5)),
    "gpt_oss": (OAI, gated(oai, 1.5, 1, interleaved=True)),
    "minimax": (OAI | {"gemm1_beta": 1.0, "gate_up_interleaved": False}, gated(oai, 1.5, 1)),
    "step": ({"gemm1_clamp_limit": 1.5}, step),
    "situ": ({"activation": "situ", "gemm1_alpha": 2.0, "gemm1_clamp_limit": 3.0}, situ),
    "gelu": ({"activation": "gelu"}, gated(functional.gelu)),
    "gelu_tanh": ({"activation": "gelu_tanh"}, gated(lambda x: functional.gelu(x, approximate="tanh"))),
    "plain_silu": ({"is_gated": False}, functional.silu),
    "plain_gelu": ({"activation": "gelu", "is_gated": False}, functional.gelu),
    "relu2": ({"activation": "relu2", "is_gated": False}, lambda x: functional.relu(x) ** 2),
}


@pytest.fixture
def make_layer(load, tmp_path):
    """Gives a function that builds a blockwise layer of 6 experts, and returns it with its weights' values."""
    quant_config = load(write(build(), tmp_path, "fp8-block")).get_submodule(EXPERTS).quant_config

    def make_layer(**settings):
        with torch.device(DEVICE):
            layer = FusedMoE(6, 256, 128, layer_id=0, top_k=2, quant_config=quant_config, prefix="experts", **settings)
        weights = []
        for data, scale in (
            (layer.w13_weight, layer.w13_weight_scale_inv),
            (layer.w2_weight, layer.w2_weight_scale_inv),
        ):
            codes, scales = quantized(torch.randn(data.shape) / data.shape[-1] ** 0.5, "blockwise", is_weight=True)
            data.data.copy_(codes.view(FP8))
            scale.data.copy_(scales)
            weights.append(values(g8.QuantizedTensor(data, scale, "blockwise")))
        layer.quant_method.process_weights_after_loading(layer)
        return layer, *weights

    return make_layer


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(make_layer, name):
    settings, function = ACTIVATIONS[name]
    layer, *weights = make_layer(**settings)
    x, *picks = routing(layer)
    wanted = expected(3 * x, *picks, *weights, "blockwise", function)  # large enough to meet each clamp
    assert error(run(layer, 3 * x, *picks), wanted) < tolerance(DEVICE)


@pytest.mark.parametrize("on_input", [False, True])
def test_biases_scaling_and_a_fused_shared_expert(make_layer, on_input):
    """The last expert is the shared one. SGLang's router gives it the inverse of the factor as its weight."""
    layer, *weights = make_layer(
        with_bias=True, routed_scaling_factor=2.5, num_fused_shared_experts=1, apply_router_weight_on_input=on_input
    )
    biases = [bias.data.normal_() for bias in (layer.w13_weight_bias, layer.w2_weight_bias)]
    x, routed, ids = routing(layer)
    ids[:, 0], ids[:, 1], routed[:, 1] = ids[:, 0] % 5, 5, 1 / 2.5
    wanted = expected(x, routed, ids, *weights, "blockwise", biases=biases, on_input=on_input)
    assert error(run(layer, x, routed, ids), wanted * (2.5 if DEVICE == "cuda" else 1)) < tolerance(DEVICE)
    layer.runner.runner_core.applies_scaling = True  # as on CUDA
    assert error(run(layer, x, routed, ids), wanted * 2.5) < tolerance(DEVICE)


@pytest.mark.parametrize("inplace", [False, True])
def test_the_input_is_overwritten_only_if_the_model_allows(make_layer, inplace):
    layer, *_ = make_layer(inplace=inplace)
    x, weights, ids = routing(layer)
    before = x.clone()
    result = layer(x, StandardTopKOutput(weights, ids, None))
    assert torch.equal(x, result if inplace else before)


def test_padding_rows_and_no_tokens(make_layer):
    layer, *weights = make_layer()
    x, routed, ids = routing(layer)
    x[30:], ids[30:] = torch.nan, -1
    result = run(layer, x, routed, ids)
    assert error(result[:30], expected(x[:30], routed[:30], ids[:30], *weights, "blockwise")) < tolerance(DEVICE)
    assert not result[30:].any()
    assert run(layer, *routing(layer, 0)).shape == (0, 256)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"activation": "silu_rounded"}, "the activation 'silu_rounded' with a gate is not served"),
        ({"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 3.0}, "'relu2' without a gate .* limit 3.0"),
        ({"no_combine": True, "inplace": False}, "the model adds up its picks itself"),
    ],
)
def test_settings_that_are_left_to_sglang(make_layer, caplog, settings, reason):
    layer, *_ = make_layer(**settings)
    assert layer.runner_backend.is_triton() and type(layer.quant_method).__name__ == "Fp8MoEMethod"
    assert re.search(rf"SGLang's own backend: experts \(.*{reason}", caplog.text)


@pytest.mark.gpu
def test_a_graph_sees_new_tokens(make_layer):
    layer, *weights = make_layer()
    inputs, graph = routing(layer), torch.cuda.CUDAGraph()
    run(layer, *inputs)
    with torch.cuda.graph(graph):
        result = run(layer, *inputs)
    for old, new in zip(inputs, routing(layer), strict=True):
        old.copy_(new)
    graph.replay()
    assert error(result, expected(*inputs, *weights, "blockwise")) < tolerance("cuda")
