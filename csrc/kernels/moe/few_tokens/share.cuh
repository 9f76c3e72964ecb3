// How the blocks share a GEMM. Each routes all the slots for itself, and takes a run of one job's units.
//
// A job is an expert with the slots that picked it. Only tokens that pick an expert twice can make it two
// jobs. Every job has as many blocks as the others, so some may have none: the rest still keep memory busy.
#pragma once

#include "kernels/moe/decode/steps.cuh"
#include "kernels/moe/few_tokens/few_tokens.h"

namespace g8::few_tokens {

using namespace decode;

inline constexpr int kTeams = 4;  // warpgroups, which take steps in turn
inline constexpr int kThreads = kTeams * sm90::kWarpgroup;
inline constexpr int kLaneSlots = 4, kMaxSlots = kLaneSlots * kWarp;
static_assert(kMaxTokens <= kColumns);

struct Gemm {
  WeightMaps maps;
  Projection projection;
  Halves halves;
  int half_rows;
  QuantizeArgs input;
  Divisor slices, steps;  // of K
  Divisor row_vectors;    // of the tokens' operand, which is padded to whole steps
  SharedLayout shared;
};

struct Params {
  Gemm up, down;
  Layer layer;
  Scratch scratch;
  Result out;
  Divisor tokens, picks;
  int trial;
  long long* stamps;
};

// A warp takes a unit through all of K, so the block takes four at a time. Those are a batch.
struct Share {
  int group;
  int first_unit, units;
  int rank, jobs;  // every job's block of this rank has the same units

  __device__ bool has_weights() const { return group >= 0 && units > 0; }
  __device__ int batches() const { return group < 0 ? 0 : ceil_div(unsigned(units), kStepWarps); }

  // Within the share. The batches are near-equal, since a small one would keep few bytes in flight.
  __device__ int unit(int batch, int warp) const { return warp * batches() + batch; }
};

struct Control {
  float4 sums[kStepWarps][kWarp];  // that each step hands on to the next
  sm90::TransactionBarrier full[kTeams];
  sm90::Barrier turn[kTeams][kStepWarps];  // the step before has handed on its sums
  Share share;
  int rows;
  int slots[kColumns];  // of each row
  uint32_t maxima[kColumns];
  float weights[kMaxSlots];  // that the results are added up with
  bool is_kept[kMaxSlots];
};

__device__ __forceinline__ Control& control_of(const Gemm& gemm) {
  return *shared_at<Control>(gemm.shared.control);
}

// For numbers under 2^20. Dividing integers would take longer than all the rest of the routing.
__device__ __forceinline__ int small_quotient(int value, int divisor) {
  return __fdividef(value + 0.5f, divisor);
}

// One warp constructs and asks it. Each lane holds every 32nd slot.
class Routing {
 public:
  __device__ __forceinline__ explicit Routing(const Params& params) : params_(params) {
    const int slots = params.layer.picks.slots;
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i)
      groups_[i] =
          slot(i) < slots ? group_of_slot<true>(params.layer.picks, params.layer.groups, slot(i)) : -1;
    for_each([&](int i) { earlier_[i] = count_below(__match_any_sync(kAllLanes, groups_[i])); });
#pragma unroll
    for (int i = 0; i + 1 < kLaneSlots; ++i) {
      if ((i + 1) * kWarp >= slots) break;
#pragma unroll 8
      for (int lane = 0; lane < kWarp; ++lane) {
        const int other = __shfl_sync(kAllLanes, groups_[i], lane);
#pragma unroll
        for (int later = i + 1; later < kLaneSlots; ++later) earlier_[later] += other == groups_[later];
      }
    }
    choose_job();
  }

  // Tells the rest of the block.
  __device__ __forceinline__ void describe_job(Control& control, const Gemm& gemm) const {
    const int units = has_job_ ? unsigned(gemm.half_rows) / kGroupRows : 0;
    const int first = small_quotient(rank_ * units, job_blocks_);
    const Share share{group_, first, small_quotient((rank_ + 1) * units, job_blocks_) - first, rank_, jobs_};
    int rows = 0;
    for_each([&](int i) {
      const unsigned row = earlier_[i] - first_;
      const bool is_own = share.has_weights() && groups_[i] == group_ && row < params_.tokens.value;
      if (is_own) control.slots[row] = slot(i);
      rows += __popc(__ballot_sync(kAllLanes, is_own));
    });
    if (threadIdx.x % kWarp == 0) control.share = share, control.rows = rows;
  }

  __device__ __forceinline__ void mark_kept(Control& control) const {
    for_each([&](int i) { control.is_kept[slot(i)] = groups_[i] >= 0; });
  }

 private:
  __device__ static int slot(int i) { return i * kWarp + threadIdx.x % kWarp; }
  __device__ static int count_below(unsigned lanes) {
    return __popc(lanes & (1u << threadIdx.x % kWarp) - 1);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kLaneSlots; ++i) {
      if (i * kWarp >= params_.layer.picks.slots) break;
      visit(i);
    }
  }

  // Jobs are numbered in the order of their first slots.
  __device__ __forceinline__ void choose_job() {
    int jobs = 0, started[kLaneSlots] = {};
    for_each([&](int i) {
      const bool starts = groups_[i] >= 0 && params_.tokens.remainder(earlier_[i]) == 0;
      const unsigned starters = __ballot_sync(kAllLanes, starts);
      started[i] = starts ? jobs + count_below(starters) : -1;
      jobs += __popc(starters);
    });
    jobs_ = max(jobs, 1);  // if every pick was dropped, a job with no expert writes the zeros
    job_blocks_ = small_quotient(gridDim.x, jobs_);
    const int job = small_quotient(blockIdx.x, job_blocks_);
    rank_ = blockIdx.x - job * job_blocks_, has_job_ = job < jobs_;
    int group = -1, first = 0;
    for_each([&](int i) {
      if (started[i] == job) group = groups_[i], first = earlier_[i];
    });
    group_ = sm90::uniform(group), first_ = sm90::uniform(first);
  }

  const Params& params_;
  int groups_[kLaneSlots];
  int earlier_[kLaneSlots] = {};  // slots that picked the same expert
  int jobs_, job_blocks_, rank_;
  bool has_job_;
  int group_;  // of its job, or -1
  int first_;  // of that expert's slots, which its job starts from
};

}  // namespace g8::few_tokens
