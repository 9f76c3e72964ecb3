"""torchtitan 0.2.2's expert modules with FP8 forward passes. A converted one keeps its parameters and changes class."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchtitan.models.gpt_oss.model.moe import GptOssGroupedExperts, GptOssMoE, ScaleBiasForward
from torchtitan.models.moe.moe import GroupedExperts, MoE

from .. import Gate, Recipe, WeightCache, experts, moe


def _local(parameter: Any) -> Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


class Fp8Experts(nn.Module):
    """Like torchtitan's, it multiplies bfloat16 rows. The weights are not cast, so that a cache can recognise them."""

    recipe: Recipe
    cache: WeightCache | None

    def operands(self) -> dict[str, Any]:
        """This rank's weights, biases and activation, as `moe` and `experts` take them."""
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        num_tokens_per_expert: Tensor | None = None,
        *,
        picks: tuple[Tensor, Tensor] | None = None,
        weight_input: bool = False,
    ) -> Tensor:
        """Takes rows sorted by expert and their counts, or tokens and the router's ids and scores."""
        options = {**self.operands(), "recipe": self.recipe, "cache": self.cache}
        # Under expert or tensor parallelism the weights are a DTensor's local parts, which are not leaves.
        options["accumulate"] = all(each.is_leaf and not isinstance(each, DTensor) for each in self.parameters())
        if picks is None:
            return experts(x.bfloat16(), sizes=num_tokens_per_expert, **options).type_as(x)
        ids, scores = picks
        return moe(x.bfloat16(), expert_ids=ids, expert_weights=scores, weight_input=weight_input, **options).type_as(x)

    def extra_repr(self) -> str:
        return f"recipe={self.recipe}, weight_cache={self.cache is not None}"


class Fp8GroupedExperts(Fp8Experts, GroupedExperts):
    def operands(self) -> dict[str, Any]:
        return {"w_up": (_local(self.w1), _local(self.w3)), "w_down": _local(self.w2)}


class Fp8GptOssExperts(Fp8Experts, GptOssGroupedExperts):
    swiglu_limit: float

    def operands(self) -> dict[str, Any]:
        bias_down, weight = _local(self.mlp2_bias), self.mlp1_weight
        if isinstance(weight, DTensor) and "tp" in (weight.device_mesh.mesh_dim_names or ()):
            # Every tensor-parallel rank adds this bias, and their results are summed.
            bias_down = ScaleBiasForward.apply(bias_down, weight.device_mesh["tp"].size())
        return {
            "w_up": _local(weight),
            "w_down": _local(self.mlp2_weight),
            "bias_up": _local(self.mlp1_bias),
            "bias_down": bias_down,
            "activation": Gate(alpha=1.702, limit=self.swiglu_limit, up_bias=1, interleaved=True),
        }


class Fp8MoE(MoE):
    """Hands the experts tokens that are not sorted, which spares a BF16 copy of every pick on the way in and out."""

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        scores, ids, counts = self.router(tokens, self.expert_bias)
        with torch.no_grad():
            self.tokens_per_expert.add_(counts)  # load balancing reads it at each optimizer step
        result = self.experts(tokens, picks=(ids, scores), weight_input=self.score_before_experts)
        if self.shared_experts is not None:
            result = result + self.shared_experts(tokens)
        return result.view(x.shape)


# By exact class, because a subclass may compute something else.
FP8_EXPERTS: dict[type, type[Fp8Experts]] = {GroupedExperts: Fp8GroupedExperts, GptOssGroupedExperts: Fp8GptOssExperts}
FUSABLE_LAYERS = (MoE, GptOssMoE)
