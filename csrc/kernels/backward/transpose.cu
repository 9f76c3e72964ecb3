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
static_assert(StagedTile::kThreads == kTileColumns && kTileColumns == kTransposedColumns);
// Up to this many tiles of one column are usually on the GPU together. A block waits for the others for about
// ten microseconds.
constexpr int kMaxWaitingTiles = 256, kPatientPolls = 16;

__device__ __forceinline__ MaximaProgress& progress_of(const TransposeFp8Args& args, int group, int across) {
  return args.progress[int64_t{group} * ceil_div(args.columns, kTileColumns) + across];
}

__global__ void __launch_bounds__(kExponentThreads)
    group_exponents_kernel(const __grid_constant__ TransposeFp8Args args) {
  pdl_wait();
  const GroupExtent extent = args.extents[blockIdx.x];
  for (int column = threadIdx.x; args.column_amax && column < args.columns; column += kExponentThreads) {
    args.column_amax[int64_t{blockIdx.x} * args.columns + column] = 0;
    if (column % kTileColumns == 0) progress_of(args, blockIdx.x, column / kTileColumns) = {};
  }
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

// A tile, and what each of its rows is multiplied by.
struct ShiftedTile {
  StagedTile bytes;
  float factors[Strip::kRows][Strip::kLanes];

  // Gives the factor that this thread has found, if any, or 1.
  template <bool kCarries>
  __device__ __forceinline__ float load(const TransposeFp8Args& args, const SquarePlace& place) {
    const int own = threadIdx.x;
    bytes.load<uint8_t>(args.x, kCarries ? nullptr : args.x_row_of_row, place, place.across * kTileColumns,
                        args.columns);
    if (own >= StagedTile::kRows) return 1;
    return factors[own % Strip::kRows][own / Strip::kRows] = row_factor<kCarries>(args, place, own);
  }

  // Of a row of the thread's strip. No registers can hold them all.
  __device__ __forceinline__ float factor(int row) const {
    return *static_cast<const volatile float*>(&factors[row][threadIdx.x % Strip::kLanes]);
  }

  // Thread t gets column t's, once the rows have been shifted. An e4m3 magnitude's bits, moved into a
  // bfloat16's fields, are that magnitude times 2^-120.
  __device__ __forceinline__ uint32_t column_amax() {
    static_assert(Strip::kLanes == Strip::kBytes);
    uint32_t amax = 0;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const HalfStrip strip = bytes.half_strip(half);
      __nv_bfloat162 maxima[2] = {};  // of bytes 0 and 2, and of 1 and 3
#pragma unroll
      for (int i = 0; i < Strip::kRows; ++i) {
        const auto twice =
            bit_cast<__nv_bfloat162>(__byte_perm(__float_as_uint(factor(i) * 0x1p120f), 0, 0x3232));
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const uint32_t tiny = (odd ? strip.rows[i] >> 4 : strip.rows[i] << 4) & 0x07f007f0;
          maxima[odd] = __hmax2(maxima[odd], __hmul2(bit_cast<__nv_bfloat162>(tiny), twice));
        }
      }
#pragma unroll
      for (int i = 0; i < 6; ++i)
        maxima[i % 2] = __hmax2(maxima[i % 2], __shfl_xor_sync(kAllLanes, maxima[i % 2], 1 << i / 2));
      const unsigned byte = threadIdx.x - HalfStrip::first_byte(half);
      const uint32_t pair = byte % 2 ? bit_cast<uint32_t>(maxima[1]) : bit_cast<uint32_t>(maxima[0]);
      if (byte < HalfStrip::kBytes) amax = byte / 2 ? pair & 0xffff0000 : pair << 16;
    }
    return amax;
  }
};

// Leaves the block's own tile staged, and gives thread t the maximum of column t over the whole group.
//
// The blocks of those columns each add their tile's maxima and wait for the rest, so that x is read once.
// Some may be unable to start until others end. So a block that has waited too long joins a sweep of all the
// tiles, and then waits only for blocks that are running.
__device__ __forceinline__ uint32_t group_column_amax(const TransposeFp8Args& args, const SquarePlace& place,
                                                      ShiftedTile& tile) {
  __shared__ int next_tile;  // or -1 once the maxima are final
  const int tiles = place.group_squares(), column = place.across * kTileColumns + threadIdx.x;
  uint32_t* amax = args.column_amax + int64_t{place.group} * args.columns + column;
  MaximaProgress& progress = progress_of(args, place.group, place.across);
  const auto are_final = [&] {
    const volatile MaximaProgress& seen = progress;
    return (seen.own_tiles == tiles) | (seen.swept_tiles == tiles);
  };
  SquarePlace staged = place;
  bool sweeps = false;
#pragma unroll 1
  for (;; sweeps = true) {
    tile.load<true>(args, staged);
    StagedTile::wait();
    const uint32_t of_tile = tile.column_amax();
    if (tiles == 1) return of_tile;
    if (column < args.columns) atomicMax(amax, of_tile);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(sweeps ? &progress.swept_tiles : &progress.own_tiles, 1);
      bool is_done = are_final();
      for (int polls = sweeps || tiles > kMaxWaitingTiles ? 0 : kPatientPolls; polls > 0 && !is_done; --polls)
        __nanosleep(200), is_done = are_final();
      const int taken = is_done ? tiles : atomicAdd(&progress.taken_tiles, 1);
      while (taken >= tiles && !is_done) is_done = are_final();
      __threadfence();
      next_tile = is_done ? -1 : taken;
    }
    __syncthreads();
    if (next_tile < 0) break;
    staged.first_row = next_tile * StagedTile::kRows;
  }
  if (sweeps) tile.load<true>(args, place);
  return column < args.columns ? __ldcg(amax) : 0;
}

__device__ __forceinline__ uint32_t shifted(uint32_t word, float of_row, float4 of_columns) {
  const float2 low = e4m3x2_to_float2(word), high = e4m3x2_to_float2(word >> 16);
  return to_e4m3x4(low.x * of_row * of_columns.x, low.y * of_row * of_columns.y,
                   high.x * of_row * of_columns.z, high.y * of_row * of_columns.w);
}

// sm_120 has no shared memory for six blocks, and their share of its registers would be too small.
#if __CUDA_ARCH__ >= 1200
constexpr int kCarryingBlocks = 5;
#else
constexpr int kCarryingBlocks = 6;
#endif

template <bool kCarries>
__global__ void __launch_bounds__(StagedTile::kThreads, kCarries ? kCarryingBlocks : 5)
    transpose_kernel(const __grid_constant__ TransposeFp8Args args) {
  __shared__ ShiftedTile tile;
  __shared__ alignas(kVectorBytes) float column_factors[kCarries ? kTileColumns : 1];
  pdl_wait();
  SquarePlace place(args.extents, args.groups, args.squares, kCarries ? blockIdx.x : block_from_the_end(),
                    !kCarries && args.x_row_of_row);
  if (place.rows() <= 0) return;
  if (kCarries) place.go_down_within_group(ceil_div(args.columns, kTileColumns));
  const int first_column = place.across * kTileColumns, own = threadIdx.x;
  float scale = 1, factor = 1;
  if constexpr (kCarries) {
    const int byte = quantize::mx_scale_byte(group_column_amax(args, place, tile), false);
    const int exponent = args.group_exponents[place.group];
    column_factors[own] = quantize::mx_reciprocal(byte);
    scale = exponent == kNanExponent ? quantize::kQuietNan : ldexpf(1.0f, exponent + byte - 127);
  } else {
    factor = tile.load<false>(args, place);
  }
  if (place.first_row == 0 && first_column + own < args.columns)
    args.scale[int64_t{place.group} * args.columns + first_column + own] = scale;
  StagedTile::wait();
  const bool shifts = kCarries || __syncthreads_or(factor != 1);

  if (place.first_row + Strip::first_row() >= round_up(place.extent.rows, args.alignment)) return;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const int byte = HalfStrip::first_byte(half), column = first_column + byte;
    HalfStrip strip = tile.bytes.half_strip(half);
    auto& rows = strip.rows;
    if constexpr (kCarries) {
      const float4 of_columns = reinterpret_cast<const float4&>(column_factors[byte]);
#pragma unroll
      for (int i = 0; i < Strip::kRows; ++i) rows[i] = shifted(rows[i], tile.factor(i), of_columns);
    } else if (shifts) {
#pragma unroll
      for (int i = 0; i < Strip::kRows; ++i)
        rows[i] = quantize::shift_word(rows[i], __float2half2_rn(tile.factor(i)));
    }
#pragma unroll
    for (int i = 0; i < Strip::kRows; i += 4) transpose_words(rows[i], rows[i + 1], rows[i + 2], rows[i + 3]);
    uint8_t* target = static_cast<uint8_t*>(args.transposed.data) + column * args.transposed.row_stride +
                      place.transposed_column() + Strip::first_row();
#pragma unroll
    for (int i = 0; i < HalfStrip::kBytes; ++i, target += args.transposed.row_stride) {
      const uint4 vector{rows[i], rows[4 + i], rows[8 + i], rows[12 + i]};
      if (column + i >= args.columns) continue;
      if (!kCarries && args.x_row_of_row) {
        __stcs(reinterpret_cast<uint4*>(target), vector);  // which leaves L2 to the rows that are read again
      } else {
        *reinterpret_cast<uint4*>(target) = vector;
      }
    }
  }
}

}  // namespace backward

void transpose_fp8(const TransposeFp8Args& args, cudaStream_t stream) {
  using namespace backward;
  const LaunchShape tiles{int64_t{args.squares} * ceil_div(args.columns, kTileColumns), StagedTile::kThreads};
  launch(group_exponents_kernel, {args.groups, kExponentThreads}, stream, args);
  launch(args.column_amax ? transpose_kernel<true> : transpose_kernel<false>, tiles, stream, args);
}

}  // namespace g8
