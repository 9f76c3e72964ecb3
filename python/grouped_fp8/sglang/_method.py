"""The quantization method of a layer that we serve. It leaves the weights in the layout that SGLang loads into."""

import logging
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunner
from sglang.srt.layers.moe.utils import resolve_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_model
from torch import Tensor

from .. import QuantizedTensor
from .._engines import BACKEND
from .._engines.folding import Folding
from ._activations import Activation
from ._formats import Format
from ._runner import Experts

_PROJECTIONS = ("w13", "w2")

_logger = logging.getLogger("grouped_fp8.sglang")


def _keep_row_scale(layer: Any, projection: str, scale: Tensor) -> None:
    """As a parameter, which moves with its expert, and at one address, which CUDA graphs hold."""
    name = f"{projection}_row_scale"
    if hasattr(layer, name):
        getattr(layer, name).data.copy_(scale)
    else:
        layer.register_parameter(name, torch.nn.Parameter(scale, requires_grad=False))


class GroupedFp8MoEMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, format: Format, activation: Activation) -> None:
        self._format, self._activation, self._folding = format, activation, Folding(layer.layer_name)
        self.runner = MoeRunner(resolve_moe_runner_backend(BACKEND), layer.moe_runner_config)
        for scale in (format.scale(layer, name) for name in _PROJECTIONS):
            if format.recipe == "mxfp4" and scale.dtype == torch.float32:  # DeepSeek-V4's, which SGLang would widen
                scale.data = scale.data.to(torch.float8_e8m0fnu)

    def _stored(self, layer: Any, projection: str) -> QuantizedTensor:
        format = self._format
        return QuantizedTensor(format.data(layer, projection), format.scale(layer, projection), format.recipe)

    def _spread_scale(self, layer: Any, projection: str) -> Tensor:
        """Gate and up each have a tensorwise scale. As scales of rows they need no second rounding."""
        groups, rows, _ = self._format.data(layer, projection).shape
        scale = self._format.scale(layer, projection).data.reshape(groups, -1)
        return scale.repeat_interleave(rows // scale.shape[1], 1)

    def _row_scales(self, layer: Any) -> list[Tensor] | None:
        if self._format.recipe == "tensorwise":
            return [self._spread_scale(layer, name) for name in _PROJECTIONS]
        if self._format.recipe != "mxfp8":
            return None
        scales = self._folding.after_load([self._stored(layer, name) for name in _PROJECTIONS])
        if scales is None:
            _logger.info("%s runs on the exact MXFP8 kernels, as its first weights could not fold", layer.layer_name)
        return scales

    def _check_is_loaded(self, layer: Any) -> None:
        """The loaders of some models skip compressed-tensors' `weight_packed` in silence, which leaves zeros."""
        is_from_files = get_model().load_format in ("auto", "safetensors")
        if is_from_files and not self._format.data(layer, "w2").any():
            raise ValueError(
                f"{layer.layer_name}: SGLang loaded no MXFP4 weights into these experts. If the checkpoint calls them "
                "weight_packed, this model's loader does not know that name; rename them to weight"
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang also calls this at the end of each update of the weights."""
        if self._format.recipe == "mxfp4":
            self._check_is_loaded(layer)
        if scales := self._row_scales(layer):
            for name, scale in zip(_PROJECTIONS, scales, strict=True):
                _keep_row_scale(layer, name, scale)

    def _weight(self, layer: Any, projection: str) -> QuantizedTensor:
        row_scale = getattr(layer, f"{projection}_row_scale", None)
        if row_scale is None:
            return self._stored(layer, projection)
        return QuantizedTensor(self._format.data(layer, projection), row_scale, "rowwise")

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        up, down = (self._weight(layer, name) for name in _PROJECTIONS)
        # The MXFP4 method makes biases of zeros for a model that has none.
        bias_up, bias_down = (
            getattr(layer, f"{name}_weight_bias", None) if layer.with_bias else None for name in _PROJECTIONS
        )
        return self.runner.run(dispatch_output, Experts(up, down, bias_up, bias_down, self._activation))
