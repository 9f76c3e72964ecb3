// Loading a tile's weights with TMA. One descriptor covers all groups, and fills in zeros beyond its edges.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/gemm/sm90/pipeline.cuh"

namespace g8::sm90 {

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
#pragma unroll
    for (int slice = 0; slice < C::kWeightSlices; ++slice) {
      cute::SM90_TMA_LOAD_3D::copy(&map_, address_of(pipeline.full()), hint_, pipeline.weights(slice),
                                   k / C::kWeightsPerByte + slice * C::kWeightRowBytes, feature_, group_);
    }
  }

 private:
  const CUtensorMap& map_;
  uint64_t hint_;
  int feature_;
  int group_;
};

}  // namespace g8::sm90
