"""torchtitan's own Trainer on one of its models, cut down, with generated tokens. The converter's tests use it too."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchtitan.config import ConfigManager
from torchtitan.models.moe.utils import TOKEN_GROUP_ALIGN_SIZE_M, set_token_group_alignment_size_m
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
from torchtitan.train import Trainer

CONVERTER = ["--job.custom_config_module", "grouped_fp8.torchtitan", "--model.converters", "grouped_fp8"]

_job_numbers = itertools.count()


def _batches(vocabulary: int, dp_rank: int, job_config: Any) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    """Random tokens, each labelled with the next one in the vocabulary, so that there is something to learn."""
    generator, training = torch.Generator().manual_seed(dp_rank), job_config.training
    while True:
        tokens = torch.randint(vocabulary, (training.local_batch_size, training.seq_len), generator=generator)
        yield {"input": tokens}, (tokens + 1) % vocabulary


class Job:
    """`changes` replace fields of the flavor's arguments or of its `moe_args`; `options` are the command line's."""

    def __init__(
        self, model: str, flavor: str, changes: dict[str, Any], options: list[str], folder: Path, vocabulary: int = 0
    ) -> None:
        spec, name = get_train_spec(model), f"job{next(_job_numbers)}"
        arguments = copy.deepcopy(spec.model_args[flavor])
        for field, value in changes.items():
            setattr(arguments if hasattr(arguments, field) else arguments.moe_args, field, value)

        def build_dataloader(dp_rank: int, job_config: Any, **_: Any) -> Iterator:
            return _batches(vocabulary or arguments.vocab_size, dp_rank, job_config)

        parts = {"build_dataloader_fn": build_dataloader, "build_tokenizer_fn": None, "state_dict_adapter": None}
        register_train_spec(name, dataclasses.replace(spec, model_args={flavor: arguments}, **parts))
        set_token_group_alignment_size_m(TOKEN_GROUP_ALIGN_SIZE_M)  # a converter of an earlier job may have changed it
        common = f"--model.name {name} --model.flavor {flavor} --debug.seed 0 --metrics.log_freq 1".split()
        folders = ["--job.dump_folder", str(folder), "--model.hf_assets_path", str(folder)]
        self.trainer = Trainer(ConfigManager().parse_args([*common, *folders, *options]))
        self.losses: list[float] = []
        self.trainer.metrics_processor.log = lambda step, loss, *_, **__: self.losses.append(loss)
        self._batches = self.trainer.batch_generator(self.trainer.dataloader)

    def step(self) -> None:
        """One optimizer step. It ends by reading the loss, so the GPU has finished."""
        self.trainer.step += 1
        self.trainer.train_step(self._batches)
