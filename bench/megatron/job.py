"""Megatron-Core's own model, wrapper, schedules and optimizer, on generated tokens. The tests use it too."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor

# What every job has. Megatron's fused kernels need Transformer Engine or Apex.
_COMMON = {
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "pipeline_dtype": torch.bfloat16,
    "transformer_impl": "local",
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "finalize_model_grads_func": finalize_model_grads,
}


@dataclass
class Setting:
    model: dict[str, Any]  # fields of TransformerConfig
    vocabulary: int
    sequence: int
    batch: int  # sequences in a micro-batch
    micro_batches: int
    learning_rate: float
    wrapper: dict[str, Any] = field(default_factory=dict)  # fields of DistributedDataParallelConfig


_DEGREES = {
    "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size,
    "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size,
    "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size,
    "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size,
}


def set_up_groups(config: Any) -> None:
    """Also seeds the random numbers. Groups that fit are kept, since NCCL is slow to start one."""
    degrees = {name: getattr(config, name) for name in _DEGREES}
    if not parallel_state.is_initialized() or degrees != {name: present() for name, present in _DEGREES.items()}:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**degrees)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


class Job:
    """`convert` is applied to the block's spec, which has Megatron's own experts."""

    def __init__(self, setting: Setting, convert: Callable[[Any], Any] = lambda spec: spec) -> None:
        self.setting, self.config = setting, TransformerConfig(**_COMMON | setting.model)
        config = self.config
        set_up_groups(config)
        self.groups = ProcessGroupCollection.use_mpu_process_groups()
        self.network = GPTModel(
            config,
            convert(get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")),
            setting.vocabulary,
            setting.sequence,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="rope" if torch.cuda.is_available() else "none",  # its rotary embedding needs a GPU
        ).cuda()
        wrapper = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True} | setting.wrapper)
        self.model = DistributedDataParallel(config, wrapper, Float16Module(config, self.network))
        config.no_sync_func = self.model.no_sync if wrapper.overlap_grad_reduce else None
        options = OptimizerConfig(
            lr=setting.learning_rate,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=wrapper.use_distributed_optimizer,
            overlap_param_gather=wrapper.overlap_param_gather,
        )
        self.optimizer = get_megatron_optimizer(options, [self.model], pg_collection=self.groups)
        self.losses: list[float] = []  # of each step, on the last stage
        self.gradient_norms: list[float] = []
        self.steps = 0

    def _batches(self) -> Iterator[Tensor]:
        setting = self.setting
        generator = torch.Generator().manual_seed(1000 * self.steps + parallel_state.get_data_parallel_rank())
        while True:
            yield torch.randint(setting.vocabulary, (setting.batch, setting.sequence), generator=generator).cuda()

    def _forward(self, batches: Iterator[Tensor], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        """Each token is labelled with the next one in the vocabulary, so that there is something to learn."""
        tokens = next(batches)
        losses = model(tokens, None, None, labels=(tokens + 1) % self.setting.vocabulary)
        return losses, lambda losses: (losses.mean(), losses.detach().mean())

    def find_gradients(self) -> list[Tensor]:
        """Returns each micro-batch's loss, on the last stage."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        return get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=self._batches(),
            model=[self.model],
            num_microbatches=self.setting.micro_batches,
            seq_length=self.setting.sequence,
            micro_batch_size=self.setting.batch,
        )

    def step(self, before_update: Callable[[], object] = lambda: None) -> None:
        """One optimizer step. It ends by reading the loss, so the GPU has finished."""
        losses = self.find_gradients()
        before_update()
        _, norm, _ = self.optimizer.step()
        self.steps += 1
        self.gradient_norms.append(float(norm))
        self.losses += [torch.stack(losses).mean().item()] if losses else []

    def tensors(self) -> list[Tensor]:
        """The parameters, their gradients, their float32 copies and the optimizer's state."""
        parameters = list(self.network.parameters())
        found = parameters + [each.main_grad for each in parameters]
        for optimizer in self.optimizer.chained_optimizers:
            for copy, state in optimizer.optimizer.state.items():
                found += [copy, *state.values()]
        return found
