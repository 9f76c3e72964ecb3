// Offsets or sizes, validated and turned into a GroupSpan for each group.
#include "kernels/backward.h"
#include "kernels/groups.cuh"

namespace g8 {
namespace backward {

constexpr int kSpanThreads = 256;

__global__ void __launch_bounds__(kSpanThreads)
    spans_kernel(const __grid_constant__ GroupsView groups, int alignment, GroupSpan* spans) {
  extern __shared__ int table_storage[];
  __shared__ uint2 scan_totals[kMaxScanWarps];
  await_earlier_kernels();
  const auto scan = [&](int unit) {
    return scan_groups(groups, table_storage, scan_totals, kSpanThreads,
                       [=](unsigned rows) { return ceil_div(rows, unit); });
  };
  const GroupTable padded = scan(alignment);
  const bool valid = padded.total_rows() <= groups.rows;
  for (int group = threadIdx.x; group < groups.count; group += kSpanThreads) {
    const int first_row = has_slabs(groups.grouping) ? group * groups.slab_rows() : padded.rows_before(group);
    spans[group] = valid ? GroupSpan{first_row, padded.rows(group), padded.units_before(group) * alignment}
                         : GroupSpan{0, -1};
  }
  __syncthreads();  // the second scan reuses the table
  const GroupTable squares = scan(kBlockwiseBlock);
  for (int group = threadIdx.x; valid && group < groups.count; group += kSpanThreads) {
    spans[group].first_square = squares.units_before(group);
  }
}

}  // namespace backward

void find_spans(const GroupsView& groups, int alignment, GroupSpan* spans, cudaStream_t stream) {
  launch(backward::spans_kernel, {1, backward::kSpanThreads, table_bytes(groups.count)}, stream, groups,
         alignment, spans);
}

}  // namespace g8
