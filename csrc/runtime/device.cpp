#include "runtime/device.h"

#include <cudaTypedefs.h>

#include <atomic>
#include <mutex>

#include "kernels/common/driver.h"

namespace g8 {
namespace {

const std::string kQuerying =
    "querying the GPU (this build needs a CUDA " + std::to_string(CUDART_VERSION / 1000) +
    " driver or later; reinstall with an nvcc that suits the driver, or set GROUPED_FP8_PORTABLE=1)";

Device query(int index) {
  if (is_portable_everywhere()) return {};  // which then needs no driver that our runtime can use
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, name, index), kQuerying.c_str());
    return value;
  };
  const double memory_bytes =
      2.0 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, index), "reading the GPU's name");
  const Support support = support_for(10 * properties.major + properties.minor);
  return {{properties.name, properties.multiProcessorCount,
           static_cast<int>(properties.sharedMemPerMultiprocessor),
           memory_bytes / attribute(cudaDevAttrClockRate), support.gemm},
          support};
}

}  // namespace

const Device& device_at(int index) {
  static Device devices[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  if (index < 0 || index >= kMaxDevices) {
    throw std::runtime_error("grouped_fp8: a device index must be under " + std::to_string(kMaxDevices));
  }
  if (!known[index].load(std::memory_order_acquire)) {
    const std::lock_guard lock(mutex);
    if (!known[index]) devices[index] = query(index);
    known[index].store(true, std::memory_order_release);
  }
  return devices[index];
}

void bind_context(int index) {
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  if (get_current(&context) != CUDA_SUCCESS || !context)
    check_cuda(cudaSetDevice(index), "selecting the device");
}

}  // namespace g8
