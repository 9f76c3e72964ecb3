// The entry points of the backward pass's smaller kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/quantize/quantize.h"

namespace g8 {

void find_extents(const GroupsView& groups, int alignment, GroupExtent* extents, cudaStream_t stream);

// Rows of one of the three float types; bfloat16 for a product.
struct FloatRows {
  InputView rows;
  Dtype dtype;
  int columns;
};

// Each group's sum of rows, [G, columns]: the bias gradient. `run_sums` is scratch of [squares, columns],
// where `squares` is at least as many runs of 128 rows as the groups have.
void sum_groups(const FloatRows& x, const GroupExtent* extents, int groups, int squares, float* run_sums,
                float* sums, cudaStream_t stream);

// FP8 rows that are one operand of a wgrad, whose other operand has a scale for each row. Wgrad sums over the
// rows, so it cannot apply those scales. These rows carry them instead: each is stored times the other's
// scale, over 2 to the power of its entry in `exponents`.
struct CarryingRows {
  OutputView data;           // null if they are not wanted; 16-byte aligned rows
  const float* other_scale;  // null if there is none to carry, and then there are no exponents
  int* exponents;
};

inline constexpr int kNanExponent = 1 << 20;

// A rowwise weight's scales run along the dimension that dgrad sums over, so its GEMM cannot apply them. The
// gradient is multiplied by them before it is quantized.
struct Prescales {
  const float* factors;  // [G, columns]
  const GroupExtent* extents;
  int groups;
  int columns;

  // For a row that is in a group.
  G8_HOST_DEVICE int group_of(int row) const {
    int group = 0;
    for (int span = groups; span > 1; span -= span / 2) {
      if (extents[group + span / 2].first_row <= row) group += span / 2;
    }
    return group;
  }

  G8_HOST_DEVICE const float* of_group(int group) const { return factors + int64_t{group} * columns; }
};

struct RowwiseWeight {
  InputView data;  // 16-byte aligned rows
  InputFactors scale;
  int groups, rows, columns;
};

// A weight's scales, but 0 for a row of zeros. Some quantizers give that a scale of 1, which would drown the
// gradient's other columns.
void find_prescales(const RowwiseWeight& weight, float* factors, cudaStream_t stream);

struct PrescaledRows {
  int count;                // in the groups or not
  const int* x_row_of_row;  // null, or the row of x that each is read from, which rises within a group
  int x_rows;
};

// quantize_rows() with no activation, on the groups of `prescales`.
void quantize_prescaled(const QuantizeArgs& args, const Prescales& prescales, const PrescaledRows& rows,
                        cudaStream_t stream);

struct ActivationGradArgs {
  QuantizeArgs hidden;  // the activation's input. Its data and scale are not used
  InputView grad;       // bfloat16, of the activation's result, before any routing weight
  const void* weights;  // null, or the routing weights, which multiply all the rows that are written
  Dtype weight_dtype;
  float* weight_grads;      // null with `weights`
  const int* slot_of_row;   // indexes those two; null if the row does
  const int* token_of_row;  // indexes each `other_scale`; null if the row does
  CarryingRows hidden_grad;
  float* hidden_grad_scale;  // what makes each of its rows the gradient itself
  CarryingRows activated;
  OutputView plain_hidden_grad;  // null, or the same two in bfloat16
  OutputView plain_activated;
  Prescales prescales;  // if it has factors, the gradient is written once more, for dgrad
  OutputView prescaled_grad;
  float* prescaled_scale;
};

// All that lies between the two dgrads of an expert layer, from one read of the activation's input.
void activation_backward(const ActivationGradArgs& args, cudaStream_t stream);

struct GateBlocksArgs {
  InputView hidden;  // both in bfloat16, with 16-byte aligned rows
  InputView grad;
  int columns;  // of `grad`: a multiple of 128
  Activation activation;
  const GroupExtent* extents;
  int groups;
  int squares;          // at least as many runs of 128 rows as the groups have
  const void* weights;  // these four as in ActivationGradArgs
  Dtype weight_dtype;
  float* weight_grads;  // but in parts to add up: [columns / 128, slots]
  const int* slot_of_row;
  int64_t slots;
  QuantizedView hidden_grad;  // null if it is not wanted
  QuantizedView transposed_hidden_grad;
  QuantizedView transposed_activated;
};

// The same for a gate under the blockwise recipe. It gives the bits that quantize_transposed would make of
// activation_backward's plain results.
void gate_backward_blockwise(const GateBlocksArgs& args, cudaStream_t stream);

inline constexpr int kTransposedColumns = 256;  // of one block

// How far the blocks that transpose the same columns of one group are with those columns' maxima.
struct MaximaProgress {
  int own_tiles;    // that their own blocks have finished
  int taken_tiles;  // by blocks that stopped waiting for those
  int swept_tiles;  // that such blocks have finished
};

struct TransposeFp8Args {
  InputView x;               // 16-byte aligned rows
  const int* x_row_of_row;   // null, or the row that each of the other operand's is read from
  const int* exponents;      // of the wgrad's CarryingRows
  int* group_exponents;      // scratch for their maxima
  uint32_t* column_amax;     // scratch, [G, columns], if x is those rows. Null if it is the other operand
  MaximaProgress* progress;  // scratch with it, [G, runs of kTransposedColumns]
  int columns;
  const GroupExtent* extents;
  int groups;
  int squares;  // at least as many runs of 128 rows as the groups have
  int alignment;
  OutputView transposed;
  float* scale;  // [G, columns]
};

// Transposes each group, zero-padded to `alignment` columns, and shifts it as docs/training.md says. That is
// exact unless a value underflows.
void transpose_fp8(const TransposeFp8Args& args, cudaStream_t stream);

// Each group's a^T b, [G, a.columns, b.columns], from bfloat16 operands whose rows can be read as whole
// vectors.
void wgrad_gemm_bf16(const FloatRows& a, const FloatRows& b, const GroupExtent* extents, int groups,
                     void* out, Dtype out_dtype, cudaStream_t stream);

}  // namespace g8
