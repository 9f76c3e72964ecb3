"""Operators that only compiled code calls, in place of what Inductor cannot do with e8m0 scales.

It generates no CPU code for that dtype, and fails on an operator that reads it and writes in place.
"""

import torch
from torch import Tensor

from .._formats.scales import dequantize
from .._formats.storage import copy_quantized
from .._formats.table import FORMATS
from .definition import define_in_python


def _dequantize(data: Tensor, scale: Tensor, format_name: str, dtype: torch.dtype) -> Tensor:
    return dequantize(data, scale, FORMATS[format_name], dtype).contiguous()


def _mx_gemm_out(out: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: object) -> None:
    """`grouped_gemm_out`, with its e8m0 scales as bytes."""
    scales = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale for scale in (a_scale, b_scale))
    torch.ops.grouped_fp8.grouped_gemm_out.default(out, a, b, *scales, *rest)


define_in_python("_dequantize(Tensor data, Tensor scale, str format, ScalarType dtype) -> Tensor", _dequantize)
define_in_python(
    "_copy_quantized(Tensor data, Tensor scale, str format, Device device) -> (Tensor, Tensor)", copy_quantized
)
define_in_python(
    "_mx_gemm_out(Tensor(a!) out, Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? offs, str recipe, "
    "Tensor? sizes, Tensor? bias, bool fast_accum=False, Tensor? row_weights=None) -> ()",
    _mx_gemm_out,
)
