// Sorting slots by expert. Each warp owns a run of slots, and a row of counters that tell where its next slot
// of each expert goes.
#include <algorithm>

#include "kernels/moe/slots.cuh"

namespace g8 {
namespace moe {

constexpr int kMaxCounters = 3 * kMaxGroups;  // 48 KiB, which needs no opting in
constexpr int kMaxRouteWarps = 16;
constexpr int kMaxRouteBlocks = 64;
constexpr int kWarpSlots = 2 * kWarp;  // the run that a warp aims for
constexpr int kOneBlockSlots = 2048;   // up to here, a second launch costs more than longer runs do

struct RouteShape {
  int warps;
  int blocks;
  int run;

  RouteShape(int slots, int groups) {
    const int wanted = ceil_div(std::max(slots, 1), kWarpSlots);
    warps = std::min({std::max(wanted, ceil_div(groups, kWarp)), kMaxRouteWarps, kMaxCounters / groups - 1});
    blocks = slots <= kOneBlockSlots ? 1 : std::min(ceil_div(wanted, warps), kMaxRouteBlocks);
    run = round_up(ceil_div(slots, warps * blocks), kWarp);
  }
};

// Calls visit(slot, expert) with the whole warp. The expert is -1 where there is none.
template <class Visit>
__device__ __forceinline__ void walk_run(const RouteArgs& args, int run, Visit visit) {
  const int64_t first = int64_t{run} * ((blockIdx.x * blockDim.x + threadIdx.x) / kWarp);
  const int steps =
      ceil_div(static_cast<int>(min(int64_t{run}, max(args.picks.slots - first, int64_t{0}))), kWarp);
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    const int slot = first + step * kWarp + threadIdx.x % kWarp;
    visit(slot, slot < args.picks.slots ? group_of_slot(args.picks, args.groups, slot) : -1);
  }
}

// Leaves in each warp's counters how many slots of each expert the block's earlier warps have, and in
// `totals` how many the block has.
__device__ __forceinline__ void count_block(const RouteArgs& args, int run, int* counters, int* totals) {
  const int warps = blockDim.x / kWarp;
  for (int i = threadIdx.x; i < warps * args.groups; i += blockDim.x) counters[i] = 0;
  __syncthreads();
  pdl_wait();
  walk_run(args, run, [&](int, int expert) {
    if (expert >= 0) atomicAdd(counters + threadIdx.x / kWarp * args.groups + expert, 1);
  });
  __syncthreads();
  for (int expert = threadIdx.x; expert < args.groups; expert += blockDim.x) {
    int sum = 0;
    for (int warp = 0; warp < warps; ++warp) {
      const int count = counters[warp * args.groups + expert];
      counters[warp * args.groups + expert] = sum;
      sum += count;
    }
    totals[expert] = sum;
  }
}

__global__ void __launch_bounds__(kMaxRouteWarps* kWarp)
    count_kernel(const __grid_constant__ RouteArgs args, int run) {
  extern __shared__ int counters[];
  count_block(args, run, counters, args.block_counts + blockIdx.x * args.groups);
}

// One warp turns counts into cumulative ends.
__device__ __forceinline__ void accumulate(int* counts, int groups) {
  const int lane = threadIdx.x;
  int carried = 0;
  for (int first = 0; first < groups; first += kWarp) {
    int sum = first + lane < groups ? counts[first + lane] : 0;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int below = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += below;
    }
    if (first + lane < groups) counts[first + lane] = carried + sum;
    carried += __shfl_sync(kAllLanes, sum, kWarp - 1);
  }
}

__global__ void __launch_bounds__(kMaxRouteWarps* kWarp)
    place_kernel(const __grid_constant__ RouteArgs args, int run) {
  extern __shared__ int counters[];
  const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  int* ends = counters + warps * args.groups;
  count_block(args, run, counters, ends);
  for (int expert = threadIdx.x; gridDim.x > 1 && expert < args.groups; expert += blockDim.x) {
    int before = 0, all = 0;
#pragma unroll 8
    for (int block = 0; block < gridDim.x; ++block) {
      const int count = args.block_counts[block * args.groups + expert];
      before += block < blockIdx.x ? count : 0;
      all += count;
    }
    for (int warp = 0; warp < warps; ++warp) counters[warp * args.groups + expert] += before;
    ends[expert] = all;
  }
  __syncthreads();
  if (threadIdx.x < kWarp) accumulate(ends, args.groups);
  __syncthreads();
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < args.groups; expert += blockDim.x) {
    args.ends[expert] = ends[expert];
  }

  int* placed = counters + threadIdx.x / kWarp * args.groups;
  walk_run(args, run, [&](int slot, int expert) {
    const unsigned alike = __match_any_sync(kAllLanes, expert);
    const int rank = __popc(alike & ((1u << lane) - 1));
    const int row = expert < 0 ? -1 : (expert ? ends[expert - 1] : 0) + placed[expert] + rank;
    __syncwarp();
    if (expert >= 0 && rank == 0) placed[expert] += __popc(alike);
    __syncwarp();
    if (slot >= args.picks.slots) return;
    assign_row(args, slot, row);
    if (slot >= ends[args.groups - 1]) args.slot_of_row[slot] = -1;
  });
}

}  // namespace moe

int64_t route_scratch_words(int slots, int groups) {
  const int blocks = moe::RouteShape(slots, groups).blocks;
  return blocks > 1 ? blocks * groups : 0;
}

void route(const RouteArgs& args, cudaStream_t stream) {
  const moe::RouteShape route(args.picks.slots, args.groups);
  const LaunchShape shape{route.blocks, dim3(route.warps * kWarp), (route.warps + 1) * args.groups * 4};
  if (route.blocks > 1) launch(moe::count_kernel, shape, stream, args, route.run);
  launch(moe::place_kernel, shape, stream, args, route.run);
}

}  // namespace g8
