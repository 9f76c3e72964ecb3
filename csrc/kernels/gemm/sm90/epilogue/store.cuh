// Choosing a tile's epilogue, route and output type, and filling the rows that no tile covers.
//
// An epilogue turns accumulators into output. It has store_direct<Out>(), which writes global memory, and
// store_staged<Out>(staging), which writes shared memory for the storing warps. A small tile has
// store_pairs<Out>() in place of that. A call with row weights has weigh_rows() rework the accumulators
// first, so that other calls pay nothing for them.
#pragma once

#include <type_traits>

#include "kernels/gemm/output_rows.cuh"
#include "kernels/gemm/sm90/epilogue/token_rows.cuh"
#include "kernels/gemm/sm90/epilogue/weight_rows.cuh"

namespace g8::sm90 {

template <class C>
using StoringEpilogue = std::conditional_t<C::kTokensOnRows, TokenRowsEpilogue<C>, WeightRowsEpilogue<C>>;

template <class C>
__device__ __forceinline__ void store_tile(const Params& params, const StoringEpilogue<C>& epilogue,
                                           Pipeline<C>& pipeline, const Tile& tile, int warpgroup,
                                           uint32_t staging_phase) {
  const Dtype dtype = params.args.out_dtype;
  if constexpr (C::kStagedTokens > 0) {
    const auto write = [&] {
      const Staging<C> staging(pipeline, warpgroup);
      if (dtype == Dtype::kBfloat16) return epilogue.template store_staged<__nv_bfloat16>(staging);
      epilogue.template store_staged<__half>(staging);
    };
    if (params.staged) return fill_staging(params, pipeline, tile, warpgroup, staging_phase, write);
  } else if (params.stores_pairs) {
    if (dtype == Dtype::kBfloat16) return epilogue.template store_pairs<__nv_bfloat16>();
    if (dtype == Dtype::kFloat16) return epilogue.template store_pairs<__half>();
  }
  if constexpr (!C::kStagesOddRows) {
    if (dtype == Dtype::kBfloat16) return epilogue.template store_direct<__nv_bfloat16>();
    if (dtype == Dtype::kFloat16) return epilogue.template store_direct<__half>();
  }
  if constexpr (C::kWgrad) {
    if (params.args.adds) return epilogue.template store_direct<float, true>();
  }
  epilogue.template store_direct<float>();
}

// Zeros the rows outside every group or, if the groups are not valid, makes every row NaN. The consumer
// warps of the whole grid share the rows.
template <class C>
__device__ __forceinline__ void fill_unused_rows(const GemmArgs& args, const GroupTable& table,
                                                 int slab_rows) {
  const bool valid = table.total_rows() <= args.problem.m;
  if (valid && (!args.zero_unused_rows || table.total_rows() == args.problem.m)) return;
  constexpr int kWarps = C::kConsumerThreads / kWarp;
  const unsigned first = valid && !slab_rows ? table.total_rows() : 0;
  for (unsigned row = first + blockIdx.x * kWarps + threadIdx.x / kWarp; row < args.problem.m;
       row += gridDim.x * kWarps) {
    if (valid && slab_rows && row % slab_rows < table.rows(row / slab_rows)) continue;
    fill_row(args, row, valid);
  }
  __syncwarp();
}

}  // namespace g8::sm90
