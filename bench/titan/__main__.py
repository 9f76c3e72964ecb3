"""Trains a few Qwen3-30B layers in torchtitan on one GPU, and gives tokens a second beside its own BF16."""

import argparse
import gc
import sys
from pathlib import Path
from typing import NamedTuple

from ..harness import describe_run, document, table
from ..harness.trainers import SEQUENCE, Run, check_run, cut_vocabulary, one_rank, time_steps, trainer_parser
from .job import CONVERTER, Job

CONTENDERS = {
    "BF16": [],
    "rowwise": CONVERTER,
    "blockwise": [*CONVERTER, "--grouped_fp8.recipe", "blockwise"],
    "unfused": [*CONVERTER, "--grouped_fp8.no_fuse_routing"],  # rowwise, on rows that torchtitan sorts
}


class Setting(NamedTuple):
    checkpointing: str
    micro_batches: int


SETTINGS = (Setting("none", 1), Setting("selective", 1), Setting("selective", 4))


def train(contender: str, setting: Setting, arguments: argparse.Namespace, folder: Path) -> Run:
    sequences = arguments.batch * setting.micro_batches
    options = f"""--training.seq_len {SEQUENCE} --training.dtype bfloat16 --compile.enable
        --training.local_batch_size {arguments.batch} --training.global_batch_size {sequences}
        --activation_checkpoint.mode {setting.checkpointing} --activation_checkpoint.selective_ac_option op""".split()
    changes = {"n_layers": arguments.layers, "vocab_size": cut_vocabulary(arguments.layers)}
    job = Job("qwen3", "30B-A3B", changes, options + CONTENDERS[contender], folder)
    rate, peak = time_steps(job.step, arguments.steps, sequences * SEQUENCE)
    return Run(rate, peak, job.losses[-1])


def main() -> None:
    arguments = trainer_parser("bench.titan", __doc__, "-torchtitan.md", 4, list(CONTENDERS)[1:]).parse_for_gpu()
    title = (
        f"{describe_run('torchtitan')}\n\n{arguments.layers} Qwen3-30B layers, compiled, "
        f"{arguments.batch * SEQUENCE} tokens a micro-batch. Whole steps, with the optimizer's"
    )
    header, rows = ["checkpointing", "micro-batches", "experts", "tokens a second", "over BF16", "peak GiB", "loss"], []
    with one_rank() as folder:
        for setting in SETTINGS:
            runs: dict[str, Run] = {}
            for name in ["BF16", *arguments.contenders]:
                runs[name] = train(name, setting, arguments, folder)
                gc.collect()  # the Trainer turns the collector off
                check_run(runs, name)
                rows.append([*setting, name, *runs[name].cells(runs["BF16"].tokens_per_second)])
                print(*rows[-1], file=sys.stderr)
                arguments.output.write_text(document(title, table(header, rows)))
    print(arguments.output.read_text())


if __name__ == "__main__":
    main()
