// The quantizer kernels' entry points.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/views.h"

namespace g8 {

struct QuantizeArgs {
  InputView x;  // twice `columns` wide under a gated activation
  Dtype dtype;
  int rows;
  int columns;
  Activation activation;
  OutputView data;  // 16-byte aligned rows
  OutputFactors scale;
  float amax_limit;
  const float* amax_limit_tensor;  // a second cap, or null
  bool floor;                      // MX scales round down
};

// One scale a row. With `fold_mx`, quantizes to MX and folds the result, in the same pass.
void quantize_rows(const QuantizeArgs& args, bool fold_mx, cudaStream_t stream);

// One scale for each 128 (float32) or 32 (e8m0) of a row.
void quantize_blockwise(const QuantizeArgs& args, cudaStream_t stream);
void quantize_mx(const QuantizeArgs& args, cudaStream_t stream);

// One scale for each 128x128 block of each of `slabs` equal runs of rows.
void quantize_squares(const QuantizeArgs& args, int slabs, cudaStream_t stream);

// One scale for each of `slabs` equal runs of rows, found from the rows that belong to a group.
void quantize_slabs(const QuantizeArgs& args, int slabs, const GroupsView& groups, int sm_count,
                    cudaStream_t stream);

struct FoldArgs {
  InputView data;  // 16-byte aligned rows, as are the folded ones
  InputFactors scale;
  int rows;
  int columns;
  OutputView folded;
  float* row_scales;
};

void fold_mx(const FoldArgs& args, cudaStream_t stream);

}  // namespace g8
