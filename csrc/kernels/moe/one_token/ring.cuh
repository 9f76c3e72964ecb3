// Streaming a block's weights: its share of up's, and then its columns of down's, through one ring.
//
// A step is 64 rows by 256 of K. In up it is one unit, whose K the team's four warps share. In down it is
// eight row groups. Each warp loads the 16 rows that it multiplies, as soon as it has multiplied the last.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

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
  int groups[2], rows[2];
};

// Each warp has its own copy.
class Ring {
 public:
  __device__ Ring(const Params& params, const Picks& picks, const DownShare& down)
      : params_(params), picks_(picks), down_(down), warp_(sm90::uniform(threadIdx.x / kWarp)) {}

  __device__ static void init_barriers(const Params& params) {
    if (threadIdx.x < kTeams) control_of(params).full[threadIdx.x].init(kTeamWarps);
    cutlass::arch::fence_barrier_init();
  }

  __device__ __forceinline__ void start(const UpShare& up) {
    first_unit_ = up.first;
    up_steps_ = up.units * params_.up_chunks.value;
    steps_ = up_steps_ + ceil_div(down_.row_groups(picks_.count), 2 * kTeamWarps) * params_.down_stages.value;
    step_ = team();
    load(source(step_));
  }

  // Waits for the step in flight and drops it, so that the ring can start again.
  __device__ __forceinline__ void drain() {
    if (!is_done()) wait(), phase_ ^= 1;
  }

  __device__ bool is_in_up() const { return step_ < up_steps_; }
  __device__ bool is_done() const { return step_ >= steps_; }
  __device__ unsigned team() const { return warp_ / kTeamWarps; }
  __device__ unsigned warp_in_team() const { return warp_ % kTeamWarps; }

  __device__ WarpRows up_rows() const { return up_rows(step_); }
  __device__ WarpRows down_rows() const { return down_rows(step_); }

  __device__ uint8_t* weights() const { return shared_at<uint8_t>(team() * kStepBytes); }
  __device__ void wait() const { full().wait(phase_); }

  // Worked out while the present step is on its way, so that its place is refilled at once.
  __device__ __forceinline__ Source next_source() const { return source(step_ + kTeams); }

  __device__ __forceinline__ void advance(const Source& next) {
    load(next);
    step_ += kTeams, phase_ ^= 1;
  }

 private:
  __device__ sm90::TransactionBarrier& full() const { return control_of(params_).full[team()]; }

  __device__ WarpRows up_rows(int step) const {
    const Divisor& chunks = params_.up_chunks;
    return {2 * chunks.quotient(step), chunks.remainder(step) * kChunkK + warp_in_team() * kStepK};
  }

  __device__ WarpRows down_rows(int step) const {
    const Divisor& stages = params_.down_stages;
    return {2 * (stages.quotient(step - up_steps_) * kTeamWarps + warp_in_team()),
            stages.remainder(step - up_steps_) * kStepK};
  }

  __device__ __forceinline__ Source source(int step) const {
    Source from{step < steps_, step < up_steps_};
    if (from.is_up) {
      const auto [first_group, k] = up_rows(step);
      const int unit = first_unit_ + first_group / 2;
      from.k = k, from.row_groups = k < params_.args.up.k ? 2 : 0;
      from.groups[0] = from.groups[1] = picks_.group(params_.pick_units.quotient(unit));
      from.rows[0] = from.rows[1] = params_.pick_units.remainder(unit) * kGroupRows;
    } else {
      const auto [first_group, k] = down_rows(step);
      from.k = k, from.row_groups = min(max(down_.row_groups(picks_.count) - int(first_group), 0), 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        from.groups[half] = picks_.group(down_.eights.quotient(first_group + half));
        from.rows[half] = down_.first_row(first_group + half);
      }
    }
    const unsigned end = from.is_up ? params_.args.up.k : params_.args.down.k;
    from.is_tail = end % kSlice && from.k + kStepK > end;
    return from;
  }

  // TMA fills in zeros beyond K.
  __device__ __forceinline__ void load(const Source& from) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
    const WeightMaps& maps = from.is_up ? params_.up_maps : params_.down_maps;
    uint64_t* barrier = sm90::address_of(full());
    uint8_t* target = weights() + warp_in_team() * 2 * kGroupBytes;
    if (from.exists && cute::elect_one_sync()) {
      full().arrive_and_expect_tx(from.row_groups * kGroupBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i >= from.row_groups) break;
        if (__builtin_expect(from.is_tail, 0)) {
#pragma unroll
          for (int slice = 0; slice < 2; ++slice)
            cute::SM90_TMA_LOAD_4D::copy(
                &maps.tail, barrier, kHint, target + i * kGroupBytes + slice * kGroupSliceBytes,
                from.k + slice * kSlice, from.rows[i], from.is_up ? i : 0, from.groups[i]);
        } else if (i == 0 || !from.is_up) {
          cute::SM90_TMA_LOAD_5D::copy(&maps.steps, barrier, kHint, target + i * kGroupBytes, 0, from.rows[i],
                                       unsigned(from.k) / kSlice, 0, from.groups[i]);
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
  unsigned phase_ = 0;
};

}  // namespace g8::one_token
