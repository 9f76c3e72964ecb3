// The entry points around CUTLASS's own pointer-array GEMM, which serves Blackwell. Weights are its A and
// tokens its B, so its M counts features and its N tokens.
#pragma once

#include "kernels/gemm/gemm.h"

namespace g8 {

// What CUTLASS's kernel reads, carved out of one scratch buffer. The arrays have an entry for each group
// that has rows, in order, and then entries with no work.
struct CutlassArrays {
  int entries;
  void* shapes;
  const void **w, **x;
  void** out;
  void *w_strides, *x_strides, *out_strides;
  const void **w_scale, **x_scale;  // float32 vectors, or blocked MX scales
  void *w_scale_layouts, *x_scale_layouts;
  const float** bias;  // null if there is none

  uint8_t *w_scale_storage, *x_scale_storage;
  float* bias_storage;
  // Where TMA cannot write the output itself, the GEMM writes this, and finish_staged() copies it over.
  OutputView staged;
  void* workspace;
  int64_t total_bytes;
};

// One of CUTLASS's kernels.
struct CutlassKernel {
  int64_t (*workspace_bytes)(int entries, int sm_count);
  void (*launch)(const CutlassArrays&, int sm_count, cudaStream_t);
};

// With a null `scratch`, only total_bytes means anything.
CutlassArrays carve_cutlass_arrays(const CutlassKernel& kernel, const GemmArgs& args, int sm_count,
                                   void* scratch);

// Fills in the arrays from the groups on the device, and fills the output rows that no group has.
void set_up_cutlass_arrays(const GemmArgs& args, const CutlassArrays& arrays, int sm_count,
                           cudaStream_t stream);

void finish_staged(const GemmArgs& args, const CutlassArrays& arrays, int sm_count, cudaStream_t stream);

// One GEMM through `kernel`. `scratch` has the total_bytes of carve_cutlass_arrays().
inline void run_cutlass_gemm(const CutlassKernel& kernel, const GemmArgs& args, int sm_count, void* scratch,
                             cudaStream_t stream) {
  const CutlassArrays arrays = carve_cutlass_arrays(kernel, args, sm_count, scratch);
  set_up_cutlass_arrays(args, arrays, sm_count, stream);
  kernel.launch(arrays, sm_count, stream);
  if (arrays.staged.data) finish_staged(args, arrays, sm_count, stream);
}

// Instantiated once for each G8_SM100_TILE in core/kernels.def.
template <TileId kTile>
CutlassKernel sm100_kernel();

}  // namespace g8
