// Blackwell's host code and epilogue, on the pointer-array kernel that a Hopper GPU can run.
#include "kernels/gemm/sm100/cutlass_gemm.cuh"
#include "stand_ins.h"

namespace g8::test {

struct Hopper {
  using Arch = cutlass::arch::Sm90;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Tile = cute::Shape<cute::_128, cute::_64, cute::_128>;
  using BlockTile = Tile;
  using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

CutlassKernel cutlass_on_hopper() { return sm100::CutlassGemm<Hopper, false, float>::kernel(); }

}  // namespace g8::test
