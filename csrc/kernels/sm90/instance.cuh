// The host side of one kernel instance. The build includes this in one generated file for each.
#pragma once

#include <atomic>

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
  const int x_columns = T::kExpanded ? round_up(problem.k, kExpandedDepth) : problem.k;
  params.x_map =
      make_tensor_map(args.x.data, T::kExpanded ? 2 : 1,
                      {{x_columns, 1, T::kSliceDepth}, {problem.m, args.x.row_stride, T::kTokenBox}});
  params.w_map = make_tensor_map(args.w.data, 1,
                                 {{problem.k, 1, T::kSliceDepth},
                                  {problem.n, args.w.row_stride, T::kFeatures},
                                  {problem.groups, args.w.group_stride, 1}});
  params.staged = T::kStagedTokens > 0 && args.out_dtype != Dtype::kFloat32 &&
                  is_aligned(args.out.data, (args.out.row_stride | problem.n) * 2);
  if (params.staged) {
    params.out_map = make_tensor_map(
        args.out.data, 2, {{problem.n, 1, kMmaRows}, {problem.m, args.out.row_stride, kStoreBoxRows}});
  }
  return params;
}

// Lifts the kernel's shared-memory limit, once on each device.
template <class T>
void allow_all_shared_memory() {
  static std::atomic<bool> done[kMaxDevices];
  int device, bytes;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  if (done[device].load(std::memory_order_acquire)) return;
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "reading the shared-memory limit");
  check_cuda(cudaFuncSetAttribute(grouped_gemm<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "raising the shared-memory limit");
  done[device].store(true, std::memory_order_release);
}

}  // namespace sm90

template <TileId kTile, Scaling kScaling>
void launch_sm90_gemm(const GemmArgs& args, const Plan& plan, cudaStream_t stream) {
  using T = sm90::Traits<kTile, kScaling>;
  sm90::allow_all_shared_memory<T>();
  launch(sm90::grouped_gemm<T>, {plan.blocks, T::kThreads, plan.shared.bytes, T::kCluster, plan.overlap},
         stream, sm90::make_params<T>(args, plan));
}

}  // namespace g8
