"""The attributes that a layer's gate read when it was probed, so that a later change to them is noticed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

Values = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class GateSettings:
    values: Values
    function: type  # of `act_fn`, where that is a module
    function_values: Values
    is_borrowed: bool  # the gate is that of the family's own module, which transformers replaced with this one

    def hold_for(self, experts: Any) -> bool:
        """Cheap enough for every call. torch.compile guards on what it reads."""
        function = experts._modules.get("act_fn")
        if type(function) is not self.function:
            return False
        for name, value in self.values:
            if getattr(experts, name, None) != value:
                return False
        for name, value in self.function_values:  # noqa: SIM110 (a generator takes twice as long)
            if getattr(function, name, None) != value:
                return False
        return True


def _numbers(owner: Any, names: Iterable[str]) -> Values:
    values = ((name, getattr(owner, name)) for name in names if hasattr(owner, name) and name != "training")
    return tuple((name, value) for name, value in values if value is None or isinstance(value, int | float | str))


def gate_settings(experts: Any, is_borrowed: bool = False) -> GateSettings:
    code = getattr(getattr(type(experts), "_apply_gate", None), "__code__", None)
    names = {*getattr(code, "co_names", ()), *(name for name in vars(experts) if "limit" in name or "alpha" in name)}
    values, function = _numbers(experts, sorted(names)), getattr(experts, "act_fn", None)
    if not isinstance(function, nn.Module):
        return GateSettings(
            values if function is None else (*values, ("act_fn", function)), type(None), (), is_borrowed
        )
    public = [name for name in vars(function) if not name.startswith("_") and name != "inplace"]
    return GateSettings(values, type(function), _numbers(function, public), is_borrowed)
