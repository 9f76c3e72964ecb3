"""Two processes on gloo over loopback, against one."""

from pathlib import Path

import pytest
from two_ranks import run_on_two_ranks

HERE = Path(__file__).parent


def gaps_from_one_process(script, *arguments):
    return [float(line.split()[-1]) for line in run_on_two_ranks(script, *arguments).splitlines()]


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_expert_parallel_example(recipe):
    gaps = gaps_from_one_process(HERE.parents[2] / "examples" / "expert_parallel.py", "--recipe", recipe)
    assert len(gaps) == 2 and max(gaps) < 1e-5


def test_fsdp2_training():
    gaps = gaps_from_one_process(HERE / "fsdp_worker.py")
    assert len(gaps) == 2 * 4 and max(gaps) < 1e-5
