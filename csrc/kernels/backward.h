// The entry points of the backward pass's smaller kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "core/schedule.h"
#include "kernels/views.h"

namespace g8 {

void find_spans(const GroupsView& groups, int alignment, GroupSpan* spans, cudaStream_t stream);

// Rows of one of the three float types; bfloat16 for a product.
struct FloatRows {
  InputView rows;
  Dtype dtype;
  int columns;
};

// Each group's sum of rows, [G, columns]: the bias gradient.
void sum_groups(const FloatRows& x, const GroupSpan* spans, int groups, float* sums, cudaStream_t stream);

// Each group's a^T b, [G, a.columns, b.columns], from bfloat16 operands.
void multiply_groups_bf16(const FloatRows& a, const FloatRows& b, const GroupSpan* spans, int groups,
                          void* out, Dtype out_dtype, cudaStream_t stream);

}  // namespace g8
