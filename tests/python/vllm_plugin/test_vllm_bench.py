"""The engine benchmark's models and random weights, through vLLM's own loader."""

from dataclasses import replace

import vllm_setup  # noqa: F401

# isort: split
import pytest
import torch
from bench.engine import models
from bench.engine.vllm_server import register_loader
from bench.problems import skewed_loads
from engine_models import EXPERTS
from vllm_loading import DEVICE


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8", "mxfp4"])
def test_the_weights_have_a_real_models_sizes_and_skew(load, tmp_path, monkeypatch, recipe):
    narrow = {name: replace(layer, hidden=256, intermediate=128) for name, layer in models.LAYERS.items()}
    monkeypatch.setattr(models, "LAYERS", narrow)
    model = models.model_for(recipe, layers=1)
    model.config["vocab_size"] = 512
    model.write(tmp_path)
    network = load(tmp_path, load_format=register_loader(model))[1]
    block, layer = network.get_submodule(EXPERTS.removesuffix(".experts")), model.layer
    x, router = torch.randn(4096, layer.hidden, device=DEVICE), block.router if recipe == "mxfp4" else block.gate
    ids = (x @ router.weight.float().T).topk(layer.top_k).indices
    real = skewed_loads(layer.experts, 0, torch.Generator().manual_seed(0))
    counts = ids.flatten().bincount(minlength=layer.experts).cpu()
    assert (counts / counts.sum() - real / real.sum()).abs().sum() < 0.15  # an even spread is 0.32 away
    experts = block.experts.routed_experts
    result = experts.quant_method.apply(experts, x[:32], x.new_ones(32, 1), ids[:32, :1], None, None)
    assert 0.5 < result.std() / model.gain < 1  # what a gate makes of unit inputs
