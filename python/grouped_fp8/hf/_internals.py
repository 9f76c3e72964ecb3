"""Every touch of another library's internals, for what it has no hook. Each raises if that library has changed."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, modeling_utils
from transformers.core_model_loading import ConversionOps, WeightConverter, revert_weight_conversion

METHOD = "grouped_fp8"
_SAVING_ARGUMENTS = {"self", "state_dict", "save_original_format", "distributed_checkpoint", "kwargs"}


def changed(what: str) -> RuntimeError:
    return RuntimeError(f"grouped_fp8.hf: {what}; upgrade grouped-fp8, or install the versions that its manual names")


def saving() -> dict[str, Any] | None:
    """The arguments of the `save_pretrained` that is running. transformers hands them to no hook."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if frame.f_code.co_name == "save_pretrained" and frame.f_globals is vars(modeling_utils):
            if not frame.f_locals.keys() >= _SAVING_ARGUMENTS:
                raise changed("transformers' save_pretrained takes other arguments than it did")
            return dict(frame.f_locals)
    return None


def forward_slot(module: nn.Module) -> tuple[Any, str]:
    """Where the module's own forward is called from. accelerate and tensor parallelism wrap the one they found."""
    owner, name = module, "_old_forward" if "_old_forward" in vars(module) else "forward"
    while getattr(wrapper := getattr(owner, name), "__name__", None) == "tp_forward":
        if "original_forward" not in (names := wrapper.__code__.co_freevars):
            raise changed("transformers' tensor parallelism wraps a module in a new way")
        owner, name = wrapper.__closure__[names.index("original_forward")], "cell_contents"
    return owner, name


class Unused(ConversionOps):
    """A converter must list an operation, although ours do their work themselves."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return input_dict


class Reader(WeightConverter):
    """Claims keys from transformers' loader. For an operation it would cast their tensors, and shard scales wrongly."""

    def __init__(self, targets: dict[str, str], read: Callable[[str], dict[str, Tensor]]) -> None:
        super().__init__(METHOD, METHOD, [Unused()], force_cpu=True)  # the loader then moves what we return
        self.targets, self.read = targets, read

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reader":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.targets[source_key], METHOD) if source_key in self.targets else (source_key, None)

    def add_tensor(self, *args: Any) -> None:
        pass

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        return self.read(layer_name)


class Writing(WeightConverter):
    """Claims every key of a state that transformers reverts, so that a weight and its scale are seen together."""

    def __init__(self, write: Callable[[Any, dict[str, Tensor]], dict[str, Tensor]]) -> None:
        super().__init__(METHOD, METHOD, [Unused()])
        self.write = write
        self.state: dict[str, Tensor] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Writing":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str]:
        return METHOD, METHOD

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, tensor: Tensor) -> None:
        self.state[source_key] = tensor

    def convert(self, layer_name: str, model: Any, **kwargs: Any) -> dict[str, Tensor]:
        return self.write(model, self.state)


def swap_conversions(model: PreTrainedModel, conversions: list[Any] | None) -> Any:
    """Sets those that saving reverts, and returns the old ones."""
    before, model._weight_conversions = getattr(model, "_weight_conversions", None), conversions
    return before


def revert(model: PreTrainedModel, conversions: list[Any], state: dict[str, Tensor]) -> dict[str, Tensor]:
    before = swap_conversions(model, conversions)
    try:
        return revert_weight_conversion(model, state)
    finally:
        swap_conversions(model, before)


def accept_quantized_checkpoints(kind: type[Any]) -> None:
    """transformers refuses a checkpoint's own settings beside any other config, before it calls a hook."""
    choose = modeling_utils.get_hf_quantizer

    @wraps(choose)
    def get_hf_quantizer(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(quantization_config, kind):
            quantization_config = quantization_config.taking_over(config)
        return choose(config, quantization_config, *args, **kwargs)

    modeling_utils.get_hf_quantizer = get_hf_quantizer


class _IntegersTakeNoGradient(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_refused = function is Tensor.requires_grad_ and not args[0].is_floating_point()
        return args[0] if is_refused else function(*args, **kwargs or {})


@cache
def teach_fsdp(is_frozen: Callable[[nn.Module, str], bool]) -> None:
    """FSDP2 asks a gradient of every new shard, and casts all to `param_dtype`. This spares our parameters alone.

    If torch moves these steps, it raises itself on uint8, and our forward raises on a cast that rounded a scale.
    """
    if not torch.distributed.is_available():
        return
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    def in_bytes(shard: Callable[[], None], parameter: Any) -> None:
        with _IntegersTakeNoGradient():
            shard()

    def uncast(choose_dtypes: Callable[[], None], parameter: Any) -> None:
        choose_dtypes()
        parameter.param_dtype = None

    def around(stock: Any, ours: Any) -> Any:
        @wraps(stock)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            info, call = getattr(self, "_module_info", None), partial(stock, self, *args, **kwargs)
            return ours(call, self) if info is not None and is_frozen(info.module, info.param_name) else call()

        return step

    for name, ours in (("_init_sharded_param", in_bytes), ("init_dtype_attrs", uncast)):
        if hasattr(FSDPParam, name):
            setattr(FSDPParam, name, around(getattr(FSDPParam, name), ours))
