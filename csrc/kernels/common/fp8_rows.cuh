// Vector access to FP8 rows that start 16-byte aligned and may end anywhere.
#pragma once

#include "kernels/common/views.h"

namespace g8 {

// Bytes past `columns` read as zero.
__device__ __forceinline__ uint4 load_fp8_vector(const InputView& rows, int row, int column, int columns) {
  const uint8_t* source = static_cast<const uint8_t*>(rows.data) + row * rows.row_stride + column;
  if (column + kVectorBytes <= columns) return *reinterpret_cast<const uint4*>(source);
  uint64_t low = 0, high = 0;
#pragma unroll 1
  for (int i = 0; i < columns - column; ++i) {
    const uint64_t byte = static_cast<uint64_t>(source[i]) << i % 8 * 8;
    low |= i < 8 ? byte : 0;
    high |= i < 8 ? 0 : byte;
  }
  return {uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)};
}

__device__ __forceinline__ void store_fp8_vector(const OutputView& rows, int row, int column, int columns,
                                                 uint4 data) {
  uint8_t* target = static_cast<uint8_t*>(rows.data) + row * rows.row_stride + column;
  if (column + kVectorBytes <= columns) {
    *reinterpret_cast<uint4*>(target) = data;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < columns - column; ++i) {
    const uint32_t word = i < 8 ? (i < 4 ? data.x : data.y) : (i < 12 ? data.z : data.w);
    target[i] = word >> i % 4 * 8;
  }
}

}  // namespace g8
