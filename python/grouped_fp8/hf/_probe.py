"""Finds what a module of experts computes by running it, so that a feature we do not know is never dropped."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import _disable_current_modes

from .. import Gate
from .._formats.gates import GateFunction, as_function
from ._layers import LLAMA4_EXPERTS, Activation, has_backends, is_transposed, projections

_NARROW = 16  # the probe's intermediate size
_MAGNITUDES = (0.1, 1.0, 4.0, 30.0, 1000.0)  # of its tokens; clamps and soft caps show only on large ones


def own_gate(experts: Any, hidden: Tensor) -> Tensor:
    if not getattr(experts, "has_gate", True):
        return experts.act_fn(hidden)
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(hidden)
    gate, up = hidden.chunk(2, -1)
    return experts.act_fn(gate) * up


def _candidates(experts: Any) -> Iterator[Activation]:
    if not getattr(experts, "has_gate", True):
        yield from ("silu", "gelu", "relu", "relu2")
        return

    def numbers(word: str) -> list[float]:
        values = [value for key, value in vars(experts).items() if word in key and type(value) in (int, float)]
        return [float(value) for value in values if 0 < value < torch.inf]

    functions: list[tuple[Any, float]] = [(name, 1.0) for name in get_args(GateFunction)]
    functions += [("silu", alpha) for alpha in numbers("alpha")]
    for (name, alpha), limit, bias, mixed in product(functions, [None, *numbers("limit")], (0.0, 1.0), (False, True)):
        yield Gate(name, alpha=alpha, limit=limit, up_bias=bias, interleaved=mixed)


def _random_twin(module: nn.Module, generator: torch.Generator, without: tuple[str, ...] = ()) -> Any:
    """The same code and settings on the CPU, with random float32 parameters and no hooks."""
    kind = parametrize.type_before_parametrizations(module)
    twin: Any = object.__new__(getattr(kind, "_plain_class", kind))
    twin.__dict__.update(vars(module) | vars(nn.Module()))
    for wrapper in ("forward", "_old_forward", "_hf_hook", "fp8_enabled"):
        twin.__dict__.pop(wrapper, None)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name in without:
            continue
        if tensor is not None and name in module._parameters:
            tensor = 0.5 + torch.rand(tensor.shape, generator=generator, dtype=torch.float32)
        elif tensor is not None:
            tensor = torch.ones(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.cpu()
        setattr(twin, name, tensor)
    for name, child in module.named_children():
        if name not in (*without, "parametrizations"):
            setattr(twin, name, _random_twin(child, generator))
    return twin.eval()


def _forward_gap(twin: Any, groups: int, hidden: int, inner: int, generator: torch.Generator) -> float:
    """The largest relative gap, over tokens, between the module's own forward and the layer that we would run."""
    draw = partial(torch.randn, generator=generator, dtype=torch.float32)
    up_name, down_name = projections(twin)
    width = 2 * inner if up_name == "gate_up_proj" else inner
    x = draw(len(_MAGNITUDES), hidden) * torch.tensor(_MAGNITUDES, dtype=torch.float32)[:, None]
    ids, weights = torch.arange(min(2, groups)).expand(len(x), -1), 0.5 + draw(len(x), min(2, groups)).abs()
    rows = x
    for name, (n, k) in ((up_name, (width, hidden)), (down_name, (hidden, inner))):
        weight, bias = draw(n, k) * k**-0.5, draw(n)
        setattr(twin, name, (weight.T if is_transposed(twin) else weight).expand(groups, -1, -1))
        rows = rows @ weight.T
        if getattr(twin, "has_bias", False):
            setattr(twin, name + "_bias", bias.expand(groups, -1))
            rows = rows + bias
        rows = own_gate(twin, rows) if name == up_name else rows

    if isinstance(twin, LLAMA4_EXPERTS):  # it takes a slab of tokens for each expert, and no routing
        expected, result = rows, twin(x.repeat(groups, 1))[: len(x)]
    else:
        picks = rows.repeat_interleave(ids.shape[1], 0)
        if getattr(twin, "has_post_expert_norm", False):
            picks = twin._apply_post_expert_norm(picks, ids.flatten())
        expected = (picks.unflatten(0, ids.shape) * weights[..., None]).sum(1)
        if has_backends(twin):
            twin.config = copy.copy(twin.config)
            twin.config._experts_implementation_internal = "eager"
        result = twin(x, ids, weights)
    return ((result - expected).norm(dim=1) / result.norm(dim=1).clamp_min(1e-20)).max().item()


def _fused_activation(twin: Any, generator: torch.Generator) -> Activation | None:
    steps = torch.cat([torch.linspace(0, 8, 33), torch.logspace(1, 5, 9)]).float()
    hidden = torch.cat([steps, -steps])[torch.randint(2 * len(steps), (64, 2 * _NARROW), generator=generator)]
    expected = own_gate(twin, hidden)
    for activation in _candidates(twin):
        result = as_function(activation)(hidden)
        if result.shape == expected.shape and result.allclose(expected, rtol=1e-4, atol=2e-5):
            return activation
    return None


def _weight_names(experts: nn.Module) -> tuple[str, ...]:
    return tuple(name + end for name in projections(experts) for end in ("", "_bias", "_scale", "_scale_inv"))


@torch.no_grad()
def probe(function: str, experts: Any, shape: Sequence[int], check_forward: bool) -> Activation | None:
    """The activation that the kernels can fuse, or None for one that only the module's own gate computes.

    `shape` is the down projection's, `(G, H, I)`. Raises if the module computes more than a gate between two GEMMs.
    """
    groups, hidden, inner = shape
    generator = torch.Generator().manual_seed(0)
    # Inside a first forward, selective checkpointing would replay the probe's products as the layer's.
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), _disable_current_modes():
        twin = _random_twin(experts, generator, _weight_names(experts))
        # Parameters of the gate's own may have any values, and any size up to the full width.
        others = [name for name, _ in experts.named_parameters() if not name.startswith(_weight_names(experts))]
        others = [name for name in others if not name.startswith(("parametrizations.", "post_expert_norm."))]
        try:
            gap = _forward_gap(twin, groups, hidden, inner if others else _NARROW, generator) if check_forward else 0
            activation = None if others else _fused_activation(twin, generator)
        except (RuntimeError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(
                f"{function}: {type(experts).__name__} is not supported, because it failed on a probe ({error}); "
                "leave it out with skip="
            ) from error
    if not gap < 1e-3:
        raise ValueError(
            f"{function}: {type(experts).__name__} is not supported, because its forward is more than a gate between "
            f"two projections (they differ by {gap:.1%} on a probe); leave it out with skip="
        )
    return activation
