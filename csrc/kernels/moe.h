// The entry points of the kernels around an expert layer's two GEMMs.
//
// A slot is one of a token's k choices of expert. Sorted by expert, the slots become the GEMMs' rows.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/views.h"

namespace g8 {

struct RouteArgs {
  const void* ids;  // [slots]
  bool is_int64;
  int slots;
  int groups;
  int* ends;          // [groups], cumulative
  int* row_of_slot;   // -1 where the id names no expert
  int* slot_of_row;   // -1 past the last group
  int* block_counts;  // scratch of route_scratch_words()
};

int64_t route_scratch_words(int slots, int groups);

// A stable counting sort, so that every run gives the same order.
void route(const RouteArgs& args, cudaStream_t stream);

// Each of `count` results picks `picks` rows by `index`, where a negative entry picks none.
struct PickedRows {
  InputView rows;
  Dtype dtype;
  int columns;
  const int* index;
  int count;
  int picks;
};

// The sum of each result's rows, in order and in float32, times `weights` (laid out as the index) if there
// are any.
void sum_picked_rows(const PickedRows& picked, const void* weights, Dtype weight_dtype, OutputView out,
                     cudaStream_t stream);

// The dot product of each picked row with its result's row of `others`, or 0.
void dot_picked_rows(const PickedRows& picked, InputView others, float* dots, cudaStream_t stream);

}  // namespace g8
