// Padding each group of rows to a multiple of some alignment, and undoing that.
#include <algorithm>

#include "kernels/common/groups.cuh"
#include "kernels/layout/layout.h"

namespace g8 {
namespace layout {

constexpr int kPadThreads = 256;
constexpr int kPadBlocksPerSm = 32;
constexpr int kLoadsInFlight = 4;

// The source row of a target row, or -1 if it is padding.
__device__ __forceinline__ int source_row(const PaddingArgs& args, const GroupTable& table, int row) {
  if (!args.pad) {
    if (row >= table.total_rows()) return -1;
    const int group = table.group_of_row(row);
    return table.units_before(group) * args.alignment + row - table.rows_before(group);
  }
  const int group = table.group_of_unit(static_cast<unsigned>(row) / args.alignment);
  const int in_group = row - table.units_before(group) * args.alignment;
  return in_group < table.rows(group) ? table.rows_before(group) + in_group : -1;
}

template <class Word>
__device__ __forceinline__ Word filled(uint8_t byte) {
  Word word;
  memset(&word, byte, sizeof(Word));
  return word;
}

// Each `lanes` threads copy one piece of a row at a time.
template <class Word>
__global__ void __launch_bounds__(kPadThreads, 1)
    padding_kernel(const __grid_constant__ PaddingArgs args, unsigned lanes, unsigned row_pieces) {
  extern __shared__ int table_storage[];
  __shared__ uint2 scan_totals[kMaxScanWarps];
  pdl_wait();
  const GroupTable table = scan_groups(args.groups, table_storage, scan_totals, kPadThreads,
                                       [&](unsigned rows) { return ceil_div(rows, args.alignment); });
  const bool valid =
      table.total_rows() <= args.groups.rows && table.total_units() <= args.padded_rows / args.alignment;

  for (int group = blockIdx.x * kPadThreads + threadIdx.x; group < args.groups.count;
       group += gridDim.x * kPadThreads) {
    const int end = valid ? table.unit_ends[group] * args.alignment : -1;
    if (args.groups.is_int64) {
      static_cast<int64_t*>(args.padded_ends)[group] = end;
    } else {
      static_cast<int32_t*>(args.padded_ends)[group] = end;
    }
  }

  const Word blank = filled<Word>(valid ? 0 : 0xff);
  const int64_t row_words = args.row_bytes / sizeof(Word);
  const uint64_t pieces = uint64_t{row_pieces} * (args.pad ? args.padded_rows : args.groups.rows);
  for (uint64_t piece = (blockIdx.x * kPadThreads + threadIdx.x) / lanes; piece < pieces;
       piece += gridDim.x * kPadThreads / lanes) {
    const int row = piece / row_pieces, from = valid ? source_row(args, table, row) : -1;
    const int64_t first = (piece - uint64_t{row_pieces} * row) * lanes * kLoadsInFlight + threadIdx.x % lanes;
    const auto* source = reinterpret_cast<const Word*>(static_cast<const uint8_t*>(args.source.data) +
                                                       from * args.source.row_stride);
    auto* target =
        reinterpret_cast<Word*>(static_cast<uint8_t*>(args.target.data) + row * args.target.row_stride);
    Word words[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      words[i] = blank;
      if (from >= 0 && first + i * lanes < row_words) words[i] = source[first + i * lanes];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * lanes < row_words) target[first + i * lanes] = words[i];
    }
  }
}

template <class Word>
bool launch_if_aligned(const PaddingArgs& args, int sm_count, cudaStream_t stream) {
  if (!is_aligned(args.source.data, args.source.row_stride | args.row_bytes, sizeof(Word)) ||
      !is_aligned(args.target.data, args.target.row_stride, sizeof(Word))) {
    return false;
  }
  const int64_t row_loads = ceil_div(args.row_bytes / sizeof(Word), kLoadsInFlight);
  unsigned lanes = 1;
  while (lanes < std::min<int64_t>(row_loads, kWarp)) lanes *= 2;
  const unsigned row_pieces = ceil_div(row_loads, lanes);
  const int64_t threads = int64_t{row_pieces} * lanes * (args.pad ? args.padded_rows : args.groups.rows);
  const int64_t blocks = std::clamp<int64_t>(ceil_div(threads, kPadThreads), 1, sm_count * kPadBlocksPerSm);
  launch(padding_kernel<Word>, {blocks, kPadThreads, table_bytes(args.groups.count)}, stream, args, lanes,
         row_pieces);
  return true;
}

}  // namespace layout

void repad_groups(const PaddingArgs& args, int sm_count, cudaStream_t stream) {
  using layout::launch_if_aligned;
  launch_if_aligned<uint4>(args, sm_count, stream) || launch_if_aligned<uint2>(args, sm_count, stream) ||
      launch_if_aligned<uint32_t>(args, sm_count, stream) ||
      launch_if_aligned<uint16_t>(args, sm_count, stream) ||
      launch_if_aligned<uint8_t>(args, sm_count, stream);
}

}  // namespace g8
