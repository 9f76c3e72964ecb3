"""Whether an expert layer is ours or goes to vLLM's own backend, and the log line that says so."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import vllm
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from .._engines import BACKEND
from .._engines.ledger import Ledger
from .._engines.limits import block_fault
from ._experts import Experts
from ._half_blocks import GroupedFp8HalfBlockExperts, has_half_blocks
from ._mx import mx_method, mx_recipe
from ._offer import FLAG, RELEASES, offering

Build = Callable[[], Any]  # makes vLLM's own quantization method, for the backend that the layer's config names

_logger = init_logger("vllm.plugins.grouped_fp8")  # under vLLM's name, so that its handlers print it
_ledgers: dict[int, Ledger] = {}


def _ledger(engine: Any) -> Ledger:
    """One for each engine. A draft model has a config of its own, but shares the model's table of layers."""
    key = id(engine.compilation_config.static_forward_context)
    if key not in _ledgers:
        _ledgers[key] = Ledger(FLAG, "vLLM")
        weakref.finalize(engine.compilation_config, _ledgers.pop, key)
    return _ledgers[key]


def _asks_for_power_of_two_scales(engine: Any) -> bool:
    model = getattr(engine.model_config, "hf_config", None)
    configs = (model, getattr(model, "text_config", None))
    formats = [(getattr(config, "quantization_config", None) or {}).get("scale_fmt") for config in configs]
    return "ue8m0" in formats and envs.VLLM_USE_DEEP_GEMM_E8M0


def _fp8_method(engine: Any, probe: Any, build: Build) -> Any:
    """vLLM's own FP8 method, which runs our experts. Raises ValueError with the reason if it cannot."""
    if not hasattr(probe, "fp8_backend"):
        raise ValueError(f"the weights must be FP8, MXFP8 or MXFP4, got those of {type(probe).__name__}")
    block = getattr(probe, "weight_block_size", None)
    if fault := block_fault(block):
        raise ValueError(fault)
    if block and _asks_for_power_of_two_scales(engine):
        raise ValueError(
            "scale_fmt 'ue8m0' asks for activation scales that are powers of two; VLLM_USE_DEEP_GEMM_E8M0=0 accepts "
            "float32 ones"
        )
    with offering(GroupedFp8HalfBlockExperts) if has_half_blocks(probe) else nullcontext():
        method = build()
    if not issubclass(method.experts_cls or object, Experts):
        raise ValueError(f"{type(method).__name__} chooses its own kernels")
    return method


def _our_method(engine: Any, layer: Any, build: Build) -> Any:
    config = layer.moe_config
    config.moe_backend = "auto"
    with offering(None), skip_checkpoint_backend_selection():
        probe = build()  # it knows the checkpoint's format, and has chosen no kernel
    config.moe_backend = BACKEND
    if config.is_lora_enabled:  # 0.35 says so of every layer, even those that it gives no adapters
        config.is_lora_enabled = is_in_target_modules(layer.layer_name, engine.lora_config.target_modules)
    return mx_method(layer, probe) if mx_recipe(probe) else _fp8_method(engine, probe, build)


def choose_method(layer: Any, build: Build) -> Any:
    """The quantization method for a `RoutedExperts` whose config names our backend."""
    if warning := RELEASES.warning(vllm.__version__):
        _logger.warning_once(warning)
    engine, settings = get_current_vllm_config(), dict(vars(layer.moe_config))
    ledger = _ledger(engine)
    try:
        method = _our_method(engine, layer, build)
    except ValueError as refusal:  # as vLLM's oracles raise it too
        ledger.note(layer.layer_name, str(refusal))
    else:
        ledger.note(layer.layer_name, None)
        return method
    vars(layer.moe_config).update(settings, moe_backend="auto")  # which undoes any padding that was meant for us
    with offering(None):
        method = build()
    ledger.report_on_load(method, _logger.warning, engine.parallel_config.pipeline_parallel_size == 1)
    return method
