"""Run by test_hf_distributed.py on two ranks. Prints each case that passes."""

import pytest
import torch
import torch.distributed as dist
from hf_models import build
from torch.distributed.fsdp import fully_shard

import grouped_fp8 as g8


def freezing_after_fsdp_is_refused():
    with pytest.raises(ValueError, match="freeze before sharding"):
        g8.hf.enable(fully_shard(build()), freeze=True)
    with pytest.raises(ValueError, match="freeze before sharding"):
        fully_shard(g8.GroupedLinear(2, 64, 8)).freeze()


def a_collective_on_a_mirrored_state_is_refused():
    state = g8.GroupedLinear(2, 360, 8).freeze().state_dict()
    with pytest.raises(RuntimeError, match=r"give it a clone\(\)"):
        dist.broadcast(state["weight"].view(torch.uint8), 0)


CASES = [
    freezing_after_fsdp_is_refused,
    a_collective_on_a_mirrored_state_is_refused,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in CASES:
        case()
        print(f"{case.__name__}: ok\n", end="", flush=True)
    dist.destroy_process_group()
