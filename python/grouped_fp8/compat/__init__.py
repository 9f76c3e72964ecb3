"""Other libraries' calls, with their argument order and layouts, on our kernels."""

from . import functional
from ._fbgemm import (
    f8f8bf16_rowwise_grouped,
    f8f8bf16_rowwise_grouped_cat,
    f8f8bf16_rowwise_grouped_dynamic,
    f8f8bf16_rowwise_grouped_stacked,
    matmul_fp8_row,
    mx8mx8bf16_grouped_mm,
    quantize_fp8_row,
)
from ._torch import grouped_mm, scaled_grouped_mm

__all__ = [
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_cat",
    "f8f8bf16_rowwise_grouped_dynamic",
    "f8f8bf16_rowwise_grouped_stacked",
    "functional",
    "grouped_mm",
    "matmul_fp8_row",
    "mx8mx8bf16_grouped_mm",
    "quantize_fp8_row",
    "scaled_grouped_mm",
]
