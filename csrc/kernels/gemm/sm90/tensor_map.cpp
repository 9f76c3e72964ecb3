#include "kernels/gemm/sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include "core/sm90/kernels.h"
#include "kernels/common/driver.h"

namespace g8::sm90 {

CUtensorMap make_tensor_map(const void* data, Dtype element, std::initializer_list<MapDimension> dimensions,
                            CUtensorMapL2promotion fetch, bool swizzles_halves) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const CUtensorMapDataType type = element == Dtype::kBfloat16  ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                   : element == Dtype::kFloat16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                                                : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const int element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 2;
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
  int rank = 0;
  for (const MapDimension& dimension : dimensions) {
    sizes[rank] = dimension.size;
    // A dimension of one entry may carry any stride, but the driver still checks it.
    strides[rank] = dimension.size > 1 ? dimension.stride * element_bytes : kVectorBytes;
    box[rank++] = dimension.box;
  }
  const CUtensorMapSwizzle swizzle = box[0] * element_bytes == kSliceBytes ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzles_halves                     ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, rank, const_cast<void*>(data), sizes, strides + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, fetch, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("grouped_fp8: the driver refused a TMA descriptor (CUresult " +
                             std::to_string(status) + ")");
  }
  return map;
}

}  // namespace g8::sm90
