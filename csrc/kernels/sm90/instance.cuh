// The host side of one kernel instance. The build includes this in one generated file for each.
#pragma once

#include "kernels/sm90/kernel.cuh"
#include "kernels/sm90/tensor_map.h"

namespace g8 {
namespace sm90 {

template <class T>
Params make_params(const GemmArgs& args, const Plan& plan) {
  const Problem& problem = args.problem;
  Params params{};
  params.args = args;
  params.schedule = plan.schedule;
  params.shared = plan.shared;
  params.overlap = plan.overlap;
  const int depth = T::kSumsGroups ? args.padded_depth : problem.k;
  const int x_rows = T::kSumsGroups ? problem.m / problem.groups : problem.m;
  const int x_columns = T::kExpanded ? round_up(depth, kExpandedDepth) : depth;
  // Fetching two lines at a time helps a short K, but costs up to 7% where rows start inside a line.
  const bool is_ragged = !T::kSumsGroups && !T::kExpanded && args.x.row_stride % kLineBytes;
  const auto x_fetch = is_ragged ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  params.x_map =
      make_tensor_map(args.x.data, T::kExpanded ? 2 : 1,
                      {{x_columns, 1, T::kSliceDepth}, {x_rows, args.x.row_stride, T::kTokenBox}}, x_fetch);
  params.w_map = make_tensor_map(args.w.data, 1,
                                 {{depth, 1, T::kSliceDepth},
                                  {problem.n, args.w.row_stride, T::kFeatures},
                                  {T::kSumsGroups ? 1 : problem.groups, args.w.group_stride, 1}});
  params.staged = T::kStagedTokens > 0 && args.out_dtype != Dtype::kFloat32 &&
                  is_aligned(args.out.data, (args.out.row_stride | problem.n) * 2);
  if (params.staged) {
    params.out_map = make_tensor_map(
        args.out.data, 2, {{problem.n, 1, kMmaRows}, {problem.m, args.out.row_stride, kStoreBoxRows}});
  }
  return params;
}

template <class T>
void launch_kernel(const GemmArgs& args, const Plan& plan, cudaStream_t stream) {
  allow_all_shared_memory<grouped_gemm<T>>();
  launch(grouped_gemm<T>, {plan.blocks, T::kThreads, plan.shared.bytes, T::kCluster, plan.overlap}, stream,
         make_params<T>(args, plan));
}

}  // namespace sm90

template <TileId kTile, Scaling kScaling>
void launch_sm90_gemm(const GemmArgs& args, const Plan& plan, cudaStream_t stream) {
  using namespace sm90;
  if constexpr (can_sum_groups(kTiles[kTile], kScaling)) {
    if (args.problem.sums_groups) return launch_kernel<Traits<kTile, kScaling, true>>(args, plan, stream);
  }
  launch_kernel<Traits<kTile, kScaling, false>>(args, plan, stream);
}

}  // namespace g8
