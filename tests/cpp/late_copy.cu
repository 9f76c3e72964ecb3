#include "kernels/common/launch.cuh"
#include "late_copy.h"

namespace g8::test {

constexpr int64_t kDelayCycles = 4'000'000;

__global__ void late_copy_kernel(int* target, const int* source) {
  pdl_wait();
  for (const int64_t start = clock64(); clock64() - start < kDelayCycles;) __nanosleep(1000);
  target[threadIdx.x] = source[threadIdx.x];
}

void copy_late(int* target, const int* source, int count) {
  launch(late_copy_kernel, {1, dim3(count)}, nullptr, target, source);
}

}  // namespace g8::test
