"""One expert layer, chosen and assembled by vLLM as its quantization methods do it, and its float64 reference."""

from contextlib import contextmanager
from dataclasses import replace

import vllm_setup  # noqa: F401

# isort: split
import torch
from engine_reference import expected
from reference import FP8, quantized, values
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.plugins import load_general_plugins

import grouped_fp8 as g8

load_general_plugins()  # through the installed wheel's entry point

EXPERTS, HIDDEN, INNER = 6, 256, 128
SCHEMES = {
    "tensorwise": (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym),
    "rowwise": (keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym),
    "blockwise": (keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym),
}
QUANT_OPTIONS = {
    "tensorwise": {},
    "rowwise": {"per_act_token_quant": True, "per_out_ch_quant": True},
    "blockwise": {"block_shape": [128, 128]},
}


def layer_config(device="cpu", backend="grouped_fp8", all2all=None, activation=MoEActivation.SILU, **fields):
    """With `all2all`, that of one of two ranks with data and expert parallelism."""
    parallel = config.FusedMoEParallelConfig.make_no_parallel()
    if all2all:
        parallel = replace(parallel, dp_size=2, ep_size=2, use_ep=True, all2all_backend=all2all)
    sizes = {"num_local_experts": EXPERTS, "hidden_dim": HIDDEN, "intermediate_size": INNER, "in_dtype": torch.float32}
    layer = config.FusedMoEConfig(
        num_experts=EXPERTS,
        num_logical_experts=EXPERTS,
        experts_per_token=2,
        activation=MoEActivation.SILU,
        device=device,
        routing_method=config.RoutingMethodType.TopK,
        moe_parallel_config=parallel,
        moe_backend=backend,
        **sizes | fields,
    )
    layer.activation = activation  # afterwards, as vLLM refuses one with no gate on the CPU
    return layer


@contextmanager
def engine_config(layer):
    """Makes current the settings of an engine that would have this layer."""
    engine, parallel = VllmConfig(kernel_config=KernelConfig(moe_backend=layer.moe_backend)), layer.moe_parallel_config
    engine.parallel_config.all2all_backend = parallel.all2all_backend
    engine.parallel_config.enable_expert_parallel = parallel.use_ep
    engine.parallel_config.data_parallel_size = parallel.dp_size
    with set_current_vllm_config(engine):
        yield engine


def choose(layer, scheme=SCHEMES["rowwise"]):
    with engine_config(layer):
        return oracle.select_fp8_moe_backend(layer, *scheme)[1]


def random_weight(recipe, device, *shape):
    """Its scales differ between experts, rows and blocks, so that a wrong one shows."""
    spread = torch.rand(*shape[:2], 1) + torch.rand(shape[0], 1, 1) + torch.linspace(0.5, 1.5, shape[2])
    data, scale = quantized(torch.randn(shape) * spread / shape[2] ** 0.5, recipe, is_weight=True)
    return g8.QuantizedTensor(data.view(FP8).to(device), scale.to(device), recipe)


def routing(device, tokens=37, picks=2, dtype=torch.float32):
    x = (torch.randn(tokens, HIDDEN) * (0.5 + torch.rand(tokens, 1))).to(device, dtype)
    weights, ids = torch.randn(tokens, EXPERTS, device=device).softmax(-1).topk(picks)
    return x, weights, ids.int()


class Layer:
    """`options` go to `layer_config`. One rank stands in for all, so a dispatch only quantizes and rearranges."""

    def __init__(self, device, recipe, has_bias=False, quant_options=None, **options):
        self.recipe, self.quant_options = recipe, QUANT_OPTIONS[recipe] | (quant_options or {})
        self.config = layer_config(device, has_bias=has_bias, **options)
        width = INNER * self.config.w13_num_shards
        self.up = random_weight(recipe, device, EXPERTS, width, HIDDEN)
        self.down = random_weight(recipe, device, EXPERTS, HIDDEN, INNER)
        self.biases = [torch.randn(EXPERTS, size, device=device) if has_bias else None for size in (width, HIDDEN)]

    def forward(self, rank=0, ranks=1, on_input=False):
        """A function of x, the routing weights and the picks, for one rank's share of the experts."""
        count = EXPERTS // ranks
        share, expert_map = slice(rank * count, (rank + 1) * count), None
        if ranks > 1:
            expert_map = torch.full((EXPERTS,), -1, dtype=torch.int32, device=self.up.device)
            expert_map[share] = torch.arange(count)
        scales = [weight.scale[share] for weight in (self.up, self.down)]
        scales = [scale[..., None] if self.recipe == "rowwise" else scale for scale in scales]
        w1_bias, w2_bias = (bias if bias is None else bias[share] for bias in self.biases)
        quant = config.fp8_w8a8_moe_quant_config(*scales, w1_bias=w1_bias, w2_bias=w2_bias, **self.quant_options)
        experts = choose(self.config, SCHEMES[self.recipe])
        if experts.activation_format().is_batched:
            dispatch = BatchedPrepareAndFinalize(64, count, 1, rank)
            self.kernel = kernel = FusedMoEKernel(dispatch, experts(self.config, quant, 64, 1))
        else:
            self.kernel = kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts(self.config, quant))
        up, down, activation = self.up.data[share], self.down.data[share], self.config.activation
        return lambda x, weights, ids: kernel.apply(
            x.clone() if on_input else x, up, down, weights, ids, activation, EXPERTS, expert_map, on_input
        )

    def expected(self, x, weights, ids, **options):
        return expected(x, weights, ids, values(self.up), values(self.down), self.recipe, biases=self.biases, **options)
