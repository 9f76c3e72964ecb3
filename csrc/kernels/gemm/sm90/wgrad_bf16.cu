// The weight gradient from unquantized operands. Bfloat16 MMAs can read them as they lie, summed dimension
// outermost, so there is no transposed copy; cp.async zero-fills the rows past a group's end.
#include <cutlass/arch/barrier.h>

#include "kernels/backward/backward.h"
#include "kernels/common/elements.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace g8 {
namespace sm90 {

constexpr int kTileRows = 2 * kMmaRows, kTileColumns = 256;  // of the output
constexpr int kThreads = 2 * kWarpgroup;
constexpr int kStages = 4, kStageRows = 64, kMmaK = 16;
constexpr int kBandTiles = 8;  // output rows that run together and share b in L2
// A stage is panels of 64 columns, each with 128-byte swizzled rows: a's, then b's.
constexpr int kPanelColumns = kSliceBytes / 2, kPanelBytes = kStageRows * kSliceBytes;
constexpr int kLeftBytes = kTileRows / kPanelColumns * kPanelBytes;
constexpr int kStageBytes = kLeftBytes + kTileColumns / kPanelColumns * kPanelBytes;

template <int kColumns>
__device__ __forceinline__ void load_panels(uint8_t* panels, const FloatRows& x, const GroupExtent& extent,
                                            int first_row, int first_column) {
  constexpr int kLanes = kColumns / 8, kRowStep = kThreads / kLanes;
  const int vector = threadIdx.x % kLanes, own_row = threadIdx.x / kLanes, column = first_column + vector * 8;
  const int columns = max(0, min(8, x.columns - column));
  const auto* base = static_cast<const __nv_bfloat16*>(x.rows.data);
  const auto* source = base + (extent.first_row + first_row + own_row) * x.rows.row_stride + column;
  uint8_t* target =
      panels + vector / 8 * kPanelBytes + own_row * kSliceBytes + (vector % 8 ^ own_row % 8) * kVectorBytes;
  const auto count = [&](int row) { return first_row + own_row + row < extent.rows ? columns : 0; };
#pragma unroll
  for (int row = 0; row < kStageRows; row += kRowStep, source += kRowStep * x.rows.row_stride) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                     cute::cast_smem_ptr_to_uint(target + row * kSliceBytes)),
                 "l"(count(row) ? source : base), "r"(2 * count(row))
                 : "memory");
  }
}

__device__ __forceinline__ void multiply_stage(float* acc, const uint8_t* stage, int warpgroup) {
  using namespace cute::SM90::GMMA;
  using Atom = MMA_64x256x16_F32BF16BF16_SS<Major::MN, Major::MN>;
  constexpr uint64_t kPanelStride = uint64_t{kPanelBytes >> 4} << 16;  // the descriptor's leading offset
  const SmemDescriptor operands(stage);
  cute::warpgroup_arrive();
#pragma unroll
  for (int row = 0; row < kStageRows; row += kMmaK) {
    detail::issue<Atom>(std::make_index_sequence<kTileColumns / 2>{}, acc, true,
                        operands.at(warpgroup * kPanelBytes + row * kSliceBytes) | kPanelStride,
                        operands.at(kLeftBytes + row * kSliceBytes) | kPanelStride);
  }
  cute::warpgroup_commit_batch();
}

template <class Out>
__global__ void __launch_bounds__(kThreads, 1)
    wgrad_bf16_kernel(const __grid_constant__ FloatRows a, const __grid_constant__ FloatRows b,
                      const GroupExtent* extents, Out* out) {
  extern __shared__ __align__(1024) uint8_t shared[];
  pdl_wait();
  const GroupExtent extent = extents[blockIdx.y];
  const int down = ceil_div(a.columns, kTileRows), across = ceil_div(b.columns, kTileColumns);
  const int band = blockIdx.x / (kBandTiles * across) * kBandTiles, in_band = blockIdx.x - band * across;
  const int band_height = min(kBandTiles, down - band);
  const int top = (band + in_band % band_height) * kTileRows, left = in_band / band_height * kTileColumns;
  const int stages = uniform(ceil_div(extent.rows, kStageRows));
  const Fragment fragment = Fragment::of_this_thread();

  const auto load = [&](int stage) {
    if (stage < stages) {
      uint8_t* panels = shared + stage % kStages * kStageBytes;
      load_panels<kTileRows>(panels, a, extent, stage * kStageRows, top);
      load_panels<kTileColumns>(panels + kLeftBytes, b, extent, stage * kStageRows, left);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  // While one stage multiplies and the one before it drains, the others load.
  constexpr int kAhead = kStages - 2;
#pragma unroll 1
  for (int stage = 0; stage < kAhead; ++stage) load(stage);
  float acc[kTileColumns / 2] = {};
  fence_operands<kTileColumns / 2>(acc);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
    cutlass::arch::fence_view_async_shared();
    __syncthreads();  // this stage has landed, and both warpgroups are done with the one that is loaded next
    multiply_stage(acc, shared + stage % kStages * kStageBytes, fragment.warpgroup);
    load(stage + kAhead);
    cute::warpgroup_wait<1>();
  }
  cute::warpgroup_wait<0>();
  fence_operands<kTileColumns / 2>(acc);

  const int columns = b.columns - left - fragment.column;
  const bool in_pairs = b.columns % 2 == 0;
  const float poison = extent.rows < 0 ? NAN : 0.0f;
  struct alignas(2 * sizeof(Out)) Pair {
    Out first, second;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = top + fragment.row + 8 * half;
    if (row >= a.columns) break;
    Out* target = out + (int64_t{blockIdx.y} * a.columns + row) * b.columns + left + fragment.column;
#pragma unroll
    for (int column = 0; column < kTileColumns; column += 8) {
      const Pair pair{Out(acc[column / 2 + 2 * half] + poison), Out(acc[column / 2 + 2 * half + 1] + poison)};
      if (in_pairs && column < columns) *reinterpret_cast<Pair*>(target + column) = pair;
      if (!in_pairs && column < columns) target[column] = pair.first;
      if (!in_pairs && column + 1 < columns) target[column + 1] = pair.second;
    }
  }
}

}  // namespace sm90

void wgrad_gemm_bf16(const FloatRows& a, const FloatRows& b, const GroupExtent* extents, int groups,
                     void* out, Dtype out_dtype, cudaStream_t stream) {
  using namespace sm90;
  LaunchShape shape{int64_t{ceil_div(a.columns, kTileRows)} * ceil_div(b.columns, kTileColumns), kThreads,
                    kStages * kStageBytes};
  shape.groups = groups;
  dispatch_element(out_dtype, [&](auto element) {
    using Out = decltype(element);
    allow_all_shared_memory<wgrad_bf16_kernel<Out>>();
    launch(wgrad_bf16_kernel<Out>, shape, stream, a, b, extents, static_cast<Out*>(out));
  });
}

}  // namespace g8
