"""The names that pickled models hold: today's, which no move of a file changes, and those that releases wrote."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from . import (
    _formats,
    _forward,
    _frozen,
    _generation,
    _hooks,
    _internals,
    _layers,
    _probe,
    _quantizer,
    _save,
    _settings,
)


def _llama4_forward(block: Any, hidden_states: Any) -> Any:
    """0.1.0 replaced the block's forward alone."""
    if "forward" not in vars(block.experts):
        block.experts.forward = partial(_forward.experts_forward, block.experts)
    return _forward.llama4_forward(block, hidden_states)


_STABLE: list[Any] = [_forward.dense_forward, _forward.experts_forward, _forward.llama4_forward, _probe.own_gate]
_STABLE += [_frozen.new_frozen, _layers.Enabled, _layers.Storage, _settings.GateSettings, _save.Origin, _llama4_forward]
_STABLE += [_generation.before_step, _generation.after_step, _hooks.before_loading, _hooks.Writer, _internals.Unused]
_STABLE += [_quantizer.GroupedFp8Config, _quantizer.Quantizer, _formats.Format]
_NAMES = {each.__name__: each for each in _STABLE}
for _each in _STABLE:
    _each.__module__ = __package__

# 0.1.0's were in the package itself, and 0.2.0's in its files. That one also kept its spent loader.
_NAMES |= {"_dense_forward": _forward.dense_forward, "_experts_forward": _forward.experts_forward}
_MOVED: dict[str, dict[str, Any]] = {
    "_frozen": {"_new_frozen": _frozen.new_frozen},
    "_quantizer": {"Config": _quantizer.GroupedFp8Config, "Writer": _hooks.Writer, "_Unused": _internals.Unused},
    "_checkpoint": {"Files": SimpleNamespace},
}
for _file, _names in _MOVED.items():
    vars(import_module(f".{_file}", __package__)).update(_names)


def pickled(name: str) -> Any:
    """The package's `__getattr__`."""
    if name in ("Linear", "OftLinear", "ParamWrapper"):  # which need peft
        return getattr(import_module("._lora", __package__), name)
    if name not in _NAMES:
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
    return _NAMES[name]
