// Giving slots their rows, and routing a few of them inside another kernel.
#pragma once

#include "kernels/common/groups.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/moe/moe.h"

namespace g8::moe {

// A negative row stands for none.
__device__ __forceinline__ void assign_row(const RouteArgs& args, int slot, int row) {
  args.row_of_slot[slot] = row;
  if (row < 0) return;
  args.slot_of_row[row] = slot;
  if (args.row_weights) args.row_weights[row] = load_float(args.slot_weights, args.weight_dtype, slot);
}

// Routing with no pass of its own, for at most kMaxSelfRoutedSlots. A slot's key is its group and then its
// number, so its row is the count of smaller keys. Each block holds all the keys, and counts for what it
// needs.
class SlotKeys {
 public:
  // The whole block constructs it, in `storage` of one int for each slot.
  __device__ __forceinline__ SlotKeys(const RouteArgs& args, int* storage) : args_(args), keys_(storage) {
#pragma unroll 4
    for (int slot = threadIdx.x; slot < args.picks.slots; slot += blockDim.x) {
      const int group = group_of_slot(args.picks, args.groups, slot);
      storage[slot] = group < 0 ? kDropped : group * kMaxSelfRoutedSlots + slot;
    }
    __syncthreads();
  }

  // A whole warp calls each of these. They write their part of the routing.
  __device__ __forceinline__ int place_slot(int slot) const {
    const int row = keys_[slot] == kDropped ? -1 : count_below(keys_[slot]);
    if (threadIdx.x % kWarp == 0) assign_row(args_, slot, row);
    return row;
  }

  __device__ __forceinline__ void end_group(int group) const {
    const int lane = threadIdx.x % kWarp, end = count_below((group + 1) * kMaxSelfRoutedSlots);
    if (lane == 0) args_.ends[group] = end;
    for (int row = end + lane; group == args_.groups - 1 && row < args_.picks.slots; row += kWarp)
      args_.slot_of_row[row] = -1;
  }

 private:
  static constexpr int kDropped = INT32_MAX;

  __device__ __forceinline__ int count_below(int key) const {
    int count = 0;
#pragma unroll 8
    for (int slot = threadIdx.x % kWarp; slot < args_.picks.slots; slot += kWarp) count += keys_[slot] < key;
    return __reduce_add_sync(kAllLanes, count);
  }

  const RouteArgs& args_;
  const int* keys_;
};

}  // namespace g8::moe
