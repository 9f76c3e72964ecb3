// An expert layer's scratch memory.
#pragma once

#include <utility>

#include "bindings/tensors.h"
#include "kernels/gemm/gemm.h"

namespace g8::bindings {

// Scratch memory, which goes back to torch's allocator once its owner ends.
struct Scratch {
  OptionalTensor owner;
  uint8_t* data;
};

// Each allocation costs over a microsecond of host time, so a small layer carves its scratch out of one.
class Workspace {
 public:
  Workspace(const Tensor& like, int64_t likely_bytes) : like_(like) {
    if (likely_bytes <= kMaxSharedBytes) shared_ = take(likely_bytes), room_ = likely_bytes;
  }

  Scratch take(int64_t bytes) {
    bytes = round_up(bytes, kAlignment);
    if (bytes > room_) {
      const Tensor owner = empty_dense(like_, {bytes}, ScalarType::Byte);
      return {owner, static_cast<uint8_t*>(owner.data_ptr())};
    }
    room_ -= bytes;
    return {std::nullopt, std::exchange(shared_.data, shared_.data + bytes)};
  }

  static constexpr int kAlignment = 256;

 private:
  static constexpr int kMaxSharedBytes = 1 << 20;

  const Tensor& like_;
  Scratch shared_{};
  int64_t room_ = 0;
};

// Quantized rows and their scales, in one allocation.
class Fp8Rows {
 public:
  Fp8Rows(Workspace& workspace, const Format& format, int64_t data_rows, int64_t scale_rows, int64_t columns,
          bool is_gathered = false)
      : layout_(scale_layout(format, scale_rows, columns)),
        row_stride_(round_up(columns, kVectorBytes)),
        data_bytes_(data_rows * row_stride_),
        scratch_(workspace.take(data_bytes_ + layout_.bytes)) {
    // A GEMM that gathers reads one row's block scales after another, so those lie together.
    if (is_gathered && format.has_blocks())
      layout_.row_stride = ceil_div(columns, format.block_columns), layout_.k_stride = 1;
  }

  // MXFP8 rows in bfloat16, for a GEMM that takes_expanded(). They have no scales.
  Fp8Rows(Workspace& workspace, int64_t rows, int64_t columns)
      : row_stride_(round_up(columns, sm90::kExpandedK)),
        data_bytes_(rows * row_stride_ * 2),
        scratch_(workspace.take(data_bytes_)),
        is_expanded_(true) {}

  OutputView data() const { return {scratch_.data, row_stride_}; }
  OutputFactors scale() const {
    return {scratch_.data + data_bytes_, 0, layout_.row_stride, layout_.k_stride};
  }

  void feed(GemmArgs& args) const {
    args.x = {scratch_.data, row_stride_};
    args.x_scale = {scratch_.data + data_bytes_, 0, layout_.row_stride, layout_.k_stride};
    args.x_is_expanded = is_expanded_;
  }

 private:
  ScaleLayout layout_{};
  int64_t row_stride_, data_bytes_;
  Scratch scratch_;
  bool is_expanded_ = false;
};

}  // namespace g8::bindings
