// Offsets or sizes, validated and turned into a GroupExtent for each group.
#include "kernels/backward/backward.h"
#include "kernels/common/groups.cuh"

namespace g8 {
namespace backward {

constexpr int kExtentThreads = 256;

__global__ void __launch_bounds__(kExtentThreads)
    extents_kernel(const __grid_constant__ GroupsView groups, int alignment, GroupExtent* extents) {
  extern __shared__ int table_storage[];
  __shared__ uint2 scan_totals[kMaxScanWarps];
  pdl_wait();
  const auto scan = [&](int unit) {
    return scan_groups(groups, table_storage, scan_totals, kExtentThreads,
                       [=](unsigned rows) { return ceil_div(rows, unit); });
  };
  const GroupTable padded = scan(alignment);
  const bool valid = padded.total_rows() <= groups.rows;
  for (int group = threadIdx.x; group < groups.count; group += kExtentThreads) {
    const int first_row = has_slabs(groups.grouping) ? group * groups.slab_rows() : padded.rows_before(group);
    extents[group] = valid
                         ? GroupExtent{first_row, padded.rows(group), padded.units_before(group) * alignment}
                         : GroupExtent{0, -1};
  }
  __syncthreads();  // the second scan reuses the table
  const GroupTable squares = scan(kBlockwiseBlock);
  for (int group = threadIdx.x; valid && group < groups.count; group += kExtentThreads) {
    extents[group].first_square = squares.units_before(group);
  }
}

}  // namespace backward

void find_extents(const GroupsView& groups, int alignment, GroupExtent* extents, cudaStream_t stream) {
  launch(backward::extents_kernel, {1, backward::kExtentThreads, table_bytes(groups.count)}, stream, groups,
         alignment, extents);
}

}  // namespace g8
