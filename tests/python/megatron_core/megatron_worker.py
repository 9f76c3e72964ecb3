"""One of two ranks that train with Megatron's experts and with ours: megatron_worker.py FOLDER JOB...

Each rank saves what it saw as FOLDER/JOB.RANK.pt.
"""

import dataclasses
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from bench.megatron.job import Job, Setting
from megatron.core import dist_checkpointing
from megatron_jobs import JOBS, STEPS
from megatron_on_cpu import pose_as_cuda
from megatron_weights import stacked

import grouped_fp8 as g8
from grouped_fp8._linear import cache
from grouped_fp8.megatron import convert_spec

MODEL = {
    "num_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 128,
    "moe_router_topk": 2,
    "moe_router_dtype": "fp32",
    "init_method_std": 0.05,
}
SMALL = Setting(MODEL, vocabulary=64, sequence=32, batch=2, micro_batches=2, learning_rate=1e-3)


def sharded_norm(config, hidden_size, eps):
    """Megatron's own refuses sequence parallelism unless Apex or Transformer Engine is there."""
    norm = torch.nn.RMSNorm(hidden_size, eps)
    norm.weight.sequence_parallel = config.sequence_parallel
    return norm


def start(model, wrapper, recipe=None):
    def convert(spec):
        spec.layer_norm = sharded_norm
        for layer in spec.layer_specs:
            layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = sharded_norm
        return spec if recipe is None else convert_spec(spec, recipe)

    return Job(dataclasses.replace(SMALL, model=MODEL | model, wrapper=wrapper), convert)


def values(job, read=lambda parameter: parameter):
    return {name: each.float().cpu() for name, each in stacked(job.network, read).items()}


def reduced_gradients(job):
    """The distributed optimizer leaves each rank only its own shard reduced."""
    buffers = job.model.buffers + job.model.expert_parallel_buffers
    for buffer in buffers if job.model.ddp_config.use_distributed_optimizer else ():
        for bucket in buffer.buckets:
            shards, group = list(bucket.grad_data.chunk(buffer.data_parallel_group.size())), buffer.data_parallel_group
            torch.distributed.all_gather(shards, shards[group.rank()].clone(), group)
    return values(job, lambda parameter: parameter.main_grad)


def train(job, steps=STEPS):
    seen, quantize = {"weights": values(job), "quantized": 0}, cache.fp8_weight

    def counted(*arguments):
        seen["quantized"] += 1
        return quantize(*arguments)

    cache.fp8_weight = counted
    job.step(lambda: seen.update(gradients=reduced_gradients(job)))
    for _ in range(steps - 1):
        job.step()
    cache.fp8_weight = quantize
    return seen | {"losses": job.losses, "norms": job.gradient_norms}


def compare(model, wrapper, recipe):
    """The first layer is dense, so that FP8's noise changes no pick of the first step."""
    model = model | {"moe_layer_freq": [0, 1]}
    return {"bf16": train(start(model, wrapper)), "fp8": train(start(model, wrapper, recipe))}


def without_the_cache(model, wrapper, recipe):
    models = {"cached": model, "uncached": model | {"disable_parameter_transpose_cache": True}}
    return {name: train(start(each, wrapper, recipe)) for name, each in models.items()}


def sharded_state(job, is_loading):
    if job.model.ddp_config.overlap_param_gather:
        job.model.disable_forward_pre_hook()  # which finishes gathering the parameters
        job.model.enable_forward_pre_hook()
    metadata = {"distrib_optim_sharding_type": "fully_reshardable", "dp_cp_group": job.groups.dp_cp}
    state = {"model": job.network.sharded_state_dict(metadata=metadata)}
    optimizer = job.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    return state | {"optimizer": optimizer, "steps": job.steps}


def save(job, folder):
    folder.mkdir(exist_ok=True)
    dist_checkpointing.save(sharded_state(job, False), str(folder))
    torch.distributed.barrier()


def loaded(job, folder):
    """With torch's Adam, Megatron loads only into an optimizer that has stepped, and gives all weights one counter."""
    job.step()
    job.find_gradients()  # which fills the cache
    state = dist_checkpointing.load(sharded_state(job, True), str(folder))
    job.network.load_state_dict(state["model"])
    job.optimizer.load_state_dict(state["optimizer"])
    for optimizer in job.optimizer.chained_optimizers:
        for of_weight in optimizer.optimizer.state.values():
            of_weight["step"] = of_weight["step"].clone()
    job.steps, job.losses = state["steps"], []
    return job


def resume(folder, model, wrapper, recipe):
    """Ours trains on from its own checkpoint. Then the weights go to Megatron's experts and back, in another layout."""
    job, cut, seen = start(model, wrapper, recipe), {"expert_tensor_parallel_size": 2}, {}
    train(job, 2)
    save(job, folder / "ours")
    seen["saved"], seen["uninterrupted"] = values(job), train(job, 3)["losses"][2:]
    seen["resumed"] = train(loaded(start(model, wrapper, recipe), folder / "ours"), 3)
    seen["resumed in bf16"] = train(loaded(start(model, wrapper), folder / "ours"), 3)

    save(job := loaded(start(cut, wrapper), folder / "ours"), folder / "theirs")
    seen["cut"] = values(job)
    save(job := loaded(start(cut, wrapper, recipe), folder / "theirs"), folder / "ours-cut")
    seen["cut, in ours"] = values(job)
    return seen | {"back": train(loaded(start(model, wrapper, recipe), folder / "ours-cut"), 3)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.compiler.set_stance("force_eager")  # Megatron compiles many small functions, which would take minutes
    if not torch.cuda.is_available():
        pose_as_cuda(pytest.MonkeyPatch())
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=2)
    runs = {"resume": partial(resume, folder), "cache": without_the_cache}
    for name in sys.argv[2:]:
        model, wrapper, recipe = JOBS[name]
        torch.save(runs.get(name, compare)(model, wrapper, g8.Recipe(recipe)), folder / f"{name}.{rank}.pt")
    torch.distributed.destroy_process_group()
