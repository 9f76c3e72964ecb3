"""The operators under torch.ops.grouped_fp8. Importing this package defines them and loads their CUDA kernels."""

import torch

from .._backends.choice import load_kernels
from . import backward, forward, inductor, moe  # noqa: F401

load_kernels()

# Resolved once, because looking an overload up on each call costs host time.
grouped_gemm = torch.ops.grouped_fp8.grouped_gemm.default
grouped_gemm_out = torch.ops.grouped_fp8.grouped_gemm_out.default
quantize = torch.ops.grouped_fp8.quantize.default
quantize_weight = torch.ops.grouped_fp8.quantize_weight.default
fold = torch.ops.grouped_fp8.fold.default
widen_e2m1 = torch.ops.grouped_fp8._widen_e2m1.default
repad = torch.ops.grouped_fp8._repad.default
reblock = torch.ops.grouped_fp8._reblock.default

group_extents = torch.ops.grouped_fp8._group_extents.default
quantize_transposed = torch.ops.grouped_fp8._quantize_transposed.default
quantize_trainable = torch.ops.grouped_fp8._quantize_trainable.default
activation_backward = torch.ops.grouped_fp8._activation_backward.default
gate_backward_blockwise = torch.ops.grouped_fp8._gate_backward_blockwise.default
prescales = torch.ops.grouped_fp8._prescales.default
quantize_prescaled = torch.ops.grouped_fp8._quantize_prescaled.default
transpose_fp8 = torch.ops.grouped_fp8._transpose_fp8.default
wgrad_gemm = torch.ops.grouped_fp8._wgrad_gemm.default
add_wgrad_gemm = torch.ops.grouped_fp8._add_wgrad_gemm.default
wgrad_gemm_bf16 = torch.ops.grouped_fp8._wgrad_gemm_bf16.default
pad_columns = torch.ops.grouped_fp8._pad_columns.default
dgrad_weight = torch.ops.grouped_fp8._dgrad_weight.default
group_sums = torch.ops.grouped_fp8._group_sums.default

route = torch.ops.grouped_fp8._route.default
dispatch = torch.ops.grouped_fp8._dispatch.default
to_rows = torch.ops.grouped_fp8._to_rows.default
multiply_tokens = torch.ops.grouped_fp8._multiply_tokens.default
write_used_rows = torch.ops.grouped_fp8._write_used_rows.default
quantize_gated = torch.ops.grouped_fp8._quantize_gated.default
gated_gemm = torch.ops.grouped_fp8._gated_gemm.default
gather_sum = torch.ops.grouped_fp8._gather_sum.default
gather_sum_out = torch.ops.grouped_fp8._gather_sum_out.default
gather_dot = torch.ops.grouped_fp8._gather_dot.default
moe_layer = torch.ops.grouped_fp8._moe.default
moe_layer_out = torch.ops.grouped_fp8._moe_out.default

dequantize = torch.ops.grouped_fp8._dequantize.default
copy_quantized = torch.ops.grouped_fp8._copy_quantized.default
mx_gemm_out = torch.ops.grouped_fp8._mx_gemm_out.default
