// The host side of a kernel. The build includes this in one generated file for each unit of kernels.def.
#pragma once

#include "kernels/gemm/sm90/kernel.cuh"
#include "kernels/gemm/sm90/tensor_map.h"

namespace g8::sm90 {

template <class C>
CUtensorMap make_x_map(const GemmArgs& args) {
  constexpr bool kExpanded = C::kTokenElementBytes > 1;
  const int rows = C::kWgrad ? args.problem.m / args.problem.groups : args.problem.m;
  const int columns = kExpanded ? round_up(args.stored_k(), kExpandedK) : args.stored_k();
  // Fetching two lines at a time helps a short K, but costs up to 7% where rows start inside a line.
  const bool is_ragged = !C::kWgrad && !kExpanded && args.x.row_stride % kLineBytes;
  return make_tensor_map(args.x.data, kExpanded ? Dtype::kBfloat16 : Dtype::kUint8,
                         {{columns, 1, C::kTokenSliceK}, {rows, args.x.row_stride, C::kTokenBox}},
                         is_ragged ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

// For a gate, the rows are [runs, gate or up, kGateRun].
template <class C>
CUtensorMap make_w_map(const GemmArgs& args) {
  constexpr int kRows = C::kFeatures / C::kTile.token_parts();
  const int64_t n = args.problem.n, stride = args.w.row_stride;
  const MapDimension columns{args.stored_k() / C::kWeightsPerByte, 1, C::kWeightRowBytes};
  const MapDimension groups{C::kWgrad ? 1 : args.problem.groups, args.w.group_stride, 1};
  if constexpr (C::kTransposes)
    return make_tensor_map(args.w.data, Dtype::kUint8,
                           {{n, 1, kRows}, {args.problem.k, stride, C::kStageK}, groups});
  if constexpr (!C::kGates)
    return make_tensor_map(args.w.data, Dtype::kUint8, {columns, {n, stride, kRows}, groups},
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, C::kHasFp4Weights);
  const bool alternates = args.activation.gate == GateLayout::kInterleaved;
  const int64_t next_gate = stride * (alternates ? 2 : 1), to_up = stride * (alternates ? 1 : n / 2);
  const MapDimension runs{n / (2 * kGateRun), kGateRun * next_gate, kRows / (2 * kGateRun)};
  return make_tensor_map(args.w.data, Dtype::kUint8,
                         {columns, {kGateRun, next_gate, kGateRun}, {2, to_up, 2}, runs, groups});
}

template <class C>
Params make_params(const GemmArgs& args, const Plan& plan) {
  const Problem& problem = args.problem;
  Params params{};
  params.args = args;
  params.schedule = plan.schedule;
  params.shared = plan.shared;
  // Enough tiles to fill the pipeline. Groups that are still being written are sure to be guessed wrong.
  const bool guesses =
      plan.overlap && (C::kCountsPicks || args.expert_ids.slots == 0 || args.groups.is_final);
  params.guessed_tiles = guesses ? ceil_div(plan.shared.stages, ceil_div(problem.k, C::kStageK)) : 0;
  if constexpr (C::kTokenLoader != TokenLoader::kGather) params.x_map = make_x_map<C>(args);
  params.w_map = make_w_map<C>(args);
  params.staged = C::kGates;
  if constexpr (C::kGates) return params;

  const int64_t out_bytes = (args.out.row_stride | problem.n) * 2;
  params.stores_pairs = is_aligned(args.out.data, out_bytes, 4);
  params.staged =
      C::kStagedTokens > 0 && args.out_dtype != Dtype::kFloat32 && (params.stores_pairs || C::kStagesOddRows);
  params.stores_boxes = params.staged && is_aligned(args.out.data, out_bytes);
  if (params.stores_boxes) {
    params.out_map =
        make_tensor_map(args.out.data, args.out_dtype,
                        {{problem.n, 1, kMmaRows}, {problem.m, args.out.row_stride, kStoreBoxRows}});
  }
  return params;
}

template <TileId kTile, GemmKind kKind, MainloopId kMainloop, TokenLoader kTokenLoader, Epilogue kEpilogue>
void launch_gemm(const GemmArgs& args, const Plan& plan, cudaStream_t stream) {
  using C = Config<kTile, kKind, kMainloop, kTokenLoader, kEpilogue>;
  allow_all_shared_memory<grouped_gemm<C>>();
  launch(grouped_gemm<C>, {plan.blocks, C::kThreads, plan.shared.bytes, C::kCluster, plan.overlap}, stream,
         make_params<C>(args, plan));
}

}  // namespace g8::sm90

#define G8_INSTANTIATE(unit, tile, kind, mainloop, token_loader, epilogue)                          \
  template void g8::sm90::launch_gemm<g8::tile, g8::GemmKind::kind, g8::sm90::MainloopId::mainloop, \
                                      g8::TokenLoader::token_loader, g8::Epilogue::epilogue>(       \
      const g8::GemmArgs&, const g8::Plan&, cudaStream_t);
