// The operators' argument rules, shared by the CUDA and portable backends. Each throws ArgumentError.
#pragma once

#include <optional>
#include <string_view>

#include "core/options.h"

namespace g8 {

// A tensor as the checks see it. It borrows its sizes and dtype name.
struct TensorInfo {
  const int64_t* sizes;
  int dims;
  Dtype dtype;
  const char* dtype_name;
  int device;  // a GPU's index, or -1

  // Negative dimensions count from the end.
  int64_t size(int dim) const { return sizes[dim < 0 ? dim + dims : dim]; }
};
using OptionalInfo = std::optional<TensorInfo>;

struct GemmCall {
  TensorInfo a, b, a_scale, b_scale;
  OptionalInfo offs, sizes, bias, out;
  std::string_view recipe;
  bool fast_accum;
  Dtype out_dtype;
  const char* out_dtype_name;
  OptionalInfo row_weights;
};
// An MX b_scale may have one dimension fewer than b, with each group's scales in the blocked layout.
Problem check_gemm(const GemmCall& call);

// A GEMM of the expert layer, whose own [rows, k] operand and offsets need no checking.
struct LayerGemmCall {
  int64_t rows, k;
  const Format& format;
  TensorInfo w, w_scale;
  OptionalInfo bias;
  const Recipe& recipe;
  bool fast_accum;
  Dtype out_dtype;
  const char* out_dtype_name;
  int device;
};
Problem check_layer_gemm(const LayerGemmCall& call);

struct QuantizeCall {
  TensorInfo x;
  bool is_weight;
  std::string_view recipe;
  ActivationOptions activation;
  OptionalName rounding;
  bool fold;
  std::optional<double> amax_limit;
  OptionalInfo amax_limit_tensor, offs, sizes;
};

struct Quantization {
  const Format& format;
  bool fold;  // an MX result is folded to one scale a row
  Activation activation;
  bool floor;
  int rows;
  int columns;  // of the result
  Grouping grouping;
  int groups;

  const Format& result_format() const { return fold ? format_of(FormatId::kFp8Row) : format; }
};
Quantization check_quantize(const QuantizeCall& call);

void check_fold(const TensorInfo& data, const TensorInfo& scale);
void check_e2m1(const TensorInfo& data);

// These return how many groups there are. `rows` and `columns` are the result's.
int check_repad(const TensorInfo& source, const TensorInfo& offs, int64_t alignment, int64_t rows, bool pad);
int check_reblock(const TensorInfo& source, const OptionalInfo& offs, int64_t slabs, int64_t rows,
                  int64_t columns);

}  // namespace g8
