// Random operands on the GPU. Buffers are exactly as large as their contents, so that compute-sanitizer sees
// any stray access.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/common/cuda_error.h"
#include "kernels/common/views.h"
#include "runtime/device.h"

namespace g8::test {

inline constexpr int kSkipped = 77;
inline std::mt19937 random_bits(3);

template <class Element>
class Buffer {
 public:
  template <class Fill>
  Buffer(size_t count, Fill fill) : host(count) {
    std::generate(host.begin(), host.end(), fill);
    check_cuda(cudaMalloc(&device, count * sizeof(Element)), "allocating");
    check_cuda(cudaMemcpy(device, host.data(), count * sizeof(Element), cudaMemcpyHostToDevice), "uploading");
  }
  Buffer(size_t count) : Buffer(count, [] { return Element(123); }) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(device); }

  void download() {
    check_cuda(cudaMemcpy(host.data(), device, host.size() * sizeof(Element), cudaMemcpyDeviceToHost),
               "running");
  }

  std::vector<Element> host;
  void* device = nullptr;
};

inline double from_e4m3(uint8_t byte) {
  const int exponent = byte >> 3 & 15, mantissa = byte & 7;
  return (byte & 128 ? -1 : 1) *
         (exponent ? std::ldexp(8 + mantissa, exponent - 10) : std::ldexp(mantissa, -9));
}

inline double from_bf16(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

// Random FP8 rows under random power-of-two scales, in the form that a scaling reads.
struct Operand {
  Operand(int groups, int rows, int k, Scaling scaling, bool is_weight)
      : k(k),
        rows(rows),
        is_mx(scaling == Scaling::kMx),
        block_k(is_mx                           ? kMxBlock
                : scaling == Scaling::kBlock128 ? kBlockwiseBlock
                                                : k),
        block_rows(is_weight && scaling == Scaling::kBlock128 ? kBlockwiseBlock : 1),
        across(ceil_div(k, block_k)),
        down(ceil_div(rows, block_rows)),
        data(size_t(groups) * rows * k, [] { return random_bits() % 0x50 | (random_bits() & 128); }),
        bytes(size_t(groups) * down * across, [] { return 124 + random_bits() % 7; }),
        floats(bytes.host.size(),
               [byte = bytes.host.begin()]() mutable { return std::ldexp(1.0f, *byte++ - 127); }) {
    for (size_t i = 0; i < data.host.size(); ++i) {
      const size_t scale = (i / k / rows * down + i / k % rows / block_rows) * across + i % k / block_k;
      values.push_back(from_e4m3(data.host[i]) * floats.host[scale]);
    }
  }

  InputFactors scales(bool per_group) const {
    return {is_mx ? bytes.device : floats.device, per_group ? down * across : 0, across, 1};
  }

  int k, rows;
  bool is_mx;
  int block_k, block_rows, across, down;
  Buffer<uint8_t> data, bytes;
  Buffer<float> floats;
  std::vector<double> values;
};

inline bool has_hopper() {
  int devices = 0;
  const bool found = cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0 &&
                     device_at(0).support.gemm == Architecture::kSm90;
  if (!found) std::puts("skipped: needs a Hopper GPU");
  return found;
}

}  // namespace g8::test
