// The GEMM kernels' entry points.
#pragma once

#include <cuda_runtime_api.h>

#include "core/activation.h"
#include "core/planner.h"
#include "kernels/common/views.h"

namespace g8 {

inline constexpr int64_t kMaxGatheredBytes = int64_t{kVectorBytes} << 32;

struct GemmArgs {
  Problem problem;
  GroupsView groups;
  InputView x;  // [M, K] e4m3, or the output of expand_mx where the plan asks for it
  InputView w;  // [G, N, K] e4m3, or e2m1 in rows of K / 2 bytes. Under Scaling::kTransposed, [G, K, N]
  InputFactors x_scale;
  InputFactors w_scale;
  InputFactors bias;  // [G, N], or null
  Dtype bias_dtype;
  const float* row_weights = nullptr;  // [M], if the problem has them
  OutputView out;                      // [M, N]
  Dtype out_dtype;
  bool zero_unused_rows;
  // For a weight gradient, x is [M / G, padded_k] and w is [N, padded_k], and extents divide their
  // columns.
  const GroupExtent* extents = nullptr;
  int padded_k = 0;
  bool adds = false;  // a weight gradient is rounded and then added to `out`, which can_add_to() must allow
  bool w_scale_is_blocked = false;  // Blackwell only
  // For TokenLoader::kGather, row i of the problem is row slot_of_row[i] / picks of x. K must be a multiple
  // of kVectorBytes, and x must span under kMaxGatheredBytes. Unless the kernel gathers scales too, x_scale
  // still has one entry for each row of the problem.
  const int* slot_of_row = nullptr;
  int picks = 1;
  bool x_is_expanded = false;  // already, for a plan that would otherwise do that first
  // The ids that the groups are counted from, if the kernel before this one is still writing those, or if
  // counting is quicker than reading them. The ids are final.
  ExpertIds expert_ids;
  // For Epilogue::kGate, `out` is [M, N / 2] e4m3 in aligned rows, and gate and up are rounded to out_dtype
  // first.
  Activation activation;
  OutputFactors out_scale;

  // The length of the operands' rows.
  G8_HOST_DEVICE int stored_k() const { return problem.is_wgrad() ? padded_k : problem.k; }
};

namespace sm90 {

// TMA adds 16-bit output, in whole boxes of this many rows.
inline constexpr int kStoreBoxRows = 16;

inline bool can_add_to(const OutputView& out, Dtype dtype, int group_rows, int columns) {
  return dtype == Dtype::kFloat32 ||
         (group_rows % kStoreBoxRows == 0 && is_aligned(out.data, (out.row_stride | columns) * 2));
}

// Instantiated once for each G8_SM90_KERNEL in core/kernels.def.
template <TileId kTile, GemmKind kKind, MainloopId kMainloop, TokenLoader kTokenLoader, Epilogue kEpilogue>
void launch_gemm(const GemmArgs& args, const Plan& plan, cudaStream_t stream);

struct ExpandArgs {
  InputView x;
  InputFactors scale;
  int columns;
  GroupsView groups;
  OutputView expanded;  // rows of round_up(columns, kExpandedK)
};

// Writes the MX rows that belong to a group as bfloat16, in the order that MainloopId::kMxExpanded reads.
void expand_mx(const ExpandArgs& args, cudaStream_t stream);

}  // namespace sm90
}  // namespace g8
