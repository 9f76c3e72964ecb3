// TMA descriptors.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "core/formats.h"

namespace g8::sm90 {

struct MapDimension {
  int64_t size;
  int64_t stride;  // in elements; the first dimension's is 1
  int box;
};

// Elements are bytes or 16-bit floats. Dimensions go innermost first. Boxes that are 128 bytes wide are
// swizzled, and so are those of 64 if `swizzles_halves`.
CUtensorMap make_tensor_map(const void* data, Dtype element, std::initializer_list<MapDimension> dimensions,
                            CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                            bool swizzles_halves = false);

}  // namespace g8::sm90
