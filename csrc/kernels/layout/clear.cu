// Zeroing a little scratch memory. Unlike a memset, this overlaps with the kernels on either side of it.
#include "kernels/common/launch.cuh"
#include "kernels/layout/layout.h"

namespace g8 {
namespace layout {

constexpr int kClearThreads = 1024;

__global__ void __launch_bounds__(kClearThreads) clear_kernel(uint32_t* words, int64_t count) {
  pdl_wait();
  const int64_t index = int64_t{blockIdx.x} * kClearThreads + threadIdx.x;
  if (index < count) words[index] = 0;
}

}  // namespace layout

void clear_words(void* words, int64_t count, cudaStream_t stream) {
  using namespace layout;
  launch(clear_kernel, {ceil_div(count, kClearThreads), kClearThreads}, stream, static_cast<uint32_t*>(words),
         count);
}

}  // namespace g8
