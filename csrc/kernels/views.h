// Device memory as the kernels' callers describe it. Strides count elements.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace g8 {

struct GroupsView {
  Grouping grouping = Grouping::kUniform;
  int count = 1;
  int rows = 0;                  // available to all groups together
  const void* values = nullptr;  // offsets or sizes; null when uniform
  int64_t stride = 1;
  bool is_int64 = false;

  G8_HOST_DEVICE int slab_rows() const { return has_slabs(grouping) ? rows / count : 0; }
};

// Rows whose elements are adjacent.
template <class Pointer>
struct MatrixView {
  Pointer data = nullptr;
  int64_t row_stride = 0;
  int64_t group_stride = 0;
};
using InputView = MatrixView<const void*>;
using OutputView = MatrixView<void*>;

// Scales or biases. A stride of 0 repeats one value along that dimension.
template <class Pointer>
struct FactorView {
  Pointer data = nullptr;
  int64_t group_stride = 0;
  int64_t row_stride = 0;
  int64_t k_stride = 0;
};
using InputFactors = FactorView<const void*>;
using OutputFactors = FactorView<void*>;

G8_HOST_DEVICE bool is_aligned(const void* base, int64_t stride_bytes, int alignment = kVectorBytes) {
  return ((reinterpret_cast<uintptr_t>(base) | stride_bytes) & (alignment - 1)) == 0;
}

}  // namespace g8
