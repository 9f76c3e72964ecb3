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

// Gives a thread that has made no CUDA call yet a context, which the driver's descriptor encoder needs. A
// thread that has one, such as a green context, keeps it.
void bind_context(int index);

}  // namespace g8
