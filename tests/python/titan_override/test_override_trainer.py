"""torchtitan 0.4's Trainer with the override, on two CPU ranks, against its own BF16."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from cases import relative_error
from two_ranks import run_on_two_ranks

pytestmark = pytest.mark.skipif(find_spec("torchtitan_recipes") is None, reason="needs torchtitan 0.4")

FP8 = "grouped_fp8.torchtitan.fp8_experts"
# The parallelism decides the initial weights, so each job has a BF16 twin.
PARALLEL = {
    "fsdp": {},
    "ep": {"expert_parallel_degree": 2, "tensor_parallel_degree": 2},
    "zero-bubble": {
        "layers": 4,
        "pipeline_parallel_degree": 2,
        "num_pp_microbatches": 4,
        "pipeline_parallel_schedule": "InterleavedZeroBubble",
    },
}
KEPT = FP8 + '={"recipe": "blockwise", "keep_weight": "on"}'  # as "auto" has it on Hopper
OURS = {
    "fsdp": {"override": FP8, "remat": "full"},
    "ep": {"override": KEPT, "remat": "default", "checks_types": True},
    "zero-bubble": {"override": FP8},  # torchtitan's own layers cannot be rematerialized under this schedule
}
JOBS = {f"bf16-{name}": settings for name, settings in PARALLEL.items()}
JOBS |= {name: PARALLEL[name] | settings for name, settings in OURS.items()} | {"resume": {"override": FP8}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """What each rank saw in each job."""
    folder = tmp_path_factory.mktemp("titan")
    (folder / "jobs.json").write_text(json.dumps(JOBS))
    run_on_two_ranks(Path(__file__).parent / "override_worker.py", folder, timeout=900)
    return {name: [torch.load(folder / f"{name}.{rank}.pt") for rank in range(2)] for name in JOBS}


@pytest.mark.parametrize("job", OURS)
def test_training_follows_bf16s(runs, job):
    for ours, theirs in zip(runs[job], runs[f"bf16-{job}"], strict=True):
        assert ours["keys"] == theirs["keys"]
        assert list(ours["gradients"]) == list(theirs["gradients"]) and len(ours["gradients"]) == 4
        for name, gradient in ours["gradients"].items():
            wanted = theirs["gradients"][name]
            assert 0.02 < relative_error(gradient, wanted) < 0.13, name
            assert ((gradient * wanted).sum() / wanted.square().sum()).item() == pytest.approx(0.995, abs=0.007), name
    losses, expected = runs[job][-1]["losses"], runs[f"bf16-{job}"][-1]["losses"]  # the last stage has them
    assert expected[-1] < 0.95 * expected[0]
    assert losses == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("job", OURS)
def test_weights_are_quantized_once_a_step_after_the_first(runs, job):
    for seen in runs[job]:
        first, *later = (calls["quantize_weight"] + calls["quantize_trainable"] for calls in seen["calls"])
        assert first > 4 and later == [4] * 3  # a rank has two layers


def test_a_zero_bubble_schedule_runs_each_gemm_once(runs):
    """One `activation_backward` lies between each pair of dgrads. A rank has two layers, and four micro-batches."""
    for seen in runs["zero-bubble"]:
        for calls in seen["calls"][1:]:  # the first step also infers the stages' shapes
            assert (calls["activation_backward"], calls["wgrad_gemm"]) == (8, 16)


def test_a_checkpoint_resumes_with_and_without_the_override(runs):
    for losses in runs["resume"]:
        assert losses["resumed"] == losses["uninterrupted"]
        assert losses["resumed in bf16"] == pytest.approx(losses["uninterrupted"], rel=0.005)
