// The quantizer kernels' entry points.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>

#include "core/activation.h"
#include "core/schedule.h"
#include "kernels/common/views.h"

namespace g8 {

struct QuantizeArgs {
  InputView x;  // twice `columns` wide under a gated activation
  Dtype dtype;
  GroupsView groups;  // rows outside them are neither read nor written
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

// The same for a weight of at most kMaxAmaxColumns, also writing the bits of each slab's column maxima.
void quantize_weight_rows(const QuantizeArgs& args, int slabs, bool fold_mx, uint32_t* column_amax,
                          int sm_count, cudaStream_t stream);

// One scale for each 128 (float32) or 32 (e8m0) of a row.
void quantize_blockwise(const QuantizeArgs& args, cudaStream_t stream);
void quantize_mx(const QuantizeArgs& args, cudaStream_t stream);

// What sm90::expand_mx() would make of quantize_mx()'s results. It writes no scales.
void quantize_mx_expanded(const QuantizeArgs& args, cudaStream_t stream);

// quantize_blockwise() for a gate, whose results it rounds to bfloat16 first, as Epilogue::kGate does.
void quantize_gated_blocks(const QuantizeArgs& args, cudaStream_t stream);

// Rows of e2m1 pairs under e8m0 scales. `columns` must be a multiple of 32, and every row is used.
void quantize_mxfp4(const QuantizeArgs& args, cudaStream_t stream);

// The same values as e4m3. Both tensors have `rows` 16-byte aligned rows of `columns` elements.
void widen_e2m1(InputView packed, OutputView widened, int rows, int columns, cudaStream_t stream);

// One scale for each 128x128 block of each uniform group.
void quantize_squares(const QuantizeArgs& args, cudaStream_t stream);

// One scale for all the groups together, or for each uniform group.
void quantize_slabs(const QuantizeArgs& args, bool each_slab, int sm_count, cudaStream_t stream);

// Turns the first `count` scales from the bits of a maximum into that maximum's scale.
void amax_to_scales(const QuantizeArgs& args, int count, cudaStream_t stream);

// What shares a scale when both orientations are quantized. A line is a row, or a column of one group.
enum class TransposedForm {
  kTensor,  // all rows; transposed, a line
  kMatrix,  // each group. It has only the transposed copy
  kLine,
  kFolded,  // a line, by way of MX
  kBlock,   // 128 along the line
  kSquare,  // 128 by 128
  kMx,      // 32 along the line
};

inline TransposedForm transposed_form(FormatId format, bool fold) {
  switch (format) {
    case FormatId::kFp8Tensor: return TransposedForm::kTensor;
    case FormatId::kFp8Matrix: return TransposedForm::kMatrix;
    case FormatId::kFp8Row: return TransposedForm::kLine;
    case FormatId::kFp8Block: return TransposedForm::kBlock;
    case FormatId::kFp8Square: return TransposedForm::kSquare;
    case FormatId::kMxfp8: return fold ? TransposedForm::kFolded : TransposedForm::kMx;
    case FormatId::kMxfp4: break;
  }
  throw std::logic_error("grouped_fp8: a format has no transposing quantizer");
}

// The scales of an input that is e4m3 already: one for each block of a group.
struct Prequantized {
  InputFactors scale;
  Dtype scale_dtype;
  int block_rows;
  int block_columns;
};

struct QuantizedView {
  OutputView data;
  OutputFactors scale;
};

struct TransposeArgs {
  InputView x;
  Dtype dtype;
  Prequantized prequantized;  // if that is e4m3
  const void*
      second_half;  // null, or the second half of each uniform group's rows, laid out as x's first half
  const int* x_row_of_row;  // null, or the row of x that each of the groups' rows is read from
  int columns;
  const GroupExtent* extents;
  int groups;
  int squares;  // at least as many runs of 128 rows as the groups have
  int alignment;
  TransposedForm form;
  bool floor;
  OutputView data;  // null for the transposed copy alone
  OutputFactors scale;
  OutputView transposed;
  OutputFactors transposed_scale;  // [G, columns], or [columns, blocks] where scales are in blocks
  uint32_t* row_amax;  // zeroed scratch, [rows] and [G, columns], for scales that reach past one square
  uint32_t* column_amax;
  bool knows_maxima;  // they are filled in already
};

// Quantizes the groups' rows, and also their transposes, each zero-padded to `alignment` columns.
void quantize_transposed(const TransposeArgs& args, cudaStream_t stream);

// A faster kernel for some of those calls, to which quantize_transposed hands them.
bool suits_block_columns(const TransposeArgs& args);
void quantize_block_columns(const TransposeArgs& args, cudaStream_t stream);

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
