"""Giving a run of operators a gradient. The operators have none themselves, which keeps inference's host time low.

Under autograd, torch.func and torch.export, a derivative is either right or an error. It is never silently zero.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .definition import LIBRARY

Tensors = Sequence[Any]  # each a Tensor or None


class Step(Protocol):
    """A differentiable function of tensors. `wanted` says which inputs need a gradient."""

    @property
    def name(self) -> str:
        """The public function that errors name."""

    def forward(self, inputs: Tensors, wanted: Sequence[bool]) -> tuple[Tensor, Tensors]:
        """The result, and what to save for backward."""

    def backward(self, grad: Tensor, saved: list[Any], wanted: Sequence[bool]) -> Tensors:
        """The gradients of the first inputs. The others have none. It may empty `saved`, to free memory early."""


def is_transformed() -> bool:
    """Under torch.func or forward-mode autograd, where `requires_grad` does not tell what is differentiated."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


# torch 2.11 compiles torch.compiler.is_exporting() as always true, so its flag is read. Newer torch has no such flag.
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def _is_exporting() -> bool:
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def _requires_grad(values: Sequence[object]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def is_recorded(*values: object) -> bool:
    """Whether a call on these values must go through `record`."""
    return not _is_exporting() if _requires_grad(values) else is_transformed()


def record(step: Step, *inputs: Tensor | None) -> Tensor:
    return (_TransformedStep if is_transformed() else _RecordedStep).apply(step, *inputs)


def _no_second_derivative(step: Step) -> str:
    return f"{step.name}: has no second derivative, so create_graph=True is not supported"


def _padded(gradients: Tensors, wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """One for each of `apply`'s arguments."""
    return None, *gradients, *[None] * (len(wanted) - len(gradients))


class _RecordedStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *inputs: Tensor | None) -> Tensor:
        ctx.step, ctx.wanted = step, ctx.needs_input_grad[1:]
        result, saved = step.forward(inputs, ctx.wanted)
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(_no_second_derivative(ctx.step))
        saved = list(ctx.saved_tensors)
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        return _padded(ctx.step.backward(grad, saved, ctx.wanted), ctx.wanted)


class _TransformedStep(torch.autograd.Function):
    """torch.func lets a function save only its inputs and results, so backward repeats forward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step: Step, *inputs: Tensor | None) -> Tensor:
        return step.forward(inputs, [False] * len(inputs))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.step = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        with torch.no_grad():
            gradients = ctx.step.backward(grad, list(ctx.step.forward(inputs, wanted)[1]), wanted)
        # torch.func always asks for a graph, so the refusal waits until something differentiates that.
        message = _no_second_derivative(ctx.step)
        return _padded([g if g is None else _Refusal.apply(g, message, grad, *inputs) for g in gradients], wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        raise NotImplementedError(
            f"{ctx.step.name}: has no forward-mode derivative (jvp, jacfwd); use torch.func.vjp or jacrev"
        )


class _Refusal(torch.autograd.Function):
    """Passes a result on as depending on `inputs`, and raises if that dependence is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, message: str, *inputs: Tensor | None) -> Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(ctx.message)


def _refuse_backward(result: Tensor, function: str, inputs: list[Tensor]) -> Tensor:
    if not is_recorded(*inputs):
        return result
    message = f"{function}: has no gradient inside an exported program; train the module itself, or torch.compile it"
    return _Refusal.apply(result, message, *inputs)


LIBRARY.define("_refuse_backward(Tensor(a) result, str function, Tensor[] inputs) -> Tensor(a)")
LIBRARY.impl("_refuse_backward", _refuse_backward, "CompositeImplicitAutograd")


def guard_export(function: str, result: Tensor, *inputs: object) -> Tensor:
    """torch.export keeps operators and drops gradient rules. This leaves an operator whose backward raises."""
    if not _is_exporting():
        return result
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    return torch.ops.grouped_fp8._refuse_backward.default(result, function, tensors)


def check_out_is_not_recorded(function: str, *values: object) -> None:
    if _requires_grad(values) or is_transformed():
        raise ValueError(
            f"{function}: out= does not support autograd, but an argument requires grad; use torch.no_grad()"
        )


def written(out: Tensor) -> Tensor:
    """Tells autograd that an operator wrote `out`, so that a graph which saved it earlier notices."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out
