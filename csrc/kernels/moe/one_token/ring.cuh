// Streaming a block's weights: its share of up's, and then its columns of down's, through one ring.
//
// In up a step is one unit, whose K the team's four warps share. In down it is
// eight row groups. Each warp loads the 16 rows that it multiplies, as soon as it has multiplied the last.
#pragma once

#include "kernels/moe/one_token/share.cuh"

namespace g8::one_token {

// A warp's rows within a step.
struct WarpRows {
  unsigned first_group;  // of the block's row groups
  unsigned k;            // where its run of K starts
};

// Where a warp's two row groups of a step come from.
struct Source {
  bool exists, is_up;
  bool is_tail;  // K ends inside one of its slices
  int k;
  int row_groups;  // that lie within the weight
  int picks[2], rows[2];
};

// Each warp has its own copy.
template <Scaling kScaling>
class Ring {
  static constexpr int kDepth = weights_per_byte(kScaling);  // steps that a team has in flight
  static constexpr bool kIsPacked = kDepth > 1;
  static constexpr int kLoadedGroupBytes = kGroupBytes / kDepth;

 public:
  __device__ Ring(const Params& params, const Picks& picks, const DownShare& down)
      : params_(params), picks_(picks), down_(down), warp_(sm90::uniform(threadIdx.x / kWarp)) {}

  __device__ static void init_barriers(const Params& params) {
    if (threadIdx.x < kMaxRingSteps) control_of(params).full[threadIdx.x].init(kStepWarps);
    if (kIsPacked && threadIdx.x == 0) control_of(params).scales_full.init(1);
    cutlass::arch::fence_barrier_init();
  }

  // Goes to the start of a share, and gives its first step for fill(). It needs only the count of the picks.
  __device__ __forceinline__ Source aim(const UpShare& up) {
    first_unit_ = up.first;
    up_steps_ = up.units * params_.up_chunks.value;
    steps_ = up_steps_ + ceil_div(down_.row_groups(picks_.count), 2 * kStepWarps) * params_.down_stages.value;
    step_ = team();
    return source(step_);
  }

  __device__ __forceinline__ void fill(const Source& first) const {
    load(first, 0);
    if constexpr (kDepth > 1) load(source(step_ + kTeams), 1);
  }

  // Waits for the steps in flight and drops them, so that the ring can start again.
  __device__ __forceinline__ void drain() {
#pragma unroll 1
    for (int ahead = 0; ahead < kDepth && !is_done(); ++ahead, step_ += kTeams, ++turn_) wait();
  }

  __device__ bool is_in_up() const { return step_ < up_steps_; }
  __device__ bool is_done() const { return step_ >= steps_; }
  __device__ unsigned team() const { return warp_ / kStepWarps; }
  __device__ unsigned warp_in_team() const { return warp_ % kStepWarps; }

  __device__ WarpRows up_rows() const { return up_rows(step_); }
  __device__ WarpRows down_rows() const { return down_rows(step_); }

  __device__ uint8_t* weights(int ahead = 0) const {
    return shared_at<uint8_t>(place(ahead) * (kStepBytes / kDepth));
  }
  __device__ uint8_t* own_weights(int ahead = 0) const {
    return weights(ahead) + warp_in_team() * 2 * kLoadedGroupBytes;
  }
  __device__ void wait() const { full(0).wait(turn_ / kDepth % 2); }

  // Worked out while the present step is on its way, so that its place is refilled at once.
  __device__ __forceinline__ Source next_source() const { return source(step_ + kDepth * kTeams); }

  __device__ __forceinline__ void advance(const Source& next) {
    load(next, 0);
    step_ += kTeams, ++turn_;
  }

  // Asks L2 for the first of down's steps that the ring has no room for.
  __device__ __forceinline__ void prefetch() const {
    const Source from = next_source();
    const int groups[] = {picks_.group(from.picks[0]), picks_.group(from.picks[1])};
    if (from.exists && cute::elect_one_sync()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i < from.row_groups) params_.down_maps.prefetch_box(from.k, from.rows[i], groups[i]);
      }
    }
    __syncwarp();
  }

 private:
  __device__ unsigned place(int ahead) const { return team() * kDepth + (turn_ + ahead) % kDepth; }
  __device__ sm90::TransactionBarrier& full(int ahead) const {
    return control_of(params_).full[place(ahead)];
  }

  __device__ WarpRows up_rows(int step) const {
    const Divisor& chunks = params_.up_chunks;
    return {2 * chunks.quotient(step), chunks.remainder(step) * kChunkK + warp_in_team() * kStepK};
  }

  __device__ WarpRows down_rows(int step) const {
    const Divisor& stages = params_.down_stages;
    return {2 * (stages.quotient(step - up_steps_) * kStepWarps + warp_in_team()),
            stages.remainder(step - up_steps_) * kStepK};
  }

  __device__ __forceinline__ Source source(int step) const {
    Source from{step < steps_, step < up_steps_};
    if (from.is_up) {
      const auto [first_group, k] = up_rows(step);
      const int unit = first_unit_ + first_group / 2;
      from.k = k, from.row_groups = k < params_.layer.up.k ? 2 : 0;
      from.picks[0] = from.picks[1] = params_.pick_units.quotient(unit);
      from.rows[0] = from.rows[1] = params_.pick_units.remainder(unit) * kGroupRows;
    } else {
      const auto [first_group, k] = down_rows(step);
      from.k = k, from.row_groups = min(max(down_.row_groups(picks_.count) - int(first_group), 0), 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        from.picks[half] = down_.eights.quotient(first_group + half);
        from.rows[half] = down_.first_row(first_group + half);
      }
    }
    from.is_tail = !kIsPacked && is_tail(from.k, from.is_up ? params_.layer.up.k : params_.layer.down.k);
    return from;
  }

  __device__ __forceinline__ void load(const Source& from, int ahead) const {
    const WeightMaps& maps = from.is_up ? params_.up_maps : params_.down_maps;
    uint64_t* barrier = sm90::address_of(full(ahead));
    if (!from.exists) return;
    const int groups[] = {picks_.group(from.picks[0]), picks_.group(from.picks[1])};
    if (cute::elect_one_sync()) {
      full(ahead).arrive_and_expect_tx(from.row_groups * kLoadedGroupBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i >= from.row_groups) break;
        uint8_t* target = own_weights(ahead) + i * kLoadedGroupBytes;
        if (__builtin_expect(from.is_tail, 0)) {
          maps.load_tail(barrier, target, from.k, from.rows[i], from.is_up ? i : 0, groups[i]);
        } else if (i == 0 || !from.is_up) {
          maps.load_box<kIsPacked>(barrier, target, from.k, from.rows[i], groups[i]);
        }
      }
    }
    __syncwarp();
  }

  const Params& params_;
  const Picks& picks_;
  const DownShare& down_;
  const unsigned warp_;
  int first_unit_, up_steps_, steps_, step_;
  unsigned turn_ = 0;  // steps that it has waited for
};

}  // namespace g8::one_token
