"""The launcher of the two-rank tests, against the threads that Linux lists."""

from two_ranks import run_on_two_ranks

GROUPS = """
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2, 1))
groups = dict.fromkeys([dist.group.WORLD, dist.new_group([0, 1]), *mesh.get_all_groups()])  # in one order on both ranks
for group in groups:
    dist.all_reduce(torch.ones(1), group=group)  # a worker has its name by the time it has run something
names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
print(f"{len(groups)} {names.count('pt_gloo_runloop')}\\n", end="")
dist.destroy_process_group()
"""


def test_each_group_has_one_worker_thread(tmp_path):
    (tmp_path / "groups.py").write_text(GROUPS)
    counts = [[int(word) for word in line.split()] for line in run_on_two_ranks(tmp_path / "groups.py").splitlines()]
    assert len(counts) == 2 and all(threads == groups >= 3 for groups, threads in counts), counts
