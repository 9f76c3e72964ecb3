// The entry points of the kernels around an expert layer's two GEMMs.
//
// A slot is one of a token's `picks` choices of expert. Sorted by expert, the slots become the GEMMs' rows.
#pragma once

#include "kernels/quantize/quantize.h"

namespace g8 {

struct RouteArgs {
  ExpertIds picks;
  int groups;
  int* ends;          // [groups], cumulative
  int* row_of_slot;   // -1 where the id names no group
  int* slot_of_row;   // -1 past the last group
  int* block_counts;  // scratch of route_scratch_words()
  // If there are `row_weights`, each row's entry becomes the routing weight of its slot.
  float* row_weights;
  const void* slot_weights;
  Dtype weight_dtype;
};

int64_t route_scratch_words(int slots, int groups);

// A stable counting sort, so that every run gives the same order.
void route(const RouteArgs& args, cudaStream_t stream);

struct DispatchArgs {
  RouteArgs routing;
  bool is_routed;  // already. Only the count of slots and row_of_slot are then read
  int picks;
  // x has a row for each token, and data and scale have one for each slot. If x is e4m3, it is only moved.
  QuantizeArgs tokens;
  InputFactors x_scale;  // of an e4m3 x; null if there are none to move
  FormatId format;       // of the result, before any folding
  bool fold;
  // Data has a row for each token instead, for a GEMM that gathers. An e4m3 x is then not even moved.
  bool keeps_token_order;
  bool scales_keep_token_order;
  bool expands;         // a plain x, as quantize_mx_expanded() does
  const void* weights;  // null, or one for each slot, which multiplies its token first
  Dtype weight_dtype;
  const bool* condition;   // null, or false if the caller has dropped every pick
  InputView next_weights;  // null, or the [G, N, K] weights that will be read next
  int64_t next_group_bytes;
};

// With this few slots, the kernel that quantizes also routes. That spares a launch.
inline constexpr int kMaxSelfRoutedSlots = 1024;

// Routes, quantizes each token once, and writes it to each of its rows. Other rows are left as they are.
void dispatch(const DispatchArgs& args, cudaStream_t stream);

// Each of `count` results gathers `picks` rows by `index`, where a negative entry gathers none.
struct GatherArgs {
  InputView rows;
  Dtype dtype;
  int columns;
  const int* index;
  int count;
  int picks;
  bool index_is_final = false;      // no kernel that PDL lets this one overlap writes it
  const bool* condition = nullptr;  // null, or false if no sum is to be written
};

// The sum of each result's rows, in order and in float32, times `weights` (laid out as the index) if there
// are any.
void gather_sum(const GatherArgs& args, const void* weights, Dtype weight_dtype, OutputView out,
                Dtype out_dtype, cudaStream_t stream);

// The dot product of each gathered row with its result's row of `others`, or 0.
void gather_dot(const GatherArgs& args, InputView others, float* dots, cudaStream_t stream);

}  // namespace g8
