// The GEMM kernels' entry points.
#pragma once

#include <cuda_runtime_api.h>

#include "core/planner.h"
#include "kernels/views.h"

namespace g8 {

struct GemmArgs {
  Problem problem;
  GroupsView groups;
  InputView x;  // [M, K] e4m3, or the output of expand_mx where the plan asks for it
  InputView w;  // [G, N, K] e4m3
  InputFactors x_scale;
  InputFactors w_scale;
  InputFactors bias;  // [G, N], or null
  Dtype bias_dtype;
  OutputView out;  // [M, N]
  Dtype out_dtype;
  bool zero_unused_rows;
  // For a weight gradient, x is [M / G, padded_depth] and w is [N, padded_depth], and spans divide their
  // columns.
  const GroupSpan* spans = nullptr;
  int padded_depth = 0;
  bool w_scale_is_blocked = false;  // Blackwell only
};

using GemmLauncher = void (*)(const GemmArgs&, const Plan&, cudaStream_t);

// Instantiated once for each pair of a G8_SM90_TILE and a G8_SCALING.
template <TileId kTile, Scaling kScaling>
void launch_sm90_gemm(const GemmArgs& args, const Plan& plan, cudaStream_t stream);

// Writes the MX rows that belong to a group as bfloat16, in the order that the wide MX kernels read.
// Rows of `expanded` are round_up(K, kExpandedDepth) long.
void expand_mx(const GemmArgs& args, OutputView expanded, int sm_count, cudaStream_t stream);

}  // namespace g8
