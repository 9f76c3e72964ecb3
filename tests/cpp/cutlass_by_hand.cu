// A slow stand-in for the kernels that Hopper has no CUTLASS counterpart of.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "kernels/gemm/sm100/types.cuh"
#include "stand_ins.h"

namespace g8::test {

using namespace sm100;

// Does what the arrays tell CUTLASS's kernel to, through CUTLASS's own layouts. Like the MMA, it also applies
// the scales of the padding along K.
template <bool kMx, class Out>
__global__ void plain_kernel(CutlassArrays arrays) {
  const int entry = blockIdx.x;
  const GroupShape shape = static_cast<GroupShape*>(arrays.shapes)[entry];
  const int features = cute::get<0>(shape), tokens = cute::get<1>(shape), depth = cute::get<2>(shape);
  for (int element = threadIdx.x; element < features * tokens; element += blockDim.x) {
    const int feature = element % features, token = element / features;
    const auto value = [&](const void** data, void* strides, const void** scales, void* layouts, int row,
                           int i) {
      const int64_t stride = cute::get<0>(static_cast<OperandStride*>(strides)[entry]);
      const float held =
          i < depth ? float(static_cast<const __nv_fp8_e4m3*>(data[entry])[row * stride + i]) : 0.0f;
      if (!kMx) return held * static_cast<const float*>(scales[entry])[row];
      return held * float(static_cast<const __nv_fp8_e8m0*>(
                        scales[entry])[static_cast<ScaleLayout*>(layouts)[entry](row, i, 0)]);
    };
    float sum = arrays.bias ? arrays.bias[entry][feature] : 0;
    for (int i = 0; i < round_up(depth, 128); ++i) {
      sum += value(arrays.w, arrays.w_strides, arrays.w_scale, arrays.w_scale_layouts, feature, i) *
             value(arrays.x, arrays.x_strides, arrays.x_scale, arrays.x_scale_layouts, token, i);
    }
    static_cast<Out*>(
        arrays.out[entry])[token * cute::get<1>(static_cast<OutputStride*>(arrays.out_strides)[entry]) +
                           feature] = Out(sum);
  }
}

template <bool kMx, class Out>
void launch_plain(const CutlassArrays& arrays, int, cudaStream_t stream) {
  plain_kernel<kMx, Out><<<arrays.entries, 512, 0, stream>>>(arrays);
}

CutlassKernel plain_stand_in(bool is_mx, bool has_float_output) {
  const auto no_workspace = [](int, int) { return int64_t{0}; };
  if (has_float_output) return {no_workspace, is_mx ? launch_plain<true, float> : launch_plain<false, float>};
  return {no_workspace, is_mx ? launch_plain<true, __nv_bfloat16> : launch_plain<false, __nv_bfloat16>};
}

}  // namespace g8::test
