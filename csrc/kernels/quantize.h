// The quantizer kernels' entry points.
#pragma once

#include <cuda_runtime_api.h>

#include "core/schedule.h"
#include "kernels/views.h"

namespace g8 {

// Gives each row of the result a token of x, by way of one of the token's `picks` slots.
struct RowRouting {
  const int* slot_of_row = nullptr;  // null reads x row for row; a negative slot reads zeros
  int picks = 1;
  const void* weights = nullptr;  // one for each slot, or null
  Dtype weight_dtype = Dtype::kOther;
};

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
  RowRouting routing;              // goes with no activation
};

// One scale a row. With `fold_mx`, quantizes to MX and folds the result, in the same pass.
void quantize_rows(const QuantizeArgs& args, bool fold_mx, cudaStream_t stream);

// The same for a weight of at most kMaxNotedColumns, also writing the bits of each slab's column maxima.
void quantize_weight_rows(const QuantizeArgs& args, int slabs, bool fold_mx, uint32_t* column_amax,
                          int sm_count, cudaStream_t stream);

// One scale for each 128 (float32) or 32 (e8m0) of a row.
void quantize_blockwise(const QuantizeArgs& args, cudaStream_t stream);
void quantize_mx(const QuantizeArgs& args, cudaStream_t stream);

// One scale for each 128x128 block of each of `slabs` equal runs of rows.
void quantize_squares(const QuantizeArgs& args, int slabs, cudaStream_t stream);

// One scale for each of `slabs` equal runs of rows, found from the rows that belong to a group.
void quantize_slabs(const QuantizeArgs& args, int slabs, const GroupsView& groups, int sm_count,
                    cudaStream_t stream);

// What shares a scale, in each orientation.
enum class ScaleReach {
  kTensor,  // all rows; transposed, each group
  kLine,    // each row; transposed, each column of each group
  kFolded,  // the same, by way of MX
  kBlock,   // 128 along the line
  kSquare,  // 128 by 128
  kMx,      // 32 along the line
};

struct TransposeArgs {
  InputView x;
  Dtype dtype;  // e4m3 is dequantized by held_scale, one for each held_rows x held_columns of a group
  InputFactors held_scale;
  Dtype held_scale_dtype;
  int held_rows;
  int held_columns;
  int columns;
  const GroupSpan* spans;
  int groups;
  int squares;  // at least as many runs of 128 rows as the groups have
  int alignment;
  ScaleReach reach;
  bool floor;
  OutputView data;  // null for the transposed copy alone
  OutputFactors scale;
  OutputView transposed;
  OutputFactors transposed_scale;  // [G, columns], or [columns, blocks] where scales are in blocks
  uint32_t* row_amax;              // zeroed scratch, [rows] and [G, columns], for reaches past one square
  uint32_t* column_amax;
  bool knows_maxima;  // they are filled in already
};

// Quantizes the groups' rows, and also their transposes, each zero-padded to `alignment` columns.
void quantize_transposed(const TransposeArgs& args, cudaStream_t stream);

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
