"""Tensor parallelism that cuts a block of blockwise weights. One process loads each rank's share of the experts."""

from functools import partial

import vllm_setup  # noqa: F401

# isort: split
import pytest
import torch
from engine_models import EXPERTS, build, rounded_experts, save_as_fp8
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm_loading import check


@pytest.fixture
def as_rank(monkeypatch):
    """Splits the experts alone, which needs no collective."""

    def as_rank(rank, ranks):
        monkeypatch.setattr(
            "vllm.model_executor.models.qwen3_moe.FusedMoEFactory", partial(FusedMoEFactory, tp_size=ranks)
        )
        monkeypatch.setattr(FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp", lambda *_: (ranks, rank))

    return as_rank


def checkpoint(folder, seed, inner):
    """Every block has a scale of its own. Returns the values of up and down."""
    source = build(seed, inner=inner)
    for weight in source.get_submodule(EXPERTS).parameters():
        blocks = weight.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
        blocks *= 0.5 + torch.rand_like(blocks[:, :, :1, :, :1])
    wanted = rounded_experts(source, "blockwise")
    save_as_fp8(source, folder)
    return wanted


def share(up, down, features):
    return up.unflatten(1, (2, -1))[:, :, features].flatten(1, 2), down[..., features]


@pytest.mark.parametrize(
    ("inner", "rank", "features"),
    [(384, 0, [*range(192)]), (384, 1, [*range(256, 384), *range(192, 256)]), (128, 1, [*range(64, 128)])],
    ids=["half-last", "half-first", "half-alone"],
)
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_half_a_block_is_neither_padded_nor_rounded(load, as_rank, tmp_path, monkeypatch, inner, rank, features, mode):
    """The hidden values have a scale for each block too, so the reference has the features in the kernels' order."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    wanted = [share(*checkpoint(tmp_path / str(seed), seed, inner), features) for seed in range(2)]
    as_rank(rank, 2)
    config, model = load(tmp_path / "0")
    check(model, *wanted[0], "blockwise", experts="GroupedFp8HalfBlockExperts")
    layer = model.get_submodule(EXPERTS).routed_experts
    assert (layer.w13_weight.shape, layer.w2_weight.shape) == ((8, inner, 256), (8, 256, inner // 2))
    with set_current_vllm_config(config):
        reload_weights(config, model, None, str(tmp_path / "1"), True)
    check(model, *wanted[1], "blockwise", experts="GroupedFp8HalfBlockExperts")


def test_a_share_of_quarter_blocks_is_padded_to_whole_ones(load, as_rank, tmp_path):
    wanted = share(*checkpoint(tmp_path, 0, 384), slice(128, 256))
    as_rank(1, 4)
    check(load(tmp_path)[1], *wanted, "blockwise")
