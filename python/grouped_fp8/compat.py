"""Other libraries' calls, with their argument order and layouts, on our kernels."""

from torch import Tensor

from ._arguments import check_tensor
from ._linear import grouped_linear
from ._recipe import Recipe

__all__ = ["grouped_mm"]


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *, recipe: Recipe | str = "rowwise") -> Tensor:
    """Stands in for `torch._grouped_mm` with `b` as `[G, K, N]`, and is differentiable."""
    check_tensor("grouped_mm", "a", a)
    check_tensor("grouped_mm", "b", b)
    if b.ndim != 3 or a.ndim not in (2, 3) or a.shape[-1] != b.shape[1]:
        raise ValueError(
            f"grouped_mm: a must be [M, K] or [G, C, K] and b [G, K, N], got shapes {list(a.shape)} and {list(b.shape)}"
        )
    return grouped_linear(a, b.mT, offs, recipe=recipe)
