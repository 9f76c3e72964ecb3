// The 128x4 layout of MX scales that Blackwell's MMAs read.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace g8 {

inline constexpr int kBlockedRows = 128;
inline constexpr int kBlockedColumns = 4;
inline constexpr int kBlockedTileBytes = kBlockedRows * kBlockedColumns;

// The byte that holds entry (row, column) of a matrix that is `column_tiles` tiles wide.
G8_HOST_DEVICE constexpr int64_t blocked_offset(int64_t row, int column, int column_tiles) {
  const int64_t tile = row / kBlockedRows * column_tiles + column / kBlockedColumns;
  return tile * kBlockedTileBytes + row % 32 * 16 + row % kBlockedRows / 32 * 4 + column % kBlockedColumns;
}

}  // namespace g8
