"""One of two ranks that train each job with torchtitan's Trainer: titan_worker.py FOLDER.

FOLDER/jobs.json gives each job's model, flavor, changes and options. Rank 0 saves what it saw as FOLDER/JOB.pt.
"""

import json
import os
import sys
from pathlib import Path

import titan_on_cpu  # noqa: F401
import torch
from bench.harness import join_ranks
from bench.titan.job import Job
from torch.distributed.fsdp import FSDPModule

STEPS = 8


def train(model, flavor, changes, options, folder):
    job = Job(model, flavor, changes, options, folder, vocabulary=64)
    (network,) = job.trainer.model_parts
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale as it sums
    experts = [module for name, module in network.named_modules() if name.endswith("moe.experts")]
    seen = {"sizes": [], "cached": [], "gradients": {}}

    def note_call(module, arguments):
        """It runs after torchtitan's hooks, so it sees the rows that the experts get."""
        seen["sizes"] += arguments[1].tolist() if len(arguments) > 1 else []
        seen["cached"].append(len(getattr(module, "cache", None) or ()))

    experts[0].register_forward_pre_hook(note_call)
    job.step()
    for name, parameter in network.named_parameters():
        if ".moe." in name or "embeddings" in name:
            plain_name = name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")
            seen["gradients"][plain_name] = parameter.grad.full_tensor()
    for _ in range(STEPS - 1):
        job.step()
    return seen | {"losses": job.losses, "keys": list(network.state_dict())}


if __name__ == "__main__":
    rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
    join_ranks("gloo", folder, rank, 2)
    for name, job in json.loads((folder / "jobs.json").read_bytes()).items():
        seen = train(*job, folder)
        if rank == 0:
            torch.save(seen, folder / f"{name}.pt")
    torch.distributed.destroy_process_group()
