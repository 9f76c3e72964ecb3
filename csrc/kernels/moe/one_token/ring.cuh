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

// Each warp has its own copy.
class Ring {
  static constexpr int kGroupBytes = kGroupRows * kSlice;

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
    load();
  }

  // Waits for the step in flight and drops it, so that the ring can start again.
  __device__ __forceinline__ void drain() {
    if (!is_done()) wait(), phase_ ^= 1;
  }

  __device__ bool is_in_up() const { return step_ < up_steps_; }
  __device__ bool is_done() const { return step_ >= steps_; }
  __device__ unsigned team() const { return warp_ / kTeamWarps; }
  __device__ unsigned warp_in_team() const { return warp_ % kTeamWarps; }

  __device__ WarpRows up_rows() const {
    const Divisor& chunks = params_.up_chunks;
    return {2 * chunks.quotient(step_), chunks.remainder(step_) * kChunkK + warp_in_team() * kStepK};
  }

  __device__ WarpRows down_rows() const {
    const Divisor& stages = params_.down_stages;
    return {2 * (stages.quotient(step_ - up_steps_) * kTeamWarps + warp_in_team()),
            stages.remainder(step_ - up_steps_) * kStepK};
  }

  // The present step's first line.
  __device__ uint8_t* weights() const { return shared_at<uint8_t>(team() * kStepLines * kLineBytes); }
  __device__ void wait() const { full().wait(phase_); }

  __device__ __forceinline__ void advance() {
    step_ += kTeams, phase_ ^= 1;
    load();
  }

 private:
  __device__ sm90::TransactionBarrier& full() const { return control_of(params_).full[team()]; }

  // The lines of a step that start within K. TMA fills in zeros beyond that.
  __device__ static int lines_of(int first_k, int k) { return (first_k < k) + (first_k + kSlice < k); }

  __device__ __forceinline__ void load() const {
    if (is_done()) return;
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
    uint8_t* target = weights() + warp_in_team() * 2 * kGroupBytes;
    uint64_t* barrier = sm90::address_of(full());
    if (is_in_up()) {
      const auto [first_group, k] = up_rows();
      const int unit = first_unit_ + first_group / 2, lines = lines_of(k, params_.args.up.k);
      const int group = picks_.group(params_.pick_units.quotient(unit));
      const int column = params_.pick_units.remainder(unit) * kGroupRows;
      if (cute::elect_one_sync()) {
        full().arrive_and_expect_tx(lines * 2 * kGroupBytes);
#pragma unroll
        for (int line = 0; line < kStepLines; ++line) {
          if (line >= lines) break;
          cute::SM90_TMA_LOAD_4D::copy(&params_.up_map, barrier, kHint, target + line * kLineBytes,
                                       k + line * kSlice, column, 0, group);
        }
      }
    } else {
      const auto [first_group, k] = down_rows();
      const int halves = min(max(down_.row_groups(picks_.count) - int(first_group), 0), 2);
      const int lines = lines_of(k, params_.args.down.k);
      const int groups[] = {picks_.group(down_.eights.quotient(first_group)),
                            picks_.group(down_.eights.quotient(first_group + 1))};
      if (cute::elect_one_sync()) {
        full().arrive_and_expect_tx(lines * halves * kGroupBytes);
#pragma unroll
        for (int i = 0; i < 2 * kStepLines; ++i) {
          const int half = i / kStepLines, line = i % kStepLines;
          if (half >= halves || line >= lines) continue;
          cute::SM90_TMA_LOAD_3D::copy(&params_.down_map, barrier, kHint,
                                       target + line * kLineBytes + half * kGroupBytes, k + line * kSlice,
                                       down_.first_row(first_group + half), groups[half]);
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
