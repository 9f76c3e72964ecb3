"""The class of a module's quantized weight, which refuses the writes that would ignore its scales."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_VIEWS = {"__getitem__", "as_strided", "chunk", "detach", "flatten", "movedim", "narrow", "permute", "reshape"}
_VIEWS |= {"select", "split", "squeeze", "swapaxes", "t", "transpose", "unbind", "unflatten", "unsqueeze", "view"}
# In-place methods that change no value, or take only stored values, or give zeros, which are right under any scale.
_HARMLESS = {"detach_", "index_copy_", "index_put_", "requires_grad_", "set_", "share_memory_", "zero_"}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


def _refusal(weight: Tensor, action: str) -> RuntimeError:
    return RuntimeError(
        f"grouped_fp8: a frozen weight holds quantized {weight.dtype} data, so {action} would ignore its scales; pass "
        "the new weight to load_state_dict, which quantizes it"
    )


def check_written(weight: Tensor, value: Any, action: str) -> None:
    """Data of the weight's own dtype is taken as quantized already, as a loader's is."""
    if isinstance(value, Tensor):
        if value.dtype != weight.dtype:
            raise _refusal(weight, f"{action} a {value.dtype} tensor")
    elif value != 0:
        raise _refusal(weight, f"{action} {value!r}")


class _PassesForTensor(torch._C._TensorMeta):
    """torch.compile refuses a subclass that has no `__torch_dispatch__`, by testing `type(x) in (Tensor, ...)`."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is Tensor and cls is FrozenWeight)

    __hash__ = type.__hash__


class FrozenWeight(Tensor, metaclass=_PassesForTensor):
    """A parameter or buffer of quantized data, or a view of one. Pickles and other copies are ordinary tensors.

    It overrides Python methods alone. Any subclass's shape and dtype are slower to read, so calls use `unguarded`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _alias: tuple[int, Tensor] | None = None  # an address, and an ordinary tensor over it

    def __new__(cls, data: Tensor, requires_grad: bool = False, **attributes: Any) -> Any:
        """accelerate rebuilds a parameter by calling its class."""
        parameter = nn.Parameter(torch.detach(data), requires_grad)
        vars(parameter).update(attributes)
        return guard(parameter)

    def copy_(self, other: Any, non_blocking: bool = False) -> Tensor:
        check_written(self, other, "copy_ of")
        return super().copy_(other, non_blocking)

    def fill_(self, value: Any) -> Tensor:
        check_written(self, value, "fill_ with")
        return super().fill_(value)

    def __setitem__(self, index: Any, value: Any) -> None:
        check_written(self, value, "assigning")
        super().__setitem__(index, value)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        check_written(self, value, "setting its data to")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        guard(self)

    @property
    def mT(self) -> Tensor:  # type: ignore[override]
        return self.transpose(-2, -1)

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.permute(*range(self.ndim - 1, -1, -1))

    def _ordinary(self) -> Tensor:
        tensor = torch.detach(self)
        tensor = nn.Parameter(tensor, self.requires_grad) if isinstance(self, nn.Parameter) else tensor
        vars(tensor).update({name: value for name, value in vars(self).items() if name not in ("_is_param", "_alias")})
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._ordinary(), memo)


def guard(tensor: Any) -> Any:
    """Makes this very object a `FrozenWeight`. A tensor of another class, such as a DTensor, stays as it is."""
    if type(tensor) is nn.Parameter:
        vars(tensor)["_is_param"] = True  # how torch knows a parameter of another class
    if type(tensor) in (Tensor, nn.Parameter):
        tensor.__class__ = FrozenWeight
    if type(tensor) is FrozenWeight:
        tensor._alias = tensor.data_ptr(), torch.detach(tensor)
    return tensor


def unguarded(weight: Tensor) -> Tensor:
    """The same memory, for a forward call to read."""
    if type(weight) is not FrozenWeight or torch.compiler.is_compiling():
        return weight
    alias = weight._alias
    return alias[1] if alias is not None and alias[0] == weight.data_ptr() else weight


def unguard(parameter: Any) -> None:
    """Undoes `guard`, for a parameter."""
    if type(parameter) is FrozenWeight:
        del parameter._is_param, parameter._alias
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]


def _guarding_views(name: str) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    def call(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return result
        for view in result if isinstance(result, tuple) else (result,):
            # Whoever views it as a dtype means to handle the bits.
            if type(view) is Tensor and not (name == "view" and args and isinstance(args[0], torch.dtype)):
                view.__class__ = FrozenWeight
        return result

    return call


def _refusing(name: str) -> Callable[..., Tensor]:
    def call(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        raise _refusal(self, name)

    return call


def _override_methods() -> None:
    in_place = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
    for name in (in_place | {f"__i{each}__" for each in _OPERATORS}) - _HARMLESS - vars(FrozenWeight).keys():
        setattr(FrozenWeight, name, _refusing(name))
    for name in _VIEWS:
        setattr(FrozenWeight, name, _guarding_views(name))


_override_methods()
