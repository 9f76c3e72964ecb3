// Planning and launching one grouped GEMM.
#pragma once

#include "kernels/backward/backward.h"
#include "kernels/gemm/gemm.h"

namespace g8 {

class GroupedGemm;

// What an expert layer knows about its GEMMs, which may get them a faster kernel.
struct LayerFacts {
  bool has_final_weights = false;       // no kernel that PDL lets the GEMM overlap writes them
  int tokens = 0;                       // that the problem's rows are copies of, or 0 if they are not
  GateLayout gate = GateLayout::kNone;  // that the result goes through, if that is then quantized by
                                        // quantize_gated_blocks()
  const GroupedGemm* down = nullptr;    // that follows this one
};

class GroupedGemm {
 public:
  GroupedGemm(Problem problem, const Gpu& gpu, const Overrides& overrides, const LayerFacts& layer = {});

  // Whether run() wants x in token order, with GemmArgs::slot_of_row.
  bool gathers() const { return plan_.kernel && plan_.kernel->token_loader == TokenLoader::kGather; }

  // Whether it wants x_scale so too.
  bool gathers_scales() const { return plan_.kernel && plan_.kernel->gathers_scales(); }

  // Whether run() applies LayerFacts::gate and quantizes, with GemmArgs::activation and out_scale.
  bool gates() const { return plan_.kernel && plan_.kernel->epilogue == Epilogue::kGate; }

  // Whether it reads x only as expand_mx() writes it, so that GemmArgs::x_is_expanded can spare that pass.
  bool takes_expanded() const;

  // Device memory that run() needs beside its arguments. On Hopper it is usually 0.
  int64_t scratch_bytes(const GemmArgs& args) const;

  // The operands' bases and strides must be multiples of kVectorBytes.
  void run(const GemmArgs& args, void* scratch, cudaStream_t stream) const;

 private:
  Plan plan_;
  std::optional<Plan> second_plan_;  // for the groups that plan_ leaves
};

// wgrad_gemm_bf16(), which only a build for Hopper has.
void run_wgrad_gemm_bf16(const FloatRows& a, const FloatRows& b, const GroupExtent* extents, int groups,
                         void* out, Dtype out_dtype, cudaStream_t stream);

}  // namespace g8
