// What the runtime needs to know about each GPU.
#pragma once

#include "core/planner.h"

namespace g8 {

struct Device {
  Gpu gpu;
  Support support;
};

// Queried on first use.
const Device& device_at(int index);

// A thread that has made no CUDA call yet has no context, which the driver's descriptor encoder needs.
void bind_context(int index);

}  // namespace g8
