// Transposing rows that are FP8 already, for wgrad. A block stages 128 rows of one group by 256 columns.
#include "kernels/backward/backward.h"
#include "kernels/common/staged_tile.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace backward {

constexpr int kTileColumns = StagedTile::kRowBytes;
constexpr int kExponentThreads = 1024;
static_assert(StagedTile::kThreads == kTileColumns);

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
__global__ void __launch_bounds__(StagedTile::kThreads, kShifts ? 3 : 4)
    transpose_kernel(const __grid_constant__ TransposeFp8Args args) {
  __shared__ StagedTile tile;
  __shared__ alignas(kVectorBytes) __half2 factors[kShifts ? StagedTile::kRows : 1];
  pdl_wait();
  const SquarePlace place(args.extents, args.groups, args.squares, block_from_the_end(), args.x_row_of_row);
  if (place.rows() <= 0) return;
  const int first_column = place.across * kTileColumns, own = threadIdx.x;
  tile.load<uint8_t>(args.x, args.x_row_of_row, place, first_column, args.columns);
  const int exponent = kShifts ? args.group_exponents[place.group] : 0;
  if (kShifts && own < StagedTile::kRows) {
    factors[own] = __float2half2_rn(
        own < place.rows() ? quantize::shift_factor(args.exponents[place.row(own)] - exponent) : 0);
  }
  if (place.first_row == 0 && first_column + own < args.columns) {
    args.scale[int64_t{place.group} * args.columns + first_column + own] =
        exponent == kNanExponent ? quantize::kQuietNan : ldexpf(1.0f, exponent);
  }
  StagedTile::wait();

  const int row = Strip::first_row(), column = first_column + Strip::first_byte();
  if (column >= args.columns || place.first_row + row >= round_up(place.extent.rows, args.alignment)) return;
  Strip strip = tile.strip();
  auto& rows = strip.rows;
#pragma unroll
  for (int i = 0; kShifts && i < Strip::kRows; ++i)
    rows[i] = {quantize::shift_word(rows[i].x, factors[row + i]),
               quantize::shift_word(rows[i].y, factors[row + i])};
  uint8_t* target = static_cast<uint8_t*>(args.transposed.data) + column * args.transposed.row_stride +
                    place.transposed_column() + row;
  const auto store = [&](int first, auto word) {
#pragma unroll
    for (int i = 0; i < Strip::kRows; i += 4)
      transpose_words(rows[i].*word, rows[i + 1].*word, rows[i + 2].*word, rows[i + 3].*word);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + first + i >= args.columns) continue;
      *reinterpret_cast<uint4*>(target + (first + i) * args.transposed.row_stride) = {
          rows[i].*word, rows[4 + i].*word, rows[8 + i].*word, rows[12 + i].*word};
    }
  };
  store(0, &uint2::x), store(4, &uint2::y);
}

}  // namespace backward

void transpose_fp8(const TransposeFp8Args& args, cudaStream_t stream) {
  using namespace backward;
  if (args.exponents) launch(group_exponents_kernel, {args.groups, kExponentThreads}, stream, args);
  launch(args.exponents ? transpose_kernel<true> : transpose_kernel<false>,
         {int64_t{args.squares} * ceil_div(args.columns, kTileColumns), StagedTile::kThreads}, stream, args);
}

}  // namespace g8
