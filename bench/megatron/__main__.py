"""Trains a few Qwen3-30B layers in Megatron-Core on one GPU, and gives tokens a second beside its own BF16."""

import dataclasses
import sys
from typing import Any

import grouped_fp8 as g8
from grouped_fp8.megatron import convert_spec

from ..harness import describe_run, document, free_memory, table
from ..harness.trainers import SEQUENCE, Run, check_run, cut_vocabulary, one_rank, time_steps, trainer_parser
from .job import Job, Setting
from .modules import FusedAttention, GroupedBf16Experts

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


def _spec_for(contender: str, block: Any) -> Any:
    for layer in block.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = FusedAttention
        if contender == "grouped_mm":
            layer.submodules.mlp.keywords["submodules"].experts = GroupedBf16Experts
    return convert_spec(block, RECIPES[contender]) if contender in RECIPES else block


def train(contender: str, setting: Setting, steps: int) -> Run:
    model = setting.model | {"bias_activation_fusion": contender == "sequential, fused"}
    job = Job(dataclasses.replace(setting, model=model), lambda block: _spec_for(contender, block))
    rate, peak = time_steps(job.step, steps, setting.micro_batches * setting.batch * setting.sequence)
    # Autograd holds each parameter's hook, and that the wrapper, where the collector cannot see it.
    for tensor in job.tensors():
        tensor.untyped_storage().resize_(0)
    return Run(rate, peak, job.losses[-1], job.gradient_norms[0])


def _report(runs: dict[str, Run]) -> str:
    best = max(run.tokens_per_second for name, run in runs.items() if name in MEGATRONS)
    rows = ([name, *run.cells(best)] for name, run in runs.items())
    return table(["experts", "tokens a second", "over Megatron's fastest", "peak GiB", "loss"], rows)


def main() -> None:
    parser = trainer_parser("bench.megatron", __doc__, "-megatron.md", 3, CONTENDERS[1:])
    parser.add_count("--micro-batches", 4, "in a step")
    arguments = parser.parse_for_gpu()
    title = (
        f"{describe_run('megatron-core')}\n\n"
        f"{arguments.layers} Qwen3-30B layers, {arguments.micro_batches} micro-batches of "
        f"{arguments.batch * SEQUENCE} tokens. Whole steps, with the optimizer's. Transformer Engine was not raced"
    )
    model, vocabulary = _QWEN3 | {"num_layers": arguments.layers}, cut_vocabulary(arguments.layers)
    setting = Setting(model, vocabulary, SEQUENCE, arguments.batch, arguments.micro_batches, learning_rate=1e-5)
    runs: dict[str, Run] = {}
    with one_rank():
        for name in (CONTENDERS[0], *arguments.contenders):
            runs[name] = train(name, setting, arguments.steps)
            free_memory()
            print(name, runs[name], file=sys.stderr)
            check_run(runs, name)
            arguments.output.write_text(document(title, _report(runs)))
    print(arguments.output.read_text())


if __name__ == "__main__":
    main()
