// The weight gradient from unquantized operands. Warp-level MMAs read them as they lie, with no transposed
// copy.
#include <mma.h>

#include "kernels/backward.h"
#include "kernels/elements.cuh"
#include "kernels/launch.cuh"

namespace g8 {
namespace backward {

namespace wmma = nvcuda::wmma;

constexpr int kSide = 128;  // of an output tile
constexpr int kStageRows = 32;
constexpr int kThreads = 256;
constexpr int kMma = 16;
constexpr int kDown = 4, kAcross = 2;  // MMA tiles of one warp
constexpr int kPitch = kSide + 8;      // keeps a fragment's rows in different banks
constexpr int kCopyColumns = 16;

using Stage = __nv_bfloat16[kStageRows][kPitch];

// One thread's share of a stage, on its way from global to shared memory.
class Share {
 public:
  __device__ __forceinline__ void load(const FloatRows& x, const GroupSpan& span, int first_row,
                                       int first_column) {
    const int row = first_row + threadIdx.x / kLanes,
              column = first_column + threadIdx.x % kLanes * kCopyColumns;
    values_.load(
        static_cast<const __nv_bfloat16*>(x.rows.data) + (span.first_row + row) * x.rows.row_stride + column,
        row < span.rows ? x.columns - column : 0);
  }

  __device__ __forceinline__ void store(Stage& stage) const {
    auto* target =
        reinterpret_cast<uint4*>(&stage[threadIdx.x / kLanes][threadIdx.x % kLanes * kCopyColumns]);
    target[0] = values_.vector(0);
    target[1] = values_.vector(1);
  }

 private:
  static constexpr int kLanes = kSide / kCopyColumns;
  Elements<__nv_bfloat16, kCopyColumns> values_;
};

template <class Out>
__global__ void __launch_bounds__(kThreads, 2)
    bf16_products_kernel(const __grid_constant__ FloatRows a, const __grid_constant__ FloatRows b,
                         const GroupSpan* spans, Out* out) {
  __shared__ __align__(32) Stage stages[2][2];
  await_earlier_kernels();
  const GroupSpan span = spans[blockIdx.y];
  const int across = ceil_div(b.columns, kSide), top = blockIdx.x / across * kSide,
            left = blockIdx.x % across * kSide;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int warp_top = warp % 2 * kDown * kMma, warp_left = warp / 2 * kAcross * kMma;

  wmma::fragment<wmma::accumulator, kMma, kMma, kMma, float> sums[kDown * kAcross];
#pragma unroll
  for (auto& sum : sums) wmma::fill_fragment(sum, span.rows < 0 ? NAN : 0.0f);
  Share a_share, b_share;
  a_share.load(a, span, 0, top);
  b_share.load(b, span, 0, left);
  for (int row = 0; row < span.rows; row += kStageRows) {
    auto& [a_stage, b_stage] = stages[row / kStageRows % 2];
    a_share.store(a_stage);
    b_share.store(b_stage);
    __syncthreads();
    a_share.load(a, span, row + kStageRows, top);
    b_share.load(b, span, row + kStageRows, left);
#pragma unroll 1
    for (int k = 0; k < kStageRows; k += kMma) {
      wmma::fragment<wmma::matrix_b, kMma, kMma, kMma, __nv_bfloat16, wmma::row_major> right[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        wmma::load_matrix_sync(right[j], &b_stage[k][warp_left + j * kMma], kPitch);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        wmma::fragment<wmma::matrix_a, kMma, kMma, kMma, __nv_bfloat16, wmma::col_major> left_part;
        wmma::load_matrix_sync(left_part, &a_stage[k][warp_top + i * kMma], kPitch);
#pragma unroll
        for (int j = 0; j < kAcross; ++j)
          wmma::mma_sync(sums[i * kAcross + j], left_part, right[j], sums[i * kAcross + j]);
      }
    }
  }

  __syncthreads();  // the stages now hold results
  float* scratch = reinterpret_cast<float*>(stages) + warp * kMma * kMma;
#pragma unroll
  for (int i = 0; i < kDown * kAcross; ++i) {
    wmma::store_matrix_sync(scratch, sums[i], kMma, wmma::mem_row_major);
    __syncwarp();
#pragma unroll 1
    for (int index = lane; index < kMma * kMma; index += kWarp) {
      const int row = top + warp_top + i / kAcross * kMma + index / kMma;
      const int column = left + warp_left + i % kAcross * kMma + index % kMma;
      if (row < a.columns && column < b.columns) {
        out[(int64_t{blockIdx.y} * a.columns + row) * b.columns + column] = Out(scratch[index]);
      }
    }
    __syncwarp();
  }
}

}  // namespace backward

void multiply_groups_bf16(const FloatRows& a, const FloatRows& b, const GroupSpan* spans, int groups,
                          void* out, Dtype out_dtype, cudaStream_t stream) {
  using namespace backward;
  LaunchShape shape{int64_t{ceil_div(a.columns, kSide)} * ceil_div(b.columns, kSide), kThreads};
  shape.groups = groups;
  dispatch_element(out_dtype, [&](auto element) {
    using Out = decltype(element);
    launch(bf16_products_kernel<Out>, shape, stream, a, b, spans, static_cast<Out*>(out));
  });
}

}  // namespace g8
