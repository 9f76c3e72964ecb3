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
inline constexpr int kBlocksPerSm = 2;
inline constexpr int kMaxSlots = kWarp;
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
  unsigned kept;             // a bit for each slot that has an expert here
};

__device__ __forceinline__ Control& control_of(const Gemm& gemm) {
  return *shared_at<Control>(gemm.shared.control);
}

// For numbers under 2^20. Dividing integers would take longer than all the rest of the routing.
__device__ __forceinline__ int small_quotient(int value, int divisor) {
  return __fdividef(value + 0.5f, divisor);
}

// The block's first warp finds its job and its share of that, and tells the rest. Each lane holds a slot.
__device__ __forceinline__ void route(const Params& params, const Gemm& gemm) {
  const Layer& layer = params.layer;
  const int slot = threadIdx.x;
  const auto count_below = [&](unsigned lanes) { return __popc(lanes & (1u << slot) - 1); };
  const int own_group = slot < layer.picks.slots ? group_of_slot<true>(layer.picks, layer.groups, slot) : -1;
  const int earlier =
      count_below(__match_any_sync(kAllLanes, own_group));  // slots that picked the same expert

  // Jobs are numbered in the order of their first slots. If every pick was dropped, one with no expert writes
  // the zeros.
  const bool starts = own_group >= 0 && params.tokens.remainder(earlier) == 0;
  const unsigned starters = __ballot_sync(kAllLanes, starts);
  const int jobs = max(__popc(starters), 1), job_blocks = small_quotient(gridDim.x, jobs);
  const int job = small_quotient(blockIdx.x, job_blocks), rank = blockIdx.x - job * job_blocks;
  const bool starts_ours = starts && count_below(starters) == job;
  const int group = sm90::uniform(starts_ours ? own_group : -1);
  const unsigned row = earlier - sm90::uniform(starts_ours ? earlier : -1);

  const int units = job < jobs ? unsigned(gemm.half_rows) / kGroupRows : 0;
  const int first = small_quotient(rank * units, job_blocks);
  const Share share{group, first, small_quotient((rank + 1) * units, job_blocks) - first, rank, jobs};
  const bool is_ours = share.has_weights() && own_group == group && row < params.tokens.value;
  const unsigned ours = __ballot_sync(kAllLanes, is_ours), kept = __ballot_sync(kAllLanes, own_group >= 0);
  Control& control = control_of(gemm);
  if (is_ours) control.slots[row] = slot;
  if (slot == 0) control.share = share, control.rows = __popc(ours), control.kept = kept;
}

}  // namespace g8::few_tokens
