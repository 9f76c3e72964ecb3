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
  bool is_final = false;  // no kernel that PDL lets this one overlap writes the values

  G8_HOST_DEVICE int slab_rows() const { return has_slabs(grouping) ? rows / count : 0; }
};

// Int32 or int64 values.
struct IntegerList {
  const void* data = nullptr;
  bool is_int64 = false;

  G8_HOST_DEVICE int64_t operator[](int64_t index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

// The expert that each of a layer's slots has picked.
struct ExpertIds {
  IntegerList ids;
  IntegerList map;  // from ids to groups, or null if they are the same
  int64_t map_size = 0;
  int slots = 0;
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
