// A tile on its way through shared memory, so that both reading its rows and writing its transpose move whole
// lines of the cache.
#pragma once

#include "kernels/common/fp8_rows.cuh"
#include "kernels/common/square_place.cuh"

namespace g8 {

// What a thread transposes: 16 rows of 8 bytes. Eight neighbouring lanes hold the whole height of the tile.
struct Strip {
  static constexpr int kRows = kVectorBytes, kBytes = sizeof(uint2), kLanes = kBlockwiseBlock / kRows;
  uint2 rows[kRows];

  __device__ static int first_row() { return threadIdx.x % kLanes * kRows; }
  __device__ static int first_byte() { return threadIdx.x / kLanes * kBytes; }
};

// The same rows of 4 bytes, for a thread that takes its strip in two halves.
struct HalfStrip {
  static constexpr int kBytes = sizeof(uint32_t);
  uint32_t rows[Strip::kRows];

  // The halves of a warp start with different ones, which keeps them on different banks.
  __device__ static int first_byte(int half) {
    return Strip::first_byte() + (half ^ threadIdx.x / 16 % 2) * kBytes;
  }
};

class StagedTile {
 public:
  static constexpr int kRows = kBlockwiseBlock, kRowBytes = 256, kVectors = kRowBytes / kVectorBytes;
  static constexpr int kThreads = Strip::kLanes * kRowBytes / Strip::kBytes;

  // The swizzle spreads over the banks both a strip's lanes, and lanes that take every second vector of a
  // row.
  __device__ __forceinline__ uint4& vector(int row, int index) {
    return vectors_[row][index ^ index / 8 ^ row / Strip::kRows];
  }

  // Starts copying from `first_column` on, of 16-byte aligned rows. Anything outside the group or past
  // `columns` becomes zero. `x_row_of_row` is null, or the row of x that each of the groups' rows is read
  // from.
  template <class Element>
  __device__ __forceinline__ void load(const InputView& x, const int* x_row_of_row, const SquarePlace& place,
                                       int first_column, int columns) {
    constexpr int kPerVector = kVectorBytes / sizeof(Element), kStep = kThreads / kVectors;
    const int index = threadIdx.x % kVectors, first = threadIdx.x / kVectors;
    const int column = first_column + index * kPerVector;
    const auto x_row_of = [&](int row) {
      return row >= place.rows() ? -1 : x_row_of_row ? x_row_of_row[place.row(row)] : place.row(row);
    };
    if (column + kPerVector > columns) {  // cp.async reads whole vectors, which could pass the tensor's end
      constexpr int kSize = sizeof(Element);
#pragma unroll 1
      for (int row = first; row < kRows; row += kStep) {
        const int x_row = column < columns ? x_row_of(row) : -1;
        vector(row, index) = x_row < 0 ? uint4{}
                                       : load_fp8_vector({x.data, x.row_stride * kSize}, x_row,
                                                         column * kSize, columns * kSize);
      }
      return;
    }
    int x_rows[kRows / kStep];
#pragma unroll
    for (int i = 0; i < kRows / kStep; ++i) x_rows[i] = x_row_of(first + i * kStep);
#pragma unroll
    for (int i = 0; i < kRows / kStep; ++i) {
      uint4& target = vector(first + i * kStep, index);
      if (x_rows[i] < 0) {
        target = {};
        continue;
      }
      const Element* source = static_cast<const Element*>(x.data) + x_rows[i] * x.row_stride + column;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                       static_cast<uint32_t>(__cvta_generic_to_shared(&target))),
                   "l"(source)
                   : "memory");
    }
  }

  // The whole block waits until every tile that it is loading has landed.
  __device__ __forceinline__ static void wait() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  }

  __device__ __forceinline__ Strip strip() {
    Strip strip;
    const int index = Strip::first_byte() / kVectorBytes, half = Strip::first_byte() / Strip::kBytes % 2;
    const uint2* first = reinterpret_cast<const uint2*>(&vector(Strip::first_row(), index)) + half;
#pragma unroll
    for (int i = 0; i < Strip::kRows; ++i) strip.rows[i] = first[i * kRowBytes / Strip::kBytes];
    return strip;
  }

  __device__ __forceinline__ HalfStrip half_strip(int half) {
    HalfStrip strip;
    const int byte = HalfStrip::first_byte(half);
    const uint32_t* first =
        reinterpret_cast<const uint32_t*>(&vector(Strip::first_row(), byte / kVectorBytes)) +
        byte % kVectorBytes / HalfStrip::kBytes;
#pragma unroll
    for (int i = 0; i < Strip::kRows; ++i) strip.rows[i] = first[i * kRowBytes / HalfStrip::kBytes];
    return strip;
  }

 private:
  uint4 vectors_[kRows][kVectors];
};

}  // namespace g8
