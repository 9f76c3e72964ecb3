// Kernel launches. Programmatic dependent launch (PDL) overlaps each with the end of the kernel before it.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "core/planner.h"
#include "kernels/common/cuda_error.h"

namespace g8 {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

inline constexpr int kSmallGridBlocks = 256;
inline constexpr int kSmallSharedBytes = 16 << 10;

struct LaunchShape {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool overlap = true;
  int groups = 1;  // the grid's second dimension
};

// Lets the next kernel start, up to its own pdl_wait().
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the earlier kernels to finish, and then lets the next one start. Every kernel calls this before
// it touches global memory, which those may still be writing or reading.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  pdl_launch_dependents();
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
  // An SM must be empty to trade L1 for shared memory. A small grid has no use for L1, so it leaves room for
  // a GEMM to start beside it.
  const bool leaves_room =
      shape.blocks * shape.groups <= kSmallGridBlocks && shape.shared_bytes <= kSmallSharedBytes;
  if (shape.cluster > 1) {
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  } else {
    attributes[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks, shape.groups);
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes;
  config.numAttrs = !can_overlap() ? 0 : shape.cluster > 1 || leaves_room ? 2 : 1;
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...), "a kernel launch");
}

}  // namespace g8
