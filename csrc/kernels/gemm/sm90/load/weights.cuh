// Loading a tile's weights with TMA. One descriptor covers all groups, and fills in zeros beyond its edges.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/gemm/sm90/pipeline.cuh"

namespace g8::sm90 {

// Which of a group's weight rows is a tile's `index`-th. Past the end of the weights, it is one that exists.
template <class C>
__device__ __forceinline__ int weight_row(const GemmArgs& args, const Tile& tile, unsigned index) {
  if constexpr (!C::kGates) return min(tile.feature + index, args.problem.n - 1);
  const unsigned columns = args.problem.n / 2u, is_up = index / kGateRun % 2;
  const int column =
      min(tile.feature / 2u + index / (2 * kGateRun) * kGateRun + index % kGateRun, columns - 1);
  return args.activation.gate == GateLayout::kInterleaved ? 2 * column + is_up : column + is_up * columns;
}

template <class C>
class Weights {
  using Hint = cute::TMA::CacheHintSm90;

 public:
  __device__ Weights(const Params& params, const Tile& tile)
      : map_(params.w_map),
        hint_(static_cast<uint64_t>(tile.evict_first ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL)),
        feature_(tile.feature),
        group_(C::kWgrad ? 0 : tile.group) {}

  // One thread calls this, for the stage that starts at `k`.
  __device__ __forceinline__ void start_tma(const Pipeline<C>& pipeline, int k) const {
    if constexpr (C::kSharesWeights) multicast_half(pipeline, k);
#pragma unroll
    for (int slice = 0; !C::kSharesWeights && slice < C::kWeightSlices; ++slice) {
      const int byte = k / C::kWeightsPerByte + slice * C::kWeightRowBytes;
      cute::SM90_TMA_LOAD_3D::copy(&map_, address_of(pipeline.full()), hint_, pipeline.weights(slice),
                                   C::kTransposes ? feature_ : byte, C::kTransposes ? k : feature_, group_);
    }
  }

 private:
  __device__ __forceinline__ void multicast_half(const Pipeline<C>& pipeline, int k) const {
    constexpr uint16_t kBothBlocks = 3;
    const unsigned first = blockIdx.x % 2 * (C::kFeatures / 2);
    cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&map_, address_of(pipeline.full()), kBothBlocks, hint_,
                                           pipeline.weights(0) + first * kSliceBytes, k, 0, 0,
                                           (feature_ + first) / (2 * kGateRun), group_);
  }

  const CUtensorMap& map_;
  uint64_t hint_;
  int feature_;
  int group_;
};

}  // namespace g8::sm90
