// CUDA failures as exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace g8 {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later, unrelated call does not report it again
  throw std::runtime_error(std::string("grouped_fp8: ") + action + " failed: " + cudaGetErrorString(status));
}

}  // namespace g8
