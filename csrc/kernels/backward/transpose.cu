// Transposing rows that are FP8 already, for wgrad. A block takes 128 rows of one group by 256 columns, and a
// thread a 16x16 patch of that, so the transposition happens in registers.
#include <climits>

#include "kernels/backward/backward.h"
#include "kernels/common/fp8_rows.cuh"
#include "kernels/common/groups.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace backward {

constexpr int kTileRows = kBlockwiseBlock, kTileColumns = 256;
constexpr int kPatchSide = kVectorBytes;
constexpr int kTransposeThreads = kTileRows * kTileColumns / (kPatchSide * kPatchSide);
constexpr int kExponentThreads = 1024;
static_assert(kTransposeThreads == kTileRows);

__global__ void __launch_bounds__(kExponentThreads)
    group_exponents_kernel(const __grid_constant__ TransposeFp8Args args) {
  pdl_wait();
  const GroupExtent extent = args.extents[blockIdx.x];
  uint32_t most = 0;
#pragma unroll 4
  for (int row = threadIdx.x; row < extent.rows; row += kExponentThreads)
    most = max(most, static_cast<uint32_t>(args.exponents[extent.first_row + row] + kNanExponent));
  most = quantize::max_over_block(most);
  if (threadIdx.x == 0) args.group_exponents[blockIdx.x] = static_cast<int>(most) - kNanExponent;
}

// Four words as the rows of a 4x4 matrix of bytes.
__device__ __forceinline__ void transpose_words(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  a = __byte_perm(ab_low, cd_low, 0x5410), b = __byte_perm(ab_low, cd_low, 0x7632);
  c = __byte_perm(ab_high, cd_high, 0x5410), d = __byte_perm(ab_high, cd_high, 0x7632);
}

template <bool kShifts>
__global__ void __launch_bounds__(kTransposeThreads, kShifts ? 4 : 5)
    transpose_kernel(const __grid_constant__ TransposeFp8Args args, bool goes_down) {
  __shared__ int x_rows[kTileRows];
  __shared__ alignas(kVectorBytes) __half2 factors[kShifts ? kTileRows : 1];
  pdl_wait();
  // Last tile first, since what was written last is still in L2.
  const unsigned block = gridDim.x - 1 - blockIdx.x, down = args.squares, across = gridDim.x / down;
  const int square = goes_down ? block % down : block / across;
  const int first_column = (goes_down ? block / down : block % across) * kTileColumns;
  const int group = group_of_square(args.extents, args.groups, square);
  const GroupExtent extent = args.extents[group];
  const int first_row = (square - extent.first_square) * kTileRows, rows = extent.rows - first_row;
  if (rows <= 0) return;

  const int exponent = kShifts ? args.group_exponents[group] : 0;
  const int own_row = extent.first_row + first_row + threadIdx.x;
  const bool exists = threadIdx.x < rows;
  x_rows[threadIdx.x] = !exists ? -1 : args.x_row_of_row ? args.x_row_of_row[own_row] : own_row;
  if constexpr (kShifts)
    factors[threadIdx.x] =
        __float2half2_rn(exists ? quantize::shift_factor(args.exponents[own_row] - exponent) : 0);
  if (first_row == 0) {
    const float scale = exponent == kNanExponent ? quantize::kQuietNan : ldexpf(1.0f, exponent);
    const int end = min(first_column + kTileColumns, args.columns);
    for (int column = first_column + threadIdx.x; column < end; column += kTransposeThreads)
      args.scale[int64_t{group} * args.columns + column] = scale;
  }
  __syncthreads();

  // A warp is 8 patches down and 4 across, so it stores whole lines of the cache.
  const int lane = threadIdx.x % kWarp, row = lane / 4 * kPatchSide;
  const int column = first_column + (threadIdx.x / kWarp * 4 + lane % 4) * kPatchSide;
  if (column >= args.columns || first_row + row >= round_up(extent.rows, args.alignment)) return;
  uint4 patch[kPatchSide];
  const auto load = [&](int columns) {
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i)
      patch[i] = x_rows[row + i] < 0 ? uint4{} : load_fp8_vector(args.x, x_rows[row + i], column, columns);
  };
  // With the test outside the loop, all of a thread's loads are in flight together.
  column + kPatchSide <= args.columns ? load(column + kPatchSide) : load(args.columns);

  uint8_t* target = static_cast<uint8_t*>(args.transposed.data) + column * args.transposed.row_stride +
                    extent.first_column + first_row + row;
  const auto store = [&](int first, auto word) {
#pragma unroll
    for (int i = 0; kShifts && i < kPatchSide; ++i)
      patch[i].*word = quantize::shift_word(patch[i].*word, factors[row + i]);
#pragma unroll
    for (int i = 0; i < kPatchSide; i += 4)
      transpose_words(patch[i].*word, patch[i + 1].*word, patch[i + 2].*word, patch[i + 3].*word);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + first + i >= args.columns) continue;
      *reinterpret_cast<uint4*>(target + (first + i) * args.transposed.row_stride) = {
          patch[i].*word, patch[4 + i].*word, patch[8 + i].*word, patch[12 + i].*word};
    }
  };
  store(0, &uint4::x), store(4, &uint4::y), store(8, &uint4::z), store(12, &uint4::w);
}

}  // namespace backward

void transpose_fp8(const TransposeFp8Args& args, cudaStream_t stream) {
  using namespace backward;
  if (args.exponents) launch(group_exponents_kernel, {args.groups, kExponentThreads}, stream, args);
  // Gathered rows are each read several times. Going down the tiles first keeps what they read in L2.
  launch(args.exponents ? transpose_kernel<true> : transpose_kernel<false>,
         {int64_t{args.squares} * ceil_div(args.columns, kTileColumns), kTransposeThreads}, stream, args,
         args.x_row_of_row != nullptr);
}

}  // namespace g8
