"""Giving a run of operators a gradient. The operators have none themselves, which keeps inference's host time low.

Under autograd, torch.func and torch.export, a derivative is either right or an error. It is never silently zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node

from .._records import Outline, flatten
from .definition import LIBRARY

NeedsGrad = Callable[[object], bool]


class Backward(Protocol):
    """A record of what a forward pass saved."""

    def backward(self, grad: Tensor) -> object:
        """Each gradient, under the name of its input. It may drop what it has used, to free memory early."""


class Splittable(Backward, Protocol):
    def split(self, grad: Tensor) -> tuple[object, Backward]:
        """Every gradient but the weights', and a record whose `backward` gives those."""


class Differentiable(Protocol):
    """A record of a function's inputs."""

    @property
    def function(self) -> str:
        """The public function that errors name."""

    def forward(self, needs_grad: NeedsGrad) -> tuple[Tensor, Backward]: ...


def is_transformed() -> bool:
    """Under torch.func or forward-mode autograd, where `requires_grad` does not tell what is differentiated."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether anything traces, replays or transforms the operators that are called."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or is_transformed()


# torch 2.11 compiles torch.compiler.is_exporting() as always true, so its flag is read. Newer torch has no such flag.
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def _is_exporting() -> bool:
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def _requires_grad(values: Sequence[object]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if value is not None and isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def is_recorded(*values: object) -> bool:
    """Whether a call on these values must go through `record`."""
    return not _is_exporting() if _requires_grad(values) else is_transformed()


def record(inputs: Differentiable) -> Tensor:
    """Runs it as one step of autograd."""
    outline, tensors = flatten(inputs)
    return (_TransformedStep if is_transformed() else _RecordedStep).apply(inputs.function, outline, *tensors)


def _no_second_derivative(function: str) -> str:
    return f"{function}: has no second derivative, so create_graph=True is not supported"


class _RecordedStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: str, outline: Outline[Differentiable], *tensors: Tensor) -> Tensor:
        result, saved = outline.filled(tensors).forward(lambda value: isinstance(value, Tensor) and value.requires_grad)
        saved_outline, saved_tensors = flatten(saved)
        ctx.function, ctx.inputs, ctx.saved, ctx.put_off = function, outline, saved_outline, None
        ctx.save_for_backward(*saved_tensors)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(_no_second_derivative(ctx.function))
        is_eager = not torch.compiler.is_compiling()
        if is_eager and ctx.put_off is not None and (gradients := _second_pass(ctx, grad)) is not None:
            return None, None, *gradients
        saved = ctx.saved.filled(ctx.saved_tensors)
        if is_eager and not _graph_is_retained():
            ctx.maybe_clear_saved_tensors()
        elif is_eager and hasattr(saved, "split") and (gradients := _first_pass(ctx, saved, grad)) is not None:
            return None, None, *gradients
        return None, None, *ctx.inputs.counterparts(saved.backward(grad))


# A zero-bubble pipeline runs backward twice on one `grad`: for the inputs, retaining the graph, and later for the
# weights. The first pass leaves the weights' GEMMs to the second, so that each GEMM runs once.
_graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


class _PutOff(NamedTuple):
    grad: Tensor
    version: int
    delivered: list[bool]  # for each input, whether the first pass was asked for its gradient
    ready: list[Tensor | None]  # the gradients that it made unasked, such as a bias's
    rest: Backward


def _is_asked_for(node: Node | None) -> bool:
    """Whether the running backward pass uses the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch's answer for a leaf whose gradient `autograd.grad` is to return
        return True


def _with_the_rest(ctx: Any, ready: list[Tensor | None], rest: Backward, grad: Tensor) -> list[Tensor | None]:
    others = ctx.inputs.counterparts(rest.backward(grad))
    return [other if own is None else own for own, other in zip(ready, others, strict=True)]


def _first_pass(ctx: Any, saved: Splittable, grad: Tensor) -> list[Tensor | None] | None:
    """None if every gradient is asked for, or if `grad` could change unseen."""
    nodes = [node for node, _ in ctx.next_functions]
    asked = [_is_asked_for(node) for node in nodes]
    if asked == [node is not None for node in nodes] or grad.is_inference():
        return None
    found, rest = saved.split(grad)
    gradients = ctx.inputs.counterparts(found)
    if any(is_asked and each is None for is_asked, each in zip(asked, gradients, strict=True)):
        return _with_the_rest(ctx, gradients, rest, grad)
    ready = [None if is_asked else each for is_asked, each in zip(asked, gradients, strict=True)]
    ctx.put_off = _PutOff(grad, grad._version, asked, ready, rest)
    return gradients


def _second_pass(ctx: Any, grad: Tensor) -> list[Tensor | None] | None:
    """None if this pass does not continue the one before it."""
    put_off, ctx.put_off = ctx.put_off, None
    if grad is not put_off.grad or grad._version != put_off.version:
        return None
    if any(was and _is_asked_for(node) for was, (node, _) in zip(put_off.delivered, ctx.next_functions, strict=True)):
        return None
    return _with_the_rest(ctx, put_off.ready, put_off.rest, grad)


class _TransformedStep(torch.autograd.Function):
    """torch.func lets a function save only its inputs and results, so backward repeats forward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: str, outline: Outline[Differentiable], *tensors: Tensor) -> Tensor:
        return outline.filled(tensors).forward(lambda value: False)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function, ctx.inputs, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        wanted = [tensor for tensor, is_wanted in zip(tensors, ctx.needs_input_grad[2:], strict=True) if is_wanted]
        with torch.no_grad():
            _, saved = ctx.inputs.filled(tensors).forward(lambda value: any(value is each for each in wanted))
            gradients = ctx.inputs.counterparts(saved.backward(grad))
        # torch.func always asks for a graph, so the refusal waits until something differentiates that.
        message = _no_second_derivative(ctx.function)
        return None, None, *(g if g is None else _Refusal.apply(g, message, grad, *tensors) for g in gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        raise NotImplementedError(
            f"{ctx.function}: has no forward-mode derivative (jvp, jacfwd); use torch.func.vjp or jacrev"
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


def _alias_refusing_backward(result: Tensor, function: str, inputs: list[Tensor]) -> Tensor:
    """`run_decompositions()` traces through this, and can keep no operator that returns its own input."""
    if _is_exporting():
        return torch.ops.grouped_fp8._copy_refusing_backward.default(result, function, inputs)
    return _refuse_backward(result, function, inputs)


def _copy_refusing_backward(result: Tensor, function: str, inputs: list[Tensor]) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        copy = torch.ops.grouped_fp8._copy_refusing_backward.default(result, function, inputs)
    return _refuse_backward(copy, function, inputs)


LIBRARY.define("_refuse_backward(Tensor(a) result, str function, Tensor[] inputs) -> Tensor(a)")
LIBRARY.impl("_refuse_backward", _alias_refusing_backward, "CompositeImplicitAutograd")
LIBRARY.define("_copy_refusing_backward(Tensor result, str function, Tensor[] inputs) -> Tensor")
LIBRARY.impl("_copy_refusing_backward", lambda result, *_: result.clone(), "CompositeExplicitAutograd")
LIBRARY.impl("_copy_refusing_backward", _copy_refusing_backward, "Autograd")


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
