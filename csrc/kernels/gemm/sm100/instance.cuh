// One Blackwell kernel instance. The build includes this in one generated file for each.
#pragma once

#include "kernels/gemm/sm100/cutlass_gemm.cuh"

namespace g8 {
namespace sm100 {

// A pair of SMs shares each MMA.
template <int kFeatures, int kTokens, int kTileK, bool kMx>
struct Blackwell {
  using Arch = cutlass::arch::Sm100;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Tile = cute::Shape<cute::Int<2 * kFeatures>, cute::Int<kTokens>, cute::Int<kTileK>>;
  using BlockTile = cute::Shape<cute::Int<kFeatures>, cute::Int<kTokens>, cute::Int<kTileK>>;
  using MainloopSchedule =
      std::conditional_t<kMx, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmMxf8f6f4Sm100,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100>;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm;
};

}  // namespace sm100

template <TileId kId>
CutlassKernel sm100_kernel() {
  constexpr TileConfig kTile = kTiles[kId];
  using Target = sm100::Blackwell<kTile.features, kTile.tokens, kTile.tile_k, kTile.is_mx>;
  using Out = std::conditional_t<kTile.has_float_output, float, cutlass::bfloat16_t>;
  return sm100::CutlassGemm<Target, kTile.is_mx, Out>::kernel();
}

}  // namespace g8
