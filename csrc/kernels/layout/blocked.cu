// MX scales to and from the 128x4 blocked layout.
#include <algorithm>

#include "core/blocked_layout.h"
#include "kernels/common/groups.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/layout/layout.h"

namespace g8 {
namespace layout {

constexpr int kBlockedThreads = 256;
constexpr int kBlockedBlocksPerSm = 8;

// Where an entry lies in the blocked buffer, or -1 if it is in no group. The table's units are tiles.
__device__ __forceinline__ int64_t blocked_position(const BlockedArgs& args, const GroupTable& table, int row,
                                                    int column) {
  const int along = args.groups_along_rows ? row : column;
  if (along >= table.total_rows()) return -1;
  const int group = table.group_of_row(along), in_group = along - table.rows_before(group);
  const int tiles_across =
      args.groups_along_rows ? ceil_div(args.columns, kBlockedColumns) : ceil_div(args.rows, kBlockedRows);
  const int64_t start = int64_t{table.units_before(group)} * tiles_across * kBlockedTileBytes;
  return start + (args.groups_along_rows ? blocked_offset(in_group, column, tiles_across)
                                         : blocked_offset(row, in_group, table.units(group)));
}

__global__ void __launch_bounds__(kBlockedThreads, 1)
    blocked_kernel(const __grid_constant__ BlockedArgs args) {
  extern __shared__ int table_storage[];
  __shared__ uint2 scan_totals[kMaxScanWarps];
  pdl_wait();
  const int tile = args.groups_along_rows ? kBlockedRows : kBlockedColumns;
  const GroupTable table = scan_groups(args.groups, table_storage, scan_totals, kBlockedThreads,
                                       [&](unsigned size) { return ceil_div(size, tile); });
  const bool valid = table.total_rows() <= args.groups.rows;
  const int64_t first = blockIdx.x * kBlockedThreads + threadIdx.x, step = gridDim.x * kBlockedThreads;
  if (!valid && args.to_blocked) {
    for (int64_t index = first; index < args.blocked_bytes; index += step) args.blocked[index] = kE8m0Nan;
    return;
  }
  for (int64_t index = first; index < int64_t{args.rows} * args.columns; index += step) {
    const int row = index / args.columns, column = index % args.columns;
    const int64_t position = valid ? blocked_position(args, table, row, column) : -1;
    uint8_t& plain =
        static_cast<uint8_t*>(args.plain.data)[row * args.plain.row_stride + column * args.plain.k_stride];
    const bool present = position >= 0 && position < args.blocked_bytes;
    if (!args.to_blocked) {
      // A buffer that ends before an entry is as wrong as a bad offset.
      plain = present ? args.blocked[position] : valid && position < 0 ? 0 : kE8m0Nan;
    } else if (present) {
      args.blocked[position] = plain;
    }
  }
}

}  // namespace layout

void convert_blocked(const BlockedArgs& args, int sm_count, cudaStream_t stream) {
  using namespace layout;
  if (args.to_blocked)
    check_cuda(cudaMemsetAsync(args.blocked, 0, args.blocked_bytes, stream), "clearing the padding");
  const int64_t blocks = std::clamp<int64_t>(ceil_div(int64_t{args.rows} * args.columns, kBlockedThreads), 1,
                                             sm_count * kBlockedBlocksPerSm);
  launch(blocked_kernel, {blocks, kBlockedThreads, table_bytes(args.groups.count)}, stream, args);
}

}  // namespace g8
