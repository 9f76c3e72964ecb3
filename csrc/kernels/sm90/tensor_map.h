// TMA descriptors.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace g8::sm90 {

struct MapDimension {
  int64_t size;
  int64_t stride;  // in elements; the first dimension's is 1
  int box;
};

// Dimensions go innermost first. Boxes that are 128 bytes wide are swizzled.
CUtensorMap make_tensor_map(const void* data, int element_bytes,
                            std::initializer_list<MapDimension> dimensions);

}  // namespace g8::sm90
