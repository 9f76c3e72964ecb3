// What the runtime needs to know about each GPU.
#pragma once

#include "core/planner.h"

namespace g8 {

struct Device {
  Gpu gpu;
  bool has_kernels;  // false on other architectures, and wherever GROUPED_FP8_PORTABLE is 1
};

// Queried on first use.
const Device& device_at(int index);

// A thread that has made no CUDA call yet has no context, which the driver's descriptor encoder needs.
void bind_context(int index);

}  // namespace g8
