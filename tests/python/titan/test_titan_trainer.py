"""torchtitan's Trainer with the converter, on two CPU ranks, against its own BF16."""

import json
from pathlib import Path

import pytest
import torch
from two_ranks import run_on_two_ranks

pytest.importorskip("torchtitan.protocols.model_converter")

HERE = Path(__file__).parent
# The debug models, with fewer layers. Qwen3's also has fewer and narrower experts.
MODELS = {
    "qwen3": ("debugmodel_moe", {"n_layers": 2, "num_experts": 16, "moe_inter_dim": 128}),
    "deepseek_v3": ("debugmodel", {"n_layers": 2}),
}
COMMON = """--training.seq_len 32 --training.local_batch_size 2 --training.global_batch_size 8 --training.steps 8
    --lr_scheduler.warmup_steps 2 --optimizer.lr 5e-4 --activation_checkpoint.mode none"""
FP8 = "--job.custom_config_module grouped_fp8.torchtitan --model.converters grouped_fp8"
EXPERT_PARALLEL = "--parallelism.expert_parallel_degree 2"
COMPILED = """--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op
    --compile.enable --compile.backend aot_eager"""
KEPT = "--grouped_fp8.recipe blockwise --grouped_fp8.keep_weight on"  # as "auto" has it on Hopper
# Each job's options, and the BF16 job that it must follow. The parallelism decides the initial weights.
JOBS = {
    "bf16": ("", None),
    "bf16-ep": (EXPERT_PARALLEL, None),
    "fsdp": (FP8, "bf16"),
    "fsdp-uncached": (f"{FP8} --grouped_fp8.weight_cache off", "bf16"),
    "ep": (f"{FP8} {EXPERT_PARALLEL} --grouped_fp8.recipe blockwise", "bf16-ep"),
    "fsdp-compiled": (f"{FP8} {COMPILED}", "bf16"),
    "ep-compiled": (f"{FP8} {EXPERT_PARALLEL} {COMPILED} {KEPT}", "bf16-ep"),
}
FP8_JOBS = [name for name, (_, baseline) in JOBS.items() if baseline]


@pytest.fixture(scope="module", params=MODELS)
def runs(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp(request.param), (request.param, *MODELS[request.param])
    jobs = {name: [*model, f"{COMMON} {options}".split()] for name, (options, _) in JOBS.items()}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    run_on_two_ranks(HERE / "titan_worker.py", folder, timeout=1200)
    return {name: torch.load(folder / f"{name}.pt") for name in JOBS}


@pytest.mark.parametrize("job", FP8_JOBS)
def test_the_loss_follows_bf16s(runs, job):
    losses, expected = runs[job]["losses"], runs[JOBS[job][1]]["losses"]
    assert expected[-1] < 0.7 * expected[0]
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("job", FP8_JOBS)
def test_the_first_gradients_are_bf16s_with_fp8s_noise(runs, job):
    gradients, expected = runs[job]["gradients"], runs[JOBS[job][1]]["gradients"]
    assert list(gradients) == list(expected)
    assert sum(".experts." in name for name in gradients) >= 3
    for name, gradient in gradients.items():
        error = (gradient - expected[name]).norm() / expected[name].norm()
        assert (0.02 if ".experts." in name else 0) < error < 0.15, name


def test_the_cache_lasts_for_one_step_and_changes_no_bit(runs):
    assert runs["fsdp"]["losses"] == runs["fsdp-uncached"]["losses"]
    assert [bool(count) for count in runs["fsdp"]["cached"]] == [False, True] * 8
    assert [bool(count) for count in runs["ep"]["cached"]] == [False, True] * 8
    assert not any(runs["fsdp-uncached"]["cached"])


def test_groups_are_not_padded(runs):
    assert not any(size % 8 for size in runs["bf16-ep"]["sizes"])
    assert any(size % 2 for size in runs["ep"]["sizes"])
    assert not runs["fsdp"]["sizes"]  # it gets tokens, and sorts them itself


def test_checkpoints_keep_their_keys(runs):
    assert runs["fsdp"]["keys"] == runs["ep"]["keys"] == runs["bf16"]["keys"]
