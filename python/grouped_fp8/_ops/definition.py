"""Defining an operator from its schema, its portable kernel and its fake kernel.

The CUDA library registers its own kernels on top. On a GPU that it has none for, it hands each call to the
operator's `_portable_` twin. The GEMMs' twins run in Triton where they can.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import SAC_IGNORED_OPS

from .._backends.portable.common import as_kernel
from .._backends.triton.operators import preferring_triton

Kernel = Callable[..., Any]

LIBRARY = torch.library.Library("grouped_fp8", "DEF")


def _refusing_mixed_meta(name: str, fake: Kernel) -> Kernel:
    """One meta operand sends a call to the fake kernel, whose result on a real device would be unwritten memory."""

    def checked(*args: Any) -> Any:
        is_meta = [argument.is_meta for argument in args if isinstance(argument, Tensor)]
        if any(is_meta) and not all(is_meta):
            schema = getattr(torch.ops.grouped_fp8, name).default._schema
            empty = [
                parameter.name
                for parameter, argument in zip(schema.arguments, args, strict=False)
                if isinstance(argument, Tensor) and argument.is_meta
            ]
            raise ValueError(
                f"{name}: tensors must share one device, got {', '.join(empty)} on the meta device beside real "
                "ones; load offloaded weights first"
            )
        return fake(*args)

    return checked


def _loop_under_vmap(name: str) -> None:
    """Torch's own loop would do, but on a GPU it cannot stack e8m0 scales."""
    operator = getattr(torch.ops.grouped_fp8, name).default

    def stack(parts: Sequence[Tensor]) -> Tensor:
        if parts[0].dtype != torch.float8_e8m0fnu:
            return torch.stack(list(parts))
        return torch.stack([part.view(torch.uint8) for part in parts]).view(torch.float8_e8m0fnu)

    def loop(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        if info.batch_size == 0:
            raise ValueError(f"{name}: vmap needs a batch of at least one, got none")
        results = [
            operator(*(arg if dim is None else arg.select(dim, index) for arg, dim in zip(args, dims, strict=True)))
            for index in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return stack(results), 0
        return tuple(map(stack, zip(*results, strict=True))), (0,) * len(results[0])

    torch.library.register_vmap(f"grouped_fp8::{name}", loop, lib=LIBRARY)


def declare(schema: str, differentiable: bool = False) -> str:
    """An operator that has no kernel yet. Returns its name."""
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    if not differentiable:
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator = getattr(torch.ops.grouped_fp8, name).default
    if operator._schema.is_mutable:
        SAC_IGNORED_OPS.add(operator)  # selective checkpointing would save its result, None, and then skip the write
    else:
        _loop_under_vmap(name)
    return name


def _register_fake(name: str, fake: Kernel) -> None:
    torch.library.register_fake(f"grouped_fp8::{name}", _refusing_mixed_meta(name, fake), lib=LIBRARY)


def _register_with_twin(name: str, kernel: Kernel) -> None:
    """The twin's strings arrive as lists of bytes; csrc/bindings/boxing.h says why. No other argument is a list."""

    def decoded(argument: Any) -> Any:
        return bytes(argument).decode() if isinstance(argument, list) else argument

    def twin(*args: Any, **kwargs: Any) -> Any:
        return kernel(*map(decoded, args), **{key: decoded(value) for key, value in kwargs.items()})

    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(f"_portable_{name}", twin, "CompositeExplicitAutograd")
    LIBRARY.impl(f"_portable_{name}", torch.library.fallthrough_kernel, "Autograd")


def define(schema: str, portable: Kernel | None = None, differentiable: bool = False) -> Callable[[Kernel], None]:
    """Decorates the fake kernel of an operator that the CUDA library has.

    One that fuses other operators has no portable kernel of its own: `implement_in_steps` gives it those.
    """

    def register(fake: Kernel) -> None:
        name = declare(schema, differentiable)
        LIBRARY.define("_portable_" + re.sub(r"\bstr\b", "int[]", schema))
        _register_fake(name, fake)
        if portable is not None:
            _register_with_twin(name, preferring_triton(name, portable))

    return register


def implement_in_steps(name: str, steps: Kernel) -> None:
    """`steps` only calls other operators, each of which chooses its own backend."""
    _register_with_twin(name, as_kernel(steps, is_slow=False))


def implement_in_python(name: str, function: Kernel) -> None:
    """For an operator that only keeps the compiler from taking `function` apart. That is its own fake kernel."""
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    _register_fake(name, function)


def define_in_python(schema: str, function: Kernel) -> None:
    implement_in_python(declare(schema), function)
