// Planning and launching one grouped GEMM.
#pragma once

#include "kernels/backward.h"
#include "kernels/stock.h"

namespace g8 {

class GroupedGemm {
 public:
  GroupedGemm(const Problem& problem, const Gpu& gpu, const Overrides& overrides);

  // Device memory that run() needs beside its arguments. On Hopper it is usually 0.
  int64_t scratch_bytes(const GemmArgs& args) const;

  // The operands' bases and strides must be multiples of kVectorBytes.
  void run(const GemmArgs& args, void* scratch, cudaStream_t stream) const;

 private:
  Problem problem_;
  int sm_count_;
  Plan plan_;
};

// What run() does on Blackwell. `scratch` has the total_bytes of carve_stock_arrays().
void run_stock_gemm(StockLauncher launcher, const GemmArgs& args, int sm_count, void* scratch,
                    cudaStream_t stream);

// multiply_groups_bf16(), which only a build for Hopper has.
void run_bf16_products(const FloatRows& a, const FloatRows& b, const GroupSpan* spans, int groups, void* out,
                       Dtype out_dtype, cudaStream_t stream);

}  // namespace g8
