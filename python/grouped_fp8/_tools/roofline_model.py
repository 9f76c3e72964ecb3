"""How long a layer should take in BF16 and in FP8, from its bytes and FLOPs.

The shares of each peak were measured on an H100, and are taken to hold for the other cards.
"""

from dataclasses import dataclass

from .._formats.recipe import Recipe, kernel_recipe
from .shapes import Shape


@dataclass(frozen=True)
class Card:
    """The maker's peak figures, a microsecond. FP8 doubles the FLOPs."""

    bytes: float
    bf16_flops: float
    has_mx: bool = False


CARDS = {"H100": Card(3.35e6, 989e6), "H200": Card(4.8e6, 989e6), "B200": Card(7.7e6, 2250e6, has_mx=True)}


@dataclass(frozen=True)
class _Kernel:
    element_bytes: float
    launch_us: float
    bandwidth: float  # as a share of the peak
    flops: float  # as a multiple of the BF16 peak
    overhead_k: int  # starting and storing a tile costs as much as adding this to K
    row_step: int  # a group's rows are multiplied this many at a time
    weight_bytes: float | None = None  # where they differ from an activation's
    tile_us_per_k: float = 0.0  # one SM works through a tile's whole K, however few tiles there are


_BF16_GROUPED = _Kernel(2, 10.0, 0.83, 0.81, 150, 128)
_BF16_DENSE = _Kernel(2, 3.0, 0.89, 0.82, 150, 16)
_PRECISE = _Kernel(1, 2.5, 0.94, 1.51, 280, 16)
_FAST = _Kernel(1, 2.5, 0.94, 1.56, 240, 16)
_BLOCKWISE = _Kernel(1, 2.5, 0.925, 1.40, 240, 32)
_EMULATED_MX = _Kernel(1 + 1 / 32, 4.0, 0.91, 0.75, 120, 16)
_NATIVE_MX = _Kernel(1 + 1 / 32, 2.5, 0.94, 1.51, 280, 16)
_MXFP4 = _Kernel(1, 5.0, 0.85, 1.2, 280, 32, weight_bytes=1 / 2 + 1 / 32, tile_us_per_k=1.8e-3)
_PASS_LAUNCH_US, _PASS_BANDWIDTH = 1.5, 0.89
INPUT_WIDTH = {None: 1, "relu": 1, "swiglu": 2}


def pass_us(card: Card, launches: int, moved_bytes: float) -> float:
    """The time of kernels that only stream memory."""
    return launches * _PASS_LAUNCH_US + moved_bytes / (card.bytes * _PASS_BANDWIDTH)


def _fp8_kernel(recipe: Recipe, card: Card) -> _Kernel:
    kernels = {
        "rowwise": _FAST if recipe.fast_accum else _PRECISE,
        "blockwise": _BLOCKWISE,
        "mxfp8": _NATIVE_MX if card.has_mx else _EMULATED_MX,
        **({} if card.has_mx else {"mxfp4": _MXFP4}),  # only Hopper has a kernel
    }
    if kernel_recipe(recipe) not in kernels:
        raise ValueError(f"there is no model of the recipe {recipe.name} on this GPU")
    return kernels[kernel_recipe(recipe)]


def weights_us(count: float, recipe: Recipe, card: Card) -> float:
    """The time of streaming so many weights."""
    kernel = _fp8_kernel(recipe, card)
    return count * (kernel.weight_bytes or kernel.element_bytes) / (card.bytes * kernel.bandwidth)


def _gemm_parts(shape: Shape, kernel: _Kernel, card: Card) -> dict[str, float]:
    active = shape.G * (1 - (1 - 1 / shape.G) ** shape.M)
    rows = max(active * kernel.row_step, shape.M + active * kernel.row_step / 2)
    weight_bytes = kernel.weight_bytes or kernel.element_bytes
    moved = (active * shape.N * weight_bytes + shape.M * kernel.element_bytes) * shape.K + 2 * shape.M * shape.N
    flops = 2 * rows * shape.N * (shape.K + kernel.overhead_k)
    return {
        "memory": moved / (card.bytes * kernel.bandwidth),
        "compute": max(flops / (card.bf16_flops * kernel.flops), shape.K * kernel.tile_us_per_k),
        "launch": kernel.launch_us,
    }


def _gemm_us(parts: dict[str, float]) -> float:
    """Loads and MMAs overlap, but not perfectly when they take about as long."""
    return parts["launch"] + (parts["memory"] ** 3 + parts["compute"] ** 3) ** (1 / 3)


@dataclass(frozen=True)
class Estimate:
    """In microseconds. The weights are quantized ahead of time."""

    bf16: float  # with the activation, if there is one
    fp8_gemm: float
    quantize: float  # with the activation fused in
    unfused: float  # the activation, the quantizer and the GEMM, one after another
    bound: str


def estimate(shape: Shape, recipe: Recipe, card: Card, activation: str | None) -> Estimate:
    def passes(launches: int, element_bytes: float) -> float:
        return pass_us(card, launches, element_bytes * shape.M * shape.K)

    def quantizer(read: int) -> float:
        return passes(4, 2 * read + 1) if recipe.name == "tensorwise" else passes(1, read + 1)

    read = 2 * INPUT_WIDTH[activation]
    activate = passes(1, read + 2) if activation else 0.0
    quantize = quantizer(read) + (passes(1, 2) if activation and recipe.fold else 0.0)
    parts = _gemm_parts(shape, _fp8_kernel(recipe, card), card)
    bf16 = _gemm_us(_gemm_parts(shape, _BF16_GROUPED if shape.G > 1 else _BF16_DENSE, card))
    limits = parts | {"quantization": quantize}
    gemm = _gemm_us(parts)
    return Estimate(
        activate + bf16, gemm, quantize, activate + quantizer(2) + gemm, max(limits, key=limits.__getitem__)
    )
