"""`accumulate=True`: adding a weight's gradient into its running total, with no step of autograd in between.

The call runs on an alias of the weight, which names the total, so wgrad can add there. The alias's own backward adds
whatever reached it by another way, and still wakes the hooks by which DDP and Megatron reduce gradients.
"""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.graph import Node

from .._ops.autograd import is_recorded, is_transformed
from .operands import Operand

_MAIN_GRAD_DTYPES = (torch.float32, torch.bfloat16)


def _main_grad(weight: Tensor) -> Any:
    return getattr(weight, "main_grad", None)


def _is_megatrons(weight: Tensor) -> bool:
    """Megatron's wrapper gives each parameter this flag, and a hook that moves `grad` into `main_grad`."""
    return hasattr(weight, "grad_added_to_main_grad")


class Total:
    """The running gradient of one leaf. It is looked up in backward, since a trainer may replace it until then."""

    leaf_node: Node  # which accumulates into the weight

    def __init__(self, label: str, weight: Tensor) -> None:
        self.label, self.weight = label, weight

    def tensor(self) -> Tensor | None:
        """None if this backward pass must hand the gradient to autograd."""
        weight = self.weight
        if not self._is_accumulating():
            return None
        if (main_grad := _main_grad(weight)) is not None:
            _check_main_grad(self.label, weight, main_grad)
            return main_grad
        # Autograd keeps a first gradient without a copy. And a hook on the weight must see each gradient by itself.
        return None if weight.grad is None or weight.grad.is_sparse or weight._backward_hooks else weight.grad

    def _is_accumulating(self) -> bool:
        """It is not under `autograd.grad`, or if `backward(inputs=...)` leaves the weight out."""
        try:
            return torch._C._will_engine_execute_node(self.leaf_node)
        except RuntimeError:  # torch's answer for a leaf whose gradient `autograd.grad` is to return
            return False

    def receipt(self) -> Tensor | None:
        """What autograd gets for a gradient that has been added.

        Megatron's hook needs a `grad`, and adds it to `main_grad`. A sparse zero costs that no pass over memory, and
        unlike the flag `grad_added_to_main_grad`, it does not make the hook drop what other uses of the weight add.
        """
        weight = self.weight
        if _main_grad(weight) is None or _is_megatrons(weight):
            return torch.empty(weight.shape, dtype=weight.dtype, device=weight.device, layout=torch.sparse_coo)
        torch.autograd.Variable._execution_engine.queue_callback(self._check_it_was_not_gathered)
        return None

    def _check_it_was_not_gathered(self) -> None:
        """FSDP2 leaves no mark on a gathered weight, but has freed it by the end of backward."""
        if self.weight.untyped_storage().size() == 0:
            raise RuntimeError(_never_reduced(self.label, "FSDP"))


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: Total) -> Tensor:
        ctx.total = total
        ctx.set_materialize_grads(False)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if (tensor := ctx.total.tensor()) is None:
            return grad, None
        if grad is not None:
            tensor.add_(grad)
        return ctx.total.receipt(), None


class _CompiledAlias(torch.autograd.Function):
    """A compiled backward is fixed when it is traced, so it adds to the `main_grad` that forward saw."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, main_grad: Tensor) -> Tensor:
        ctx.main_grad = main_grad  # not save_for_backward, since other backward passes may write it first
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.main_grad.add_(grad)
        return None, None


def _never_reduced(label: str, wrapper: str) -> str:
    return (
        f"{label} has a main_grad, which {wrapper} would never reduce, since it reads grad; delete the attribute, or "
        "pass accumulate=False"
    )


def _check_main_grad(label: str, weight: Tensor, main_grad: object) -> None:
    if not isinstance(main_grad, Tensor):
        raise TypeError(f"{label}.main_grad must be a Tensor or None, got {type(main_grad).__name__}")
    if main_grad.dtype not in _MAIN_GRAD_DTYPES:
        raise TypeError(
            f"{label}.main_grad must be float32 or bfloat16, got {main_grad.dtype}; convert it, or pass "
            "accumulate=False"
        )
    if main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"{label}.main_grad must have the weight's shape and device, {list(weight.shape)} on {weight.device}, got "
            f"{list(main_grad.shape)} on {main_grad.device}"
        )
    if not torch.compiler.is_compiling() and weight._backward_hooks:
        raise RuntimeError(
            f"{label} has a hook from register_hook, which would never see what is added to main_grad; remove the "
            "hook, or pass accumulate=False"
        )


def _check_who_reduces(label: str, weight: Tensor) -> None:
    """For a `main_grad` that is not Megatron's."""
    if torch.compiler.is_compiling():
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            raise RuntimeError(
                f"{label} has a main_grad that is not Megatron's, and compiled code on several ranks cannot tell "
                "whether DDP or FSDP would skip it; leave this call out of torch.compile, or pass accumulate=False"
            )
        return
    wrapper: Any = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if wrapper is not None and any(weight is each for each in wrapper._module_parameters):
        raise RuntimeError(_never_reduced(label, "DistributedDataParallel"))


def check_accumulate(function: str, accumulate: object) -> None:
    if not isinstance(accumulate, bool):
        raise TypeError(f"{function}: accumulate must be True or False, got {accumulate!r}")
    if is_transformed():
        raise ValueError(
            f"{function}: accumulate=True does not support torch.func or forward-mode autograd, which return their "
            "gradients; pass accumulate=False"
        )


def accumulating(function: str, name: str, weight: Operand) -> Operand:
    """What the call must use in the weight's place."""
    if not isinstance(weight, Tensor) or not weight.requires_grad:
        return weight
    label, main_grad = f"{function}: with accumulate=True, {name}", _main_grad(weight)
    if main_grad is not None and not _is_megatrons(weight):
        _check_who_reduces(label, weight)  # even with no autograd, since reentrant checkpointing repeats the call later
    if not is_recorded(weight):
        return weight
    if not weight.is_leaf:
        raise ValueError(
            f"{label} must be a leaf, got a tensor that was computed from another, as by a cast or a view; pass the "
            "parameter itself, or accumulate=False"
        )
    if hasattr(weight, "get_main_grad"):
        raise RuntimeError(f"{label} must not be Megatron-FSDP's, whose main_grad is no total; pass accumulate=False")
    if main_grad is not None:
        _check_main_grad(label, weight, main_grad)

    if torch.compiler.is_compiling():
        if main_grad is None or _is_megatrons(weight):  # then autograd or Megatron's hook adds the gradient
            return weight
        return _CompiledAlias.apply(weight, main_grad)
    total = Total(label, weight)
    alias = _Alias.apply(weight, total)
    total.leaf_node = alias.grad_fn.next_functions[0][0]
    return with_total(alias, total)


def with_total(weight: Tensor, total: Total) -> Tensor:
    weight._gradient_total = total  # type: ignore[attr-defined]
    return weight


def total_of(weight: object) -> Total | None:
    return getattr(weight, "_gradient_total", None)
