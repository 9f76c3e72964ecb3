"""The runner that SGLang calls with the standard dispatcher's tokens and picks."""

from dataclasses import dataclass
from typing import Any

from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore, MoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import resolve_moe_runner_backend
from sglang.srt.utils import is_cuda
from torch import Tensor

from .. import QuantizedTensor, moe
from .._engines import BACKEND
from ._activations import Activation


@dataclass
class Experts(MoeQuantInfo):
    up: QuantizedTensor
    down: QuantizedTensor
    bias_up: Tensor | None
    bias_down: Tensor | None
    activation: Activation


class GroupedFp8RunnerCore(DispatchMoeRunnerCore):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # On CUDA, SGLang's models leave the routed scaling factor to the runner. Elsewhere they apply it.
        self.applies_scaling = is_cuda()

    @property
    def runner_backend(self) -> Any:
        return resolve_moe_runner_backend(BACKEND)

    def run_from_dispatch(self, dispatch_output: Any, experts: Experts, config: Any, hooks: Any = None) -> Any:
        """The dispatcher has made the ids local, with -1 for another rank's. A fused shared expert is one more pick."""
        x, picks = dispatch_output.hidden_states, dispatch_output.topk_output
        factor = (config.routed_scaling_factor or 1) if self.applies_scaling else 1
        is_scaled, weight_input = factor != 1, config.apply_router_weight_on_input
        output = moe(
            x,
            experts.up,
            experts.down,
            picks.topk_ids,
            picks.topk_weights * factor if is_scaled and not weight_input else picks.topk_weights,
            activation=experts.activation,
            bias_up=experts.bias_up,
            bias_down=experts.bias_down,
            weight_input=weight_input,
            out=x if config.inplace else None,
        )
        return StandardCombineInput(output.mul_(factor) if is_scaled and weight_input else output)
