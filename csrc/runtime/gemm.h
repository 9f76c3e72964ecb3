// Planning and launching one grouped GEMM.
#pragma once

#include "kernels/gemm.h"

namespace g8 {

class GroupedGemm {
 public:
  GroupedGemm(const Problem& problem, const Gpu& gpu, const Overrides& overrides);

  // Device memory that run() needs beside its arguments. It depends on x alone, and is usually 0.
  int64_t scratch_bytes(const GemmArgs& args) const;

  // The operands' bases and strides must be multiples of kVectorBytes.
  void run(GemmArgs args, void* scratch, cudaStream_t stream) const;

 private:
  Problem problem_;
  int sm_count_;
  Plan plan_;
};

}  // namespace g8
