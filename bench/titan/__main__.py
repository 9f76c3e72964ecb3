"""Trains a few Qwen3-30B layers in torchtitan on one GPU, and gives tokens a second beside its own BF16."""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

import grouped_fp8 as g8

from ..problems import HERE, require_kernels
from ..report import table
from .job import CONVERTER, Job, join_ranks

_FULL_LAYERS, _FULL_VOCABULARY = 48, 151936
_SEQUENCE = 4096
_WARM_STEPS = 2
_MAX_LOSS_GAP = 0.01

CONTENDERS = {
    "BF16": [],
    "rowwise": CONVERTER,
    "blockwise": [*CONVERTER, "--grouped_fp8.recipe", "blockwise"],
    "unfused": [*CONVERTER, "--grouped_fp8.no_fuse_routing"],  # rowwise, on rows that torchtitan sorts
}


class Setting(NamedTuple):
    checkpointing: str
    micro_batches: int


class Run(NamedTuple):
    tokens_per_second: float
    peak_gib: float
    loss: float


SETTINGS = (Setting("none", 1), Setting("selective", 1), Setting("selective", 4))


def train(contender: str, setting: Setting, arguments: argparse.Namespace, folder: Path) -> Run:
    # The vocabulary is cut with the layers, so that the output projection keeps its share of a step.
    vocabulary = round(_FULL_VOCABULARY * arguments.layers / _FULL_LAYERS / 128) * 128
    sequences = arguments.batch * setting.micro_batches
    options = f"""--training.seq_len {_SEQUENCE} --training.dtype bfloat16 --compile.enable
        --training.local_batch_size {arguments.batch} --training.global_batch_size {sequences}
        --activation_checkpoint.mode {setting.checkpointing} --activation_checkpoint.selective_ac_option op""".split()
    changes = {"n_layers": arguments.layers, "vocab_size": vocabulary}
    job, seconds = Job("qwen3", "30B-A3B", changes, options + CONTENDERS[contender], folder), []
    for step in range(_WARM_STEPS + arguments.steps):
        if step == _WARM_STEPS:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        job.step()
        seconds.append(time.perf_counter() - start)
    rate = sequences * _SEQUENCE / statistics.median(seconds[_WARM_STEPS:])
    return Run(rate, torch.cuda.max_memory_allocated() / 2**30, job.losses[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.titan", description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=4, help="of the model's 48; default: %(default)s")
    add("--batch", type=int, default=4, help=f"sequences of {_SEQUENCE} tokens in a micro-batch; default: %(default)s")
    add("--steps", type=int, default=3, help=f"that are timed, after {_WARM_STEPS} that are not; default: %(default)s")
    add("--contenders", nargs="+", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    add("--output", type=Path, help="the report (default: bench/results/<GPU>-torchtitan.md)")
    arguments = parser.parse_args()
    for name in ("layers", "batch", "steps"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name} must be positive, got {getattr(arguments, name)}")
    require_kernels()
    gpu = torch.cuda.get_device_name()
    output = arguments.output or HERE / "results" / f"{gpu.split()[1].lower()}-torchtitan.md"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "torchtitan"))
    title = (
        f"{gpu}, grouped-fp8 {g8.__version__}, {versions}\n\n{arguments.layers} Qwen3-30B layers, compiled, "
        f"{arguments.batch * _SEQUENCE} tokens a micro-batch. Whole steps, with the optimizer's"
    )
    header, rows = ["checkpointing", "micro-batches", "experts", "tokens a second", "over BF16", "peak GiB", "loss"], []
    with tempfile.TemporaryDirectory() as folder:
        join_ranks("nccl", Path(folder))
        for setting in SETTINGS:
            runs: dict[str, Run] = {}
            for name in ["BF16", *arguments.contenders]:
                run = runs[name] = train(name, setting, arguments, Path(folder))
                gc.collect()  # the Trainer turns the collector off
                if not abs(run.loss / runs["BF16"].loss - 1) < _MAX_LOSS_GAP:
                    sys.exit(f"bench: {name}'s loss is {run.loss}, and BF16's {runs['BF16'].loss}")
                ratio = run.tokens_per_second / runs["BF16"].tokens_per_second
                cells = f"{run.tokens_per_second:,.0f}", f"{ratio:.2f}x", f"{run.peak_gib:.1f}", f"{run.loss:.4f}"
                rows.append([*setting, name, *cells])
                print(*rows[-1], file=sys.stderr)
                output.write_text(f"{title}\n\n{table(header, rows)}\n")
        torch.distributed.destroy_process_group()
    print(output.read_text())


if __name__ == "__main__":
    main()
