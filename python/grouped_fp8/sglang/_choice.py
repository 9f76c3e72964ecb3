"""Whether an expert layer is ours or stays with SGLang's own backend, and the log line that says so."""

import logging
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import msgspec
import sglang
import torch
from sglang.srt.layers.moe import utils
from sglang.srt.runtime_context import get_lora, get_model, get_parallel

from .._engines.ledger import Ledger
from .._engines.limits import device_fault, size_fault
from ._activations import activation_of
from ._formats import format_of
from ._method import GroupedFp8MoEMethod
from ._name import FLAG, RELEASES

_logger = logging.getLogger("grouped_fp8.sglang")


@cache
def _ledger() -> Ledger:
    """A process holds one rank of one engine, with its draft model."""
    if warning := RELEASES.warning(sglang.__version__):
        _logger.warning(warning)
    return Ledger(FLAG, "SGLang")


def own_backend() -> AbstractContextManager[Any]:
    """Lets SGLang build a layer as it would with no backend named."""
    changes = {"runner_backend": utils.MoeRunnerBackend.AUTO, "runner_backend_explicit": False}
    return get_model().override(moe_backends=msgspec.structs.replace(utils.current_moe_backends(), **changes))


def _setting_fault(layer: Any) -> str | None:
    config, all_to_all = layer.moe_runner_config, utils.get_moe_a2a_backend()
    if not all_to_all.is_none():
        return f"--moe-a2a-backend must be 'none', got {all_to_all.value!r}"
    if get_lora().enable_lora or get_lora().lora_paths:
        return "LoRA is not served"
    if config.no_combine or config.no_combine_rows:
        return "the model adds up its picks itself"
    if torch.version.hip:
        return "SGLang's layouts for ROCm are not served"
    # The loaders follow the runner, and only Triton's takes the weights as the checkpoint has them.
    if layer.runner_backend is None or not layer.runner_backend.is_triton():
        return "SGLang lays these weights out for a kernel of its own"
    return None


def _our_method(layer: Any) -> GroupedFp8MoEMethod:
    """Raises ValueError with the reason if we cannot serve the layer."""
    format = format_of(layer)
    down = format.data(layer, "w2")
    experts, hidden, inner = down.shape
    sizes = experts, hidden, inner * (2 if format.recipe == "mxfp4" else 1)
    if fault := _setting_fault(layer) or device_fault(down.device) or size_fault(*sizes, format.is_mx):
        raise ValueError(fault)
    return GroupedFp8MoEMethod(layer, format, activation_of(layer.moe_runner_config))


def choose_method(layer: Any) -> None:
    """Takes over a `FusedMoE` that SGLang has just built, if we can serve it. Its weights are not loaded yet."""
    ledger, name = _ledger(), layer.layer_name or f"layer {layer.layer_id}"
    try:
        method = _our_method(layer)
    except ValueError as refusal:
        ledger.note(name, str(refusal))
        ledger.report_on_load(layer.quant_method, _logger.warning, get_parallel().pp_size == 1)
        return
    ledger.note(name, None)
    layer.weight_load_method, layer.quant_method = layer.quant_method, method  # the loaders still follow SGLang's
    layer.runner = method.runner
    layer.runner_backend = layer.moe_runner_config.runner_backend = method.runner.runner_backend
