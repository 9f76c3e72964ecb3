"""Trains a few Qwen3-30B layers in Megatron-Core on one GPU, and gives tokens a second beside its own BF16."""

import argparse
import dataclasses
import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron import core

import grouped_fp8 as g8
from grouped_fp8.megatron import convert_spec

from ..problems import HERE, require_kernels
from ..report import table
from .job import Job, Setting
from .modules import FusedAttention, GroupedBf16Experts

_FULL_LAYERS, _FULL_VOCABULARY = 48, 151936
_SEQUENCE = 4096
_WARM_STEPS = 2
_MAX_LOSS_GAP, _MAX_NORM_GAP = 0.01, 0.03
_QWEN3 = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_query_groups": 4,
    "kv_channels": 128,
    "qk_layernorm": True,
    "num_moe_experts": 128,
    "moe_ffn_hidden_size": 768,
    "moe_router_topk": 8,
    "moe_router_dtype": "fp32",
    "moe_aux_loss_coeff": 1e-3,
}

RECIPES: dict[str, g8.RecipeName] = {"rowwise": "rowwise", "blockwise": "blockwise"}
MEGATRONS = ("sequential", "sequential, fused")
CONTENDERS = (MEGATRONS[0], "rowwise", MEGATRONS[1], "grouped_mm", "blockwise")


class Run(NamedTuple):
    tokens_per_second: float
    peak_gib: float
    loss: float  # of the last step
    gradient_norm: float  # of the first


def _spec_for(contender: str, block: Any) -> Any:
    for layer in block.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = FusedAttention
        if contender == "grouped_mm":
            layer.submodules.mlp.keywords["submodules"].experts = GroupedBf16Experts
    return convert_spec(block, RECIPES[contender]) if contender in RECIPES else block


def train(contender: str, setting: Setting, steps: int) -> Run:
    model = setting.model | {"bias_activation_fusion": contender == "sequential, fused"}
    job, seconds = Job(dataclasses.replace(setting, model=model), lambda block: _spec_for(contender, block)), []
    for step in range(_WARM_STEPS + steps):
        if step == _WARM_STEPS and torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        job.step()
        seconds.append(time.perf_counter() - start)
    tokens = setting.micro_batches * setting.batch * setting.sequence
    peak = torch.cuda.max_memory_allocated() / 2**30
    # Autograd holds each parameter's hook, and that the wrapper, where the collector cannot see it.
    for tensor in job.tensors():
        tensor.untyped_storage().resize_(0)
    return Run(tokens / statistics.median(seconds[_WARM_STEPS:]), peak, job.losses[-1], job.gradient_norms[0])


def _report(runs: dict[str, Run]) -> str:
    best = max(run.tokens_per_second for name, run in runs.items() if name in MEGATRONS)
    rows = [
        [name, f"{rate:,.0f}", f"{rate / best:.2f}x", f"{peak:.1f}", f"{loss:.4f}"]
        for name, (rate, peak, loss, _) in runs.items()
    ]
    return table(["experts", "tokens a second", "over Megatron's fastest", "peak GiB", "loss"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.megatron", description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=3, help="of the model's 48; default: %(default)s")
    add("--batch", type=int, default=4, help=f"sequences of {_SEQUENCE} tokens in a micro-batch; default: %(default)s")
    add("--micro-batches", type=int, default=4, help="in a step; default: %(default)s")
    add("--steps", type=int, default=3, help=f"that are timed, after {_WARM_STEPS} that are not; default: %(default)s")
    add("--contenders", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:])
    add("--output", type=Path, help="the report (default: bench/results/<GPU>-megatron.md)")
    arguments = parser.parse_args()
    for name in ("layers", "batch", "micro_batches", "steps"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {getattr(arguments, name)}")
    require_kernels()
    gpu = torch.cuda.get_device_name()
    output = arguments.output or HERE / "results" / f"{gpu.split()[1].lower()}-megatron.md"
    title = (
        f"{gpu}, grouped-fp8 {g8.__version__}, torch {torch.__version__}, Megatron-Core {core.__version__}\n\n"
        f"{arguments.layers} Qwen3-30B layers, {arguments.micro_batches} micro-batches of "
        f"{arguments.batch * _SEQUENCE} tokens. Whole steps, with the optimizer's. Transformer Engine was not raced"
    )
    # The vocabulary is cut with the layers, so that the output projection keeps its share of a step.
    vocabulary = round(_FULL_VOCABULARY * arguments.layers / _FULL_LAYERS / 128) * 128
    model = _QWEN3 | {"num_layers": arguments.layers}
    setting = Setting(model, vocabulary, _SEQUENCE, arguments.batch, arguments.micro_batches, learning_rate=1e-5)
    runs: dict[str, Run] = {}
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", (Path(folder) / "store").as_uri(), rank=0, world_size=1)
        for name in (CONTENDERS[0], *arguments.contenders):
            run = runs[name] = train(name, setting, arguments.steps)
            gc.collect()
            torch.cuda.empty_cache()
            print(name, run, file=sys.stderr)
            first = runs[CONTENDERS[0]]
            loss_gap, norm_gap = abs(run.loss / first.loss - 1), abs(run.gradient_norm / first.gradient_norm - 1)
            if not (loss_gap < _MAX_LOSS_GAP and norm_gap < _MAX_NORM_GAP):
                sys.exit(f"bench: {name} gave {run}, and {CONTENDERS[0]} {first}")
            output.write_text(f"{title}\n\n{_report(runs)}\n")
        torch.distributed.destroy_process_group()
    print(output.read_text())


if __name__ == "__main__":
    main()
