// Kernel launches, overlapped with the end of the kernel before them.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "core/planner.h"
#include "kernels/cuda_error.h"

namespace g8 {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

struct LaunchShape {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool overlap = true;
  int groups = 1;  // the grid's second dimension
};

// Every kernel calls this before it touches global memory: it may have started while the kernel that
// writes its inputs, or still reads its outputs, is running.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Lifts a kernel's shared-memory limit, once on each device.
template <auto kKernel>
void allow_all_shared_memory() {
  static std::atomic<bool> done[kMaxDevices];
  int device, bytes;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  if (done[device].load(std::memory_order_acquire)) return;
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "reading the shared-memory limit");
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "raising the shared-memory limit");
  done[device].store(true, std::memory_order_release);
}

// Before Hopper a kernel cannot wait for earlier ones, so it must not start early.
inline bool can_overlap() {
  static std::atomic<int> majors[kMaxDevices];
  int device;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  int major = majors[device].load(std::memory_order_relaxed);
  if (major == 0) {
    check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "querying the GPU");
    majors[device].store(major, std::memory_order_relaxed);
  }
  return major >= 9;
}

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const LaunchShape& shape, cudaStream_t stream, const Args&... args) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX)
    throw std::runtime_error("grouped_fp8: the tensor is too large for one launch");
  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = shape.overlap;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks, shape.groups);
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes;
  config.numAttrs = shape.cluster > 1 ? 2 : can_overlap() ? 1 : 0;
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...), "a kernel launch");
}

}  // namespace g8
