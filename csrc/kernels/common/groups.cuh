// Reading offsets and sizes on the device. Nothing here trusts their values.
#pragma once

#include "core/schedule.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/views.h"

namespace g8 {

// A read before pdl_wait(). It bypasses L1, so that it neither finds a stale copy there nor leaves one.
__device__ __forceinline__ int64_t read_early(const IntegerList& list, int64_t index) {
  return list.is_int64 ? __ldcg(static_cast<const int64_t*>(list.data) + index)
                       : __ldcg(static_cast<const int32_t*>(list.data) + index);
}

// -1 if the slot's id names none.
template <bool kEarly = false>
__device__ __forceinline__ int group_of_slot(const ExpertIds& picks, int groups, int slot) {
  const auto read = [](const IntegerList& list, int64_t index) {
    return kEarly ? read_early(list, index) : list[index];
  };
  int64_t id = read(picks.ids, slot);
  if (picks.map.data) id = id >= 0 && id < picks.map_size ? read(picks.map, id) : -1;
  return id >= 0 && id < groups ? static_cast<int>(id) : -1;
}

inline constexpr int kGroupsAtOnce = 4;

// Calls visit(group, rows) for this thread's run of the groups. A group whose entry is out of range has more
// rows than any tensor. Loads are batched, since their latency is most of a small call's start-up.
template <class Visit>
__device__ __forceinline__ void for_each_own_group(const GroupsView& groups, int begin, int end,
                                                   Visit visit) {
  const bool is_uniform = groups.grouping == Grouping::kUniform,
             is_offsets = groups.grouping == Grouping::kOffsets;
  const unsigned available = has_slabs(groups.grouping) ? groups.slab_rows() : groups.rows;
#pragma unroll 1
  for (int first = begin; first < end; first += kGroupsAtOnce) {
    int64_t values[1 + kGroupsAtOnce] = {};  // from the group before `first`
    const auto load = [&](const auto* source) {
      source += (first - 1) * groups.stride;
#pragma unroll
      for (int i = 0; i <= kGroupsAtOnce; ++i, source += groups.stride) {
        if (i == 0 ? first > 0 && is_offsets : first + i <= end) values[i] = __ldcg(source);
      }
    };
    if (groups.is_int64) {
      load(static_cast<const int64_t*>(groups.values));
    } else if (!is_uniform) {
      load(static_cast<const int32_t*>(groups.values));
    }
#pragma unroll
    for (int i = 0; i < kGroupsAtOnce; ++i) {
      if (first + i >= end) break;
      const uint64_t rows = is_uniform ? available : uint64_t(values[i + 1]) - (is_offsets ? values[i] : 0);
      visit(first + i, rows > available ? INT32_MAX : static_cast<unsigned>(rows));
    }
  }
}

__device__ __forceinline__ unsigned saturating_add(unsigned a, unsigned b) {
  return min(a + b, static_cast<unsigned>(INT32_MAX));
}

inline constexpr int kMaxScanWarps = 12;

// A barrier for the block's first `threads` threads.
__device__ __forceinline__ void sync_threads(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

__device__ __forceinline__ GroupTable table_in(const int* storage, int groups) {
  return {storage, storage + groups, groups};
}

// The first and the end of the groups that this thread looks after. A long run has an odd length, which keeps
// a warp's threads in different banks of shared memory.
__device__ __forceinline__ int2 own_groups(const GroupsView& groups, int threads) {
  const int least = ceil_div(static_cast<unsigned>(groups.count), threads);
  const int share = least | (least > kGroupsAtOnce), begin = threadIdx.x * share;
  return {begin, min(begin + share, groups.count)};
}

// The whole block counts each group's slots into `storage`, before pdl_wait().
__device__ __forceinline__ void count_slots(const ExpertIds& picks, int groups, int* storage) {
  int group = threadIdx.x < picks.slots ? group_of_slot<true>(picks, groups, threadIdx.x) : -1;
#pragma unroll 1
  for (int i = threadIdx.x; i < groups; i += blockDim.x) storage[i] = 0;
  __syncthreads();
#pragma unroll 1
  for (int next = threadIdx.x + blockDim.x; next - blockDim.x < picks.slots; next += blockDim.x) {
    if (group >= 0) atomicAdd(storage + group, 1);
    group = next < picks.slots ? group_of_slot<true>(picks, groups, next) : -1;
  }
  __syncthreads();
}

// The block's first `threads` threads fill `storage` (table_bytes of shared memory) with the table of the
// groups' rows and of units_of(rows). The groups are valid if and only if its total rows fit in groups.rows.
// If `is_counted`, count_slots() has left each group's rows in `storage`, and the groups' values are not
// read.
template <class UnitsOf>
__device__ __forceinline__ GroupTable scan_groups(const GroupsView& groups, int* storage,
                                                  uint2 (&warp_totals)[kMaxScanWarps], int threads,
                                                  UnitsOf units_of, bool is_counted = false) {
  int* row_ends = storage;
  int* unit_ends = storage + groups.count;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const auto [begin, end] = own_groups(groups, threads);
  const auto add = [](uint2 a, uint2 b) { return uint2{saturating_add(a.x, b.x), a.y + b.y}; };
  const auto from_below = [](uint2 value, int distance) {
    return uint2{__shfl_up_sync(kAllLanes, value.x, distance), __shfl_up_sync(kAllLanes, value.y, distance)};
  };

  uint2 sum{0, 0};
  const auto append = [&](int group, unsigned rows) {
    sum = add(sum, {rows, static_cast<unsigned>(units_of(min(rows, groups.rows)))});
    row_ends[group] = sum.x;
    unit_ends[group] = sum.y;
  };
  if (is_counted) {
#pragma unroll 1
    for (int group = begin; group < end; ++group) append(group, row_ends[group]);
  } else {
    for_each_own_group(groups, begin, end, append);
  }
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const uint2 below = from_below(sum, distance);
    if (lane >= distance) sum = add(sum, below);
  }
  if (lane == kWarp - 1) warp_totals[warp] = sum;
  uint2 before = from_below(sum, 1);
  if (lane == 0) before = {0, 0};
  sync_threads(threads);

  // The sum of the rows may pass 32 bits, which the sum of their upper bits tells.
  const uint2 earlier = lane < warp ? warp_totals[lane] : uint2{0, 0};
  const bool saturates = __reduce_add_sync(kAllLanes, earlier.x >> 8) > INT32_MAX >> 8;
  const unsigned rows_before = min(__reduce_add_sync(kAllLanes, earlier.x), static_cast<unsigned>(INT32_MAX));
  before = add(before, {saturates ? INT32_MAX : rows_before, __reduce_add_sync(kAllLanes, earlier.y)});
#pragma unroll 1
  for (int group = begin; group < end; ++group) {
    row_ends[group] = saturating_add(row_ends[group], before.x);
    unit_ends[group] += before.y;
  }
  sync_threads(threads);
  return table_in(storage, groups.count);
}

// Whether a new scan would give `table`. The block's first `threads` threads call this together.
__device__ __forceinline__ bool still_describes(const GroupTable& table, const GroupsView& groups,
                                                int threads) {
  const auto [begin, end] = own_groups(groups, threads);
  int same = true;
  for_each_own_group(groups, begin, end, [&](int group, unsigned rows) {
    same &= table.row_ends[group] == saturating_add(table.rows_before(group), rows);
  });
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; bar.red.and.pred p, 2, %1, p; selp.s32 %0, 1, 0, p; }"
               : "+r"(same)
               : "r"(threads)
               : "memory");
  return same;
}

// The group that a run of 128 rows belongs to, where runs restart at each group. Past the last run, it is the
// last. A whole warp calls this: a block can load nothing until it knows, so the lanes search 32 ways.
__device__ __forceinline__ int group_of_square(const GroupExtent* extents, int groups, int square) {
  const int lane = threadIdx.x % kWarp;
  int group = 0;
  for (int span = groups; span > 1;) {
    const int step = ceil_div(span, kWarp);
    const bool has_begun = lane * step < span && extents[group + lane * step].first_square <= square;
    const int skipped = __popc(__ballot_sync(kAllLanes, has_begun) >> 1) * step;
    group += skipped;
    span = min(step, span - skipped);
  }
  return group;
}

}  // namespace g8
