"""One of two ranks that train each job with torchtitan's Trainer: override_worker.py FOLDER.

FOLDER/jobs.json gives each job's settings. Each rank saves what it saw as FOLDER/JOB.RANK.pt.
"""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import override_on_cpu  # noqa: F401
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.config.override import parse_cli_imports
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat
from torchtitan.models.qwen3 import flavors
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

from grouped_fp8 import _ops

TOKENS, VOCABULARY, STEPS = 64, 64, 4
REMAT = {
    "none": lambda: None,
    "default": activation_remat.DefaultActivationRematConfig,
    "full": activation_remat.FullActivationRematConfig,
}
COUNTED = ("quantize_weight", "quantize_trainable", "wgrad_gemm", "activation_backward")


def configuration(folder, layers=2, override=None, remat="none", checks_types=False, **parallelism):
    """Qwen3's debug job, cut down, with no data set."""
    build, sizes = flavors._build_qwen3_moe_layers, {"n_heads": 4, "n_kv_heads": 4, "moe_hidden_dim": 128}
    sizes |= {"n_layers": layers, "num_experts": 4, "top_k": 2}
    with mock.patch.object(flavors, "_build_qwen3_moe_layers", lambda **own: build(**own | sizes)):
        config = qwen3_moe_debug(TOKENS, parallelism=ParallelismConfig(**parallelism), attn_backend="flex")
    config.dump_folder, config.activation_remat, config.model.local_compile_regions = str(folder), REMAT[remat](), []
    config.model.vocab_size = config.model.tok_embeddings.num_embeddings = VOCABULARY
    config.model.lm_head.out_features = config.loss.loss_fn.global_vocab_size = VOCABULARY
    config.debug.seed, config.debug.spmd_typechecking, config.optim.optimizer.optimizers[0].lr = 0, checks_types, 1e-3
    training = config.training
    training.num_tokens_per_microbatch_per_dp_rank, training.num_tokens_per_train_step = TOKENS, 4 * TOKENS
    training.steps, training.disable_cuda_graphs = 2 * STEPS, True
    config.override.imports += parse_cli_imports([override] if override else [])
    return config


def batches(rank, step):
    """Random tokens, each labelled with the next one in the vocabulary, so that there is something to learn."""
    generator, count = torch.Generator().manual_seed(100 * step + rank), torch.tensor(TOKENS)
    while True:
        tokens = torch.randint(VOCABULARY, (TOKENS,), generator=generator)
        yield TokenizedTrainingMicrobatch(
            input=tokens,
            labels=(tokens + 1) % VOCABULARY,
            positions=torch.arange(TOKENS),
            padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
            loss_token_counts=count,
            routing_token_counts=count[None],
        )


def start(config):
    _clear_sharding_prop_cache()  # which would hand this job the meshes of an earlier one
    with (
        mock.patch.object(type(config.tokenizer), "build"),
        mock.patch.object(type(config.dataloader), "build", return_value=torch.nn.Module()),
    ):
        trainer = config.build()
    for part in trainer.engine.model_parts:
        for module in part.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale as it sums
    return trainer


def train(trainer, steps):
    engine, seen = trainer.engine, {"losses": [], "calls": []}
    context = engine.parallelism_context
    rank = context.get_mesh("dp").get_local_rank() if context.dp_enabled else 0
    trainer.metrics_processor.log = lambda step, loss, *_, **__: seen["losses"].append(loss)
    for step in range(steps):
        spies = {name: mock.Mock(side_effect=getattr(_ops, name)) for name in COUNTED}
        with mock.patch.multiple(_ops, **spies):
            trainer.train_step(batches(rank, engine.num_completed_steps))
        seen["calls"].append(Counter({name: spy.call_count for name, spy in spies.items()}))
        if step == 0:
            parameters = [pair for part in engine.model_parts for pair in part.named_parameters()]
            seen["gradients"] = {name: each.grad.full_tensor() for name, each in parameters if "experts" in name}
    return seen | {"keys": [key for part in engine.model_parts for key in part.state_dict()]}


def resume(folder, **settings):
    """Saves after two steps. The job then goes on, and so do two that load it, with and without the override."""
    losses = {}
    for name, changes in {"uninterrupted": {}, "resumed": {}, "resumed in bf16": {"override": None}}.items():
        config = configuration(folder, **settings | changes)
        config.checkpointer = CheckpointManager.Config(interval=2)
        trainer = start(config)
        if name == "uninterrupted":
            train(trainer, 2)
            trainer.engine.save_checkpoint()
        else:
            trainer.engine.checkpointer.load()
        losses[name] = train(trainer, 2)["losses"]
    return losses


if __name__ == "__main__":
    rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    torch.compiler.set_stance("force_eager")  # torchtitan compiles many small functions, which would take minutes
    for name, settings in json.loads((folder / "jobs.json").read_bytes()).items():
        own = folder / name
        seen = resume(own, **settings) if name == "resume" else train(start(configuration(own, **settings)), STEPS)
        torch.save(seen, folder / f"{name}.{rank}.pt")
    torch.distributed.destroy_process_group()
