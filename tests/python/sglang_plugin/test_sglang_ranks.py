"""Tensor and expert parallelism. One process builds and loads each rank's layer in turn."""

from sglang_setup import DEVICE

# isort: split
import pytest
import torch
from engine_models import EXPERTS, build, rounded_experts
from engine_reference import error, expected
from layers import tolerance
from safetensors.torch import load_file
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel
from sglang_checkpoints import FORMATS, write
from sglang_loading import routing, run

SHARDS = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}


def as_rank(rank, split):
    whole = "moe_tp" if split == "moe_ep" else "moe_ep"
    sizes = {"tp_size": 2, "attn_tp_size": 2, f"{split}_size": 2, f"{whole}_size": 1}
    ranks = {"tp_rank": rank, "attn_tp_rank": rank, f"{split}_rank": rank, f"{whole}_rank": 0}
    groups = dict.fromkeys(("tp_group", "attn_tp_group", f"{split}_group"))  # a share needs no collective
    return get_parallel().override(**sizes, **ranks, **groups)


def loaded_layer(quant_config, state):
    with torch.device(DEVICE):
        layer = FusedMoE(8, 256, 256, layer_id=0, top_k=2, quant_config=quant_config, prefix=EXPERTS)
    for name, tensor in state.items():
        if name.startswith(EXPERTS):
            expert, part, kind = name.split(".")[-3:]
            projection, shard = SHARDS[part]
            parameter = getattr(layer, f"{projection}_{kind}")
            parameter.weight_loader(parameter, tensor, f"{projection}_{kind}", shard, int(expert))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


@pytest.mark.parametrize("split", ["moe_tp", "moe_ep"])
@pytest.mark.parametrize("format", ["fp8-block", "compressed-channel", "deepseek-v4"])
def test_each_rank_computes_its_share(load, tmp_path, monkeypatch, format, split):
    # Without a GPU, only SGLang's CPU build can say where the table of local experts goes.
    monkeypatch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: DEVICE)
    source, recipe = build(inner=256), FORMATS[format][0]
    up, down = (weight.to(DEVICE) for weight in rounded_experts(source, recipe))
    whole = load(write(source, tmp_path, format)).get_submodule(EXPERTS)
    state, (x, weights, ids) = load_file(tmp_path / "model.safetensors"), routing(whole)
    for rank in range(2):
        with as_rank(rank, split):
            layer = loaded_layer(whole.quant_config, state)
        assert layer.runner_backend.value == "grouped_fp8"
        if split == "moe_ep":
            wanted = expected(x, weights, ids.where(ids // 4 == rank, -1), up, down, recipe)
        else:
            gate_and_up = up.unflatten(1, (2, 2, 128))[:, :, rank].flatten(1, 2)
            wanted = expected(x, weights, ids, gate_and_up, down.chunk(2, -1)[rank], recipe)
        assert error(run(layer, x, weights, ids), wanted) < tolerance(DEVICE)
