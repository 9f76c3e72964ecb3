// Reading offsets and sizes on the device. Nothing here trusts their values.
#pragma once

#include "core/schedule.h"
#include "kernels/launch.cuh"
#include "kernels/views.h"

namespace g8 {

// Bypasses L1, so that a read ahead of the earlier kernels leaves no stale copy behind.
__device__ __forceinline__ int64_t group_value(const GroupsView& groups, int group) {
  const int64_t index = group * groups.stride;
  return groups.is_int64 ? __ldcg(static_cast<const int64_t*>(groups.values) + index)
                         : __ldcg(static_cast<const int32_t*>(groups.values) + index);
}

// A group's rows, or more than any tensor has if its entry is out of range.
__device__ __forceinline__ unsigned group_rows(const GroupsView& groups, int group) {
  if (groups.grouping == Grouping::kUniform) return groups.slab_rows();
  uint64_t rows = group_value(groups, group);
  if (groups.grouping == Grouping::kOffsets && group > 0) rows -= group_value(groups, group - 1);
  const unsigned available = groups.grouping == Grouping::kMasked ? groups.slab_rows() : groups.rows;
  return rows > available ? INT32_MAX : rows;
}

__device__ __forceinline__ unsigned saturating_add(unsigned a, unsigned b) {
  return min(a + b, static_cast<unsigned>(INT32_MAX));
}

inline constexpr int kMaxScanWarps = 12;

// The whole block fills `storage` (table_bytes of shared memory) with the table of the groups' rows and
// of units_of(rows). The groups are valid if and only if the table's total rows fit in groups.rows.
template <class UnitsOf>
__device__ __forceinline__ GroupTable scan_groups(const GroupsView& groups, int* storage,
                                                  uint2 (&warp_totals)[kMaxScanWarps], int threads,
                                                  UnitsOf units_of) {
  int* row_ends = storage;
  int* unit_ends = storage + groups.count;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int share = ceil_div(groups.count, threads);
  const int begin = threadIdx.x * share, end = min(begin + share, groups.count);
  const auto add = [](uint2 a, uint2 b) { return uint2{saturating_add(a.x, b.x), a.y + b.y}; };
  const auto from_below = [](uint2 value, int distance) {
    return uint2{__shfl_up_sync(kAllLanes, value.x, distance), __shfl_up_sync(kAllLanes, value.y, distance)};
  };

  uint2 sum{0, 0};
#pragma unroll 1
  for (int group = begin; group < end; ++group) {
    const unsigned rows = group_rows(groups, group);
    sum = add(sum, {rows, static_cast<unsigned>(units_of(min(rows, groups.rows)))});
    row_ends[group] = sum.x;
    unit_ends[group] = sum.y;
  }
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const uint2 below = from_below(sum, distance);
    if (lane >= distance) sum = add(sum, below);
  }
  if (lane == kWarp - 1) warp_totals[warp] = sum;
  uint2 before = from_below(sum, 1);
  if (lane == 0) before = {0, 0};
  __syncthreads();

  if (begin < end) {
    for (int earlier = 0; earlier < warp; ++earlier) before = add(before, warp_totals[earlier]);
  }
#pragma unroll 1
  for (int group = begin; group < end; ++group) {
    row_ends[group] = saturating_add(row_ends[group], before.x);
    unit_ends[group] += before.y;
  }
  __syncthreads();
  return {row_ends, unit_ends, groups.count};
}

// Tells the rows that belong to a group from those that may hold anything. A whole warp constructs it.
class UsedRows {
 public:
  __device__ explicit UsedRows(const GroupsView& groups) : groups_(groups), end_(groups.rows) {
    if (groups.grouping == Grouping::kOffsets) end_ = group_value(groups, groups.count - 1);
    if (groups.grouping == Grouping::kSizes) {
      unsigned sum = 0;
      for (int group = threadIdx.x % kWarp; group < groups.count; group += kWarp) {
        sum += group_value(groups, group);
      }
      end_ = __reduce_add_sync(kAllLanes, sum);
    }
  }

  __device__ bool contains(int row) const {
    if (groups_.grouping != Grouping::kMasked) return row < end_;
    const int slab = groups_.slab_rows();
    return row % slab < group_value(groups_, row / slab);
  }

 private:
  const GroupsView& groups_;
  int64_t end_;
};

}  // namespace g8
