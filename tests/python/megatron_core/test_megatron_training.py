"""Megatron-Core's wrapper, schedules, optimizer and checkpoints on two ranks, with our experts against its own."""

import functools
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from cases import relative_error
from megatron_jobs import COMPARED, JOBS, STEPS
from two_gpu_ranks import run_on_two_gpu_ranks
from two_ranks import run_on_two_ranks

pytestmark = pytest.mark.skipif(find_spec("megatron") is None, reason="needs Megatron-Core")

WORKER = Path(__file__).parent / "megatron_worker.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives what each rank saw in a job. On the CPU, one pair of ranks runs every job."""

    @functools.cache
    def results(launch, *jobs):
        folder = tmp_path_factory.mktemp("megatron")
        launch(WORKER, folder, *jobs, timeout=600)
        return {job: [torch.load(folder / f"{job}.{rank}.pt") for rank in range(2)] for job in jobs}

    return lambda device, job: (
        results(run_on_two_ranks, *JOBS) if device == "cpu" else results(run_on_two_gpu_ranks, job)
    )[job]


def are_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("job", COMPARED)
def test_training_follows_bf16s(run, device, job):
    ranks = run(device, job)
    for seen in ranks:
        assert are_equal(seen["fp8"]["weights"], seen["bf16"]["weights"])
        assert seen["fp8"]["norms"] == pytest.approx(seen["bf16"]["norms"], rel=0.02)
    for seen in ranks[job == "pipeline" :]:  # the first stage has no experts and no loss
        ours, theirs = seen["fp8"], seen["bf16"]
        assert theirs["losses"][-1] < 0.7 * theirs["losses"][0]
        assert ours["losses"] != theirs["losses"]
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=0.005)
        assert ours["quantized"] == 2 * STEPS  # each weight once a step
        assert sum(".experts." in name for name in theirs["gradients"]) >= 2
        for name, wanted in theirs["gradients"].items():
            found = ours["gradients"][name]
            assert relative_error(found, wanted) < (0.2 if "router" in name else 0.1), name
            if ".experts." in name and name.endswith("weight"):  # FP8 shrinks a value by up to 0.7% on average
                assert ((found * wanted).sum() / wanted.square().sum()).item() == pytest.approx(0.996, abs=0.006), name


def test_the_cache_changes_no_bit_under_the_distributed_optimizer(run, device):
    for seen in run(device, "cache"):
        assert seen["cached"]["losses"] == pytest.approx(seen["uncached"]["losses"], rel=_repeatability(device))
        assert (seen["cached"]["quantized"], seen["uncached"]["quantized"]) == (4 * STEPS, 0)


def _repeatability(device):
    """On a GPU, Megatron sums with atomics. Weights that are a step old would move the loss by several percent."""
    return 1e-12 if device == "cpu" else 1e-3


def test_checkpoints_pass_between_our_experts_and_megatrons(run, device):
    for seen in run(device, "resume"):
        for name, tolerance in (("resumed", 0), ("back", 0), ("resumed in bf16", 0.005)):
            assert are_equal(seen[name]["weights"], seen["saved"])
            assert seen[name]["losses"] == pytest.approx(seen["uninterrupted"], rel=tolerance + _repeatability(device))
        assert are_equal(seen["cut"], seen["cut, in ours"])
