// The entry points of the backward pass's smaller kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "core/schedule.h"
#include "kernels/common/views.h"

namespace g8 {

void find_extents(const GroupsView& groups, int alignment, GroupExtent* extents, cudaStream_t stream);

// Rows of one of the three float types; bfloat16 for a product.
struct FloatRows {
  InputView rows;
  Dtype dtype;
  int columns;
};

// Each group's sum of rows, [G, columns]: the bias gradient. `run_sums` is scratch of [squares, columns],
// where `squares` is at least as many runs of 128 rows as the groups have.
void sum_groups(const FloatRows& x, const GroupExtent* extents, int groups, int squares, float* run_sums,
                float* sums, cudaStream_t stream);

// Each group's a^T b, [G, a.columns, b.columns], from bfloat16 operands whose rows can be read as whole
// vectors.
void wgrad_gemm_bf16(const FloatRows& a, const FloatRows& b, const GroupExtent* extents, int groups,
                     void* out, Dtype out_dtype, cudaStream_t stream);

}  // namespace g8
