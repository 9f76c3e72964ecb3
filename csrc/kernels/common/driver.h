// Functions of the CUDA driver. They are looked up at run time, so that the library loads on a machine with
// none.
#pragma once

#include "kernels/common/cuda_error.h"

namespace g8 {

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
             "looking up a function of the driver");
  if (!function) throw std::runtime_error(std::string("grouped_fp8: the CUDA driver has no ") + name);
  return reinterpret_cast<Function>(function);
}

}  // namespace g8
