// Sharing out the rows that belong to a group, so that a kernel spends nothing on the others.
//
// The grid's second dimension counts slabs, or is 1 if the groups follow one another. Along the first, blocks
// take units of work, whose size is the kernel's own. Only the device knows how many of those there are.
#pragma once

#include <algorithm>

#include "kernels/common/groups.cuh"

namespace g8 {

struct RowRange {
  int first;
  int count;

  __device__ int end() const { return first + count; }
};

class UsedRows {
 public:
  explicit UsedRows(const GroupsView& groups)
      : groups_(groups),
        slabs_(has_slabs(groups.grouping) ? groups.count : 1),
        slab_rows_(groups.rows / slabs_) {}

  int slab_rows() const { return slab_rows_; }

  // Otherwise each block takes one unit. A kernel that is compiled for that alone needs fewer registers.
  bool needs_loop() const { return groups_.values; }

  // For a kernel that has `units` in a full slab.
  LaunchShape launch_shape(int64_t units, dim3 threads, int most_blocks = kMaxBlocks) const {
    const int64_t most = groups_.values ? std::max(most_blocks / slabs_, kMinSlabBlocks) : units;
    LaunchShape shape{std::min(units, most), threads};
    shape.groups = slabs_;
    return shape;
  }

  // With many waves of blocks, the last is a small share of the time. Slabs are often nearly empty, so they
  // get no more blocks than usual.
  LaunchShape shape_in_many_waves(int64_t units, dim3 threads) const {
    const int many_waves = std::min<int>(kManyWavesThreads / (threads.x * threads.y), kManyWavesBlocks);
    return launch_shape(units, threads, slabs_ > 1 ? kMaxBlocks : many_waves);
  }

  // For a kernel whose blocks take `threads.y` whole rows at a time.
  LaunchShape shape_for_whole_rows(dim3 threads) const {
    return shape_in_many_waves(ceil_div(slab_rows_, threads.y), threads);
  }

  // Stands in for pdl_wait(), and gives the rows of this block's slab. Whole warps call it.
  template <bool kLoops = true>
  __device__ __forceinline__ RowRange wait() const {
    if constexpr (!kLoops) {
      pdl_wait();
      return {static_cast<int>(blockIdx.y) * slab_rows_, slab_rows_};
    }
    // Final groups are a layer's, whose next GEMM can load its weights if it starts now. An early read saves
    // a small grid a trip to memory, but it must bypass L1, so a large grid's would queue at one line of L2.
    if (groups_.is_final) pdl_launch_dependents();
    const bool reads_early =
        groups_.is_final && groups_.grouping == Grouping::kOffsets && gridDim.x <= kMaxEarlyBlocks;
    int64_t count = reads_early ? read_early(values(), (groups_.count - 1) * groups_.stride) : slab_rows_;
    pdl_wait();
    if (groups_.values && !reads_early) count = read_count();
    return {static_cast<int>(blockIdx.y) * slab_rows_,
            static_cast<int>(max(int64_t{0}, min(count, int64_t{slab_rows_})))};
  }

  // Calls visit(unit) for this block's share of count_units(), with a block-wide barrier between calls if it
  // `syncs`. With groups, the last units go first: a GEMM that has just written them has left them in L2.
  template <bool kLoops, class Count, class Visit>
  __device__ __forceinline__ void for_each_unit(Count count_units, Visit visit, bool syncs = true) const {
    if constexpr (!kLoops) return visit(blockIdx.x);
    int unit = blockIdx.x, left = 1;
    if (groups_.values) {
      const unsigned units = count_units(), share = ceil_div(units, gridDim.x);
      unit = static_cast<int>(units - blockIdx.x * share) - 1;
      left = min(static_cast<int>(share), unit + 1);
    }
    if (left <= 0) return;
#pragma unroll 1
    while (true) {
      visit(unit--);
      if (--left == 0) return;
      if (syncs) __syncthreads();
    }
  }

 private:
  // Idle blocks take time to launch, but one full slab among many must not be left to a few.
  static constexpr int kMaxBlocks = 2048, kMinSlabBlocks = 32;
  static constexpr int kManyWavesThreads = 1 << 20, kManyWavesBlocks = 8192;
  static constexpr int kMaxEarlyBlocks = 512;

  __device__ IntegerList values() const { return {groups_.values, groups_.is_int64}; }

  __device__ __forceinline__ int64_t read_count() const {
    if (groups_.grouping != Grouping::kSizes)
      return values()[(groups_.grouping == Grouping::kMasked ? blockIdx.y : groups_.count - 1) *
                      groups_.stride];
    unsigned sum = 0;
#pragma unroll 1
    for (int group = (threadIdx.y * blockDim.x + threadIdx.x) % kWarp; group < groups_.count; group += kWarp)
      sum += values()[group * groups_.stride];
    return __reduce_add_sync(kAllLanes, sum);
  }

  GroupsView groups_;
  int slabs_;
  int slab_rows_;
};

}  // namespace g8
