// Transposing rows that are FP8 already, for wgrad. A block stages 128 rows of one group by 256 columns.
//
// A row's gap is how far its exponent lies under its group's largest. The two operands are shifted down by
// that much between them, and then each column of the carrying one is shifted up as far as it goes.
#include "kernels/backward/backward.h"
#include "kernels/common/staged_tile.cuh"
#include "kernels/quantize/scales.cuh"

namespace g8 {
namespace backward {

constexpr int kTileColumns = StagedTile::kRowBytes;
constexpr int kExponentThreads = 1024;
// The other operand has no scales for its columns, so it takes only a few bits, and only of a wide gap.
constexpr int kUnsharedGap = 6, kMaxOthersShare = 4;
constexpr int kMaxGap = 100;  // past which float32 could not hold a shifted value
static_assert(StagedTile::kThreads == kTileColumns);

__global__ void __launch_bounds__(kExponentThreads)
    group_exponents_kernel(const __grid_constant__ TransposeFp8Args args) {
  pdl_wait();
  const GroupExtent extent = args.extents[blockIdx.x];
  for (int column = threadIdx.x; args.column_amax && column < args.columns; column += kExponentThreads)
    args.column_amax[int64_t{blockIdx.x} * args.columns + column] = 0;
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

// What the tile's row `row` is multiplied by.
template <bool kCarries>
__device__ __forceinline__ float row_factor(const TransposeFp8Args& args, const SquarePlace& place, int row) {
  if (row >= place.rows()) return 1;
  const int gap = args.group_exponents[place.group] - args.exponents[place.row(row)];
  const int others_share = min(max(gap - kUnsharedGap, 0), kMaxOthersShare);
  if (kCarries && gap > kMaxGap) return 0;
  return __int_as_float((127 + (kCarries ? others_share - gap : -others_share)) << 23);
}

// Byte `index` of a word, and the next.
__device__ __forceinline__ float2 pair_of(uint32_t word, int index) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(word >> index * 8), __NV_E4M3));
}

// Of the carrying operand, once its rows have been shifted.
__global__ void __launch_bounds__(StagedTile::kThreads, 4)
    column_maxima_kernel(const __grid_constant__ TransposeFp8Args args) {
  __shared__ StagedTile tile;
  __shared__ alignas(kVectorBytes) float factors[StagedTile::kRows];
  pdl_wait();
  const SquarePlace place(args.extents, args.groups, args.squares, block_from_the_end(), args.x_row_of_row);
  if (place.rows() <= 0) return;
  const int first_column = place.across * kTileColumns, own = threadIdx.x;
  tile.load<uint8_t>(args.x, args.x_row_of_row, place, first_column, args.columns);
  if (own < StagedTile::kRows) factors[own] = row_factor<true>(args, place, own);
  StagedTile::wait();

  const Strip strip = tile.strip();
  float maxima[Strip::kBytes] = {};
#pragma unroll
  for (int i = 0; i < Strip::kRows; ++i) {
    const float factor = factors[Strip::first_row() + i];
#pragma unroll
    for (int j = 0; j < Strip::kBytes; j += 2) {
      const float2 pair = pair_of(j < 4 ? strip.rows[i].x : strip.rows[i].y, j % 4);
      maxima[j] = fmaxf(maxima[j], fabsf(pair.x * factor));
      maxima[j + 1] = fmaxf(maxima[j + 1], fabsf(pair.y * factor));
    }
  }
  static_assert(Strip::kLanes == Strip::kBytes);  // so thread t ends with column t's
  uint32_t amax = 0;
#pragma unroll
  for (int j = 0; j < Strip::kBytes; ++j) {
    const uint32_t of_column = quantize::max_over_lanes(__float_as_uint(maxima[j]), Strip::kLanes);
    if (own % Strip::kLanes == j) amax = of_column;
  }
  if (first_column + own < args.columns)
    atomicMax(args.column_amax + int64_t{place.group} * args.columns + first_column + own, amax);
}

__device__ __forceinline__ uint32_t shifted(uint32_t word, float of_row, const float* of_columns) {
  const float2 low = pair_of(word, 0), high = pair_of(word, 2);
  return to_e4m3x4(low.x * of_row * of_columns[0], low.y * of_row * of_columns[1],
                   high.x * of_row * of_columns[2], high.y * of_row * of_columns[3]);
}

template <bool kCarries>
__global__ void __launch_bounds__(StagedTile::kThreads, kCarries ? 3 : 4)
    transpose_kernel(const __grid_constant__ TransposeFp8Args args) {
  __shared__ StagedTile tile;
  __shared__ alignas(kVectorBytes) float factors[StagedTile::kRows],
      column_factors[kCarries ? kTileColumns : 1];
  pdl_wait();
  // The pass for the maxima has left the first tiles in L2.
  const SquarePlace place(args.extents, args.groups, args.squares,
                          kCarries ? blockIdx.x : block_from_the_end(), args.x_row_of_row);
  if (place.rows() <= 0) return;
  const int first_column = place.across * kTileColumns, own = threadIdx.x;
  tile.load<uint8_t>(args.x, args.x_row_of_row, place, first_column, args.columns);
  const float factor = own < StagedTile::kRows ? row_factor<kCarries>(args, place, own) : 1;
  if (own < StagedTile::kRows) factors[own] = factor;
  const int64_t entry = int64_t{place.group} * args.columns + first_column + own;
  const bool has_column = first_column + own < args.columns;
  float scale = 1;
  if constexpr (kCarries) {
    const int byte = quantize::mx_scale_byte(has_column ? args.column_amax[entry] : 0, false);
    const int exponent = args.group_exponents[place.group];
    column_factors[own] = quantize::mx_reciprocal(byte);
    scale = exponent == kNanExponent ? quantize::kQuietNan : ldexpf(1.0f, exponent + byte - 127);
  }
  if (place.first_row == 0 && has_column) args.scale[entry] = scale;
  StagedTile::wait();
  const bool shifts = kCarries || __syncthreads_or(factor != 1);

  const int row = Strip::first_row(), column = first_column + Strip::first_byte();
  if (column >= args.columns || place.first_row + row >= round_up(place.extent.rows, args.alignment)) return;
  Strip strip = tile.strip();
  auto& rows = strip.rows;
  uint8_t* target = static_cast<uint8_t*>(args.transposed.data) + column * args.transposed.row_stride +
                    place.transposed_column() + row;
  const auto store = [&](int first, auto word) {
    if (shifts) {
#pragma unroll
      for (int i = 0; i < Strip::kRows; ++i) {
        const float of_row =
            static_cast<const volatile float*>(factors)[row + i];  // no registers can hold them all
        rows[i].*word = kCarries
                            ? shifted(rows[i].*word, of_row, column_factors + Strip::first_byte() + first)
                            : quantize::shift_word(rows[i].*word, __float2half2_rn(of_row));
      }
    }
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
  const LaunchShape tiles{int64_t{args.squares} * ceil_div(args.columns, kTileColumns), StagedTile::kThreads};
  launch(group_exponents_kernel, {args.groups, kExponentThreads}, stream, args);
  if (args.column_amax) launch(column_maxima_kernel, tiles, stream, args);
  launch(args.column_amax ? transpose_kernel<true> : transpose_kernel<false>, tiles, stream, args);
}

}  // namespace g8
