// A pointer-array GEMM, from CUTLASS's collective builders, and the host code that launches it.
#pragma once

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "kernels/common/cuda_error.h"
#include "kernels/gemm/sm100/types.cuh"

namespace g8::sm100 {

namespace fusion = cutlass::epilogue::fusion;

// `Target` gives Arch, Tile, Cluster, MainloopSchedule and EpilogueSchedule, and the tile of one block,
// BlockTile.
template <class Target, bool kMx, class Out>
class CutlassGemm {
  using E4m3 = cutlass::float_e4m3_t;
  using Element = std::conditional_t<kMx, cutlass::mx_float8_t<E4m3>, E4m3>;
  using Operator =
      std::conditional_t<kMx, cutlass::arch::OpClassBlockScaledTensorOp, cutlass::arch::OpClassTensorOp>;
  using FeatureMajor = cutlass::layout::ColumnMajor*;

  // Arrays of pointers to vectors that are aligned to one element only.
  using PerFeature = fusion::Sm90ColBroadcast<0, typename Target::BlockTile, float*, float,
                                              cute::Stride<cute::_1, cute::_0, cute::_0>, 1>;
  using PerToken = fusion::Sm90RowBroadcast<0, typename Target::BlockTile, float*, float,
                                            cute::Stride<cute::_0, cute::_1, cute::_0>, 1>;
  template <template <class> class Function, class Result, class... Inputs>
  using Compute = fusion::Sm90EVT<
      fusion::Sm90Compute<Function, Result, float, cutlass::FloatRoundStyle::round_to_nearest>, Inputs...>;
  using Scaled = Compute<cutlass::multiplies, float, PerToken,
                         Compute<cutlass::multiplies, float, PerFeature, fusion::Sm90AccFetch>>;
  using Finished =
      Compute<cutlass::plus, Out, PerFeature, std::conditional_t<kMx, fusion::Sm90AccFetch, Scaled>>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Target::Arch, cutlass::arch::OpClassTensorOp, typename Target::Tile, typename Target::Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, FeatureMajor,
      kVectorBytes / sizeof(Out), Out, FeatureMajor, kVectorBytes / sizeof(Out),
      typename Target::EpilogueSchedule, Finished>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Target::Arch, Operator, Element, cutlass::layout::RowMajor*, kVectorBytes, Element,
      cutlass::layout::ColumnMajor*, kVectorBytes, float, typename Target::Tile, typename Target::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Target::MainloopSchedule>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupShape>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  // The casts name the set-up kernel's types, so this compiles only while they are CUTLASS's kernel's too.
  static typename Gemm::Arguments arguments_for(const CutlassArrays& arrays, int sm_count) {
    typename Gemm::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape = {arrays.entries, static_cast<GroupShape*>(arrays.shapes), nullptr};
    arguments.hw_info.sm_count = sm_count;

    auto& mainloop = arguments.mainloop;
    mainloop.ptr_A = reinterpret_cast<const E4m3**>(arrays.w);
    mainloop.dA = static_cast<OperandStride*>(arrays.w_strides);
    mainloop.ptr_B = reinterpret_cast<const E4m3**>(arrays.x);
    mainloop.dB = static_cast<OperandStride*>(arrays.x_strides);
    auto& epilogue = arguments.epilogue;
    epilogue.ptr_D = reinterpret_cast<Out**>(arrays.out);
    epilogue.dD = static_cast<OutputStride*>(arrays.out_strides);
    if constexpr (kMx) {
      mainloop.ptr_SFA = reinterpret_cast<const cutlass::float_ue8m0_t**>(arrays.w_scale);
      mainloop.layout_SFA = static_cast<ScaleLayout*>(arrays.w_scale_layouts);
      mainloop.ptr_SFB = reinterpret_cast<const cutlass::float_ue8m0_t**>(arrays.x_scale);
      mainloop.layout_SFB = static_cast<ScaleLayout*>(arrays.x_scale_layouts);
      epilogue.thread = {{arrays.bias}, {}, {}};
    } else {
      const auto floats = [](const void** vectors) { return reinterpret_cast<const float**>(vectors); };
      epilogue.thread = {
          {arrays.bias}, {{floats(arrays.x_scale)}, {{floats(arrays.w_scale)}, {}, {}}, {}}, {}};
    }
    return arguments;
  }

  static void check(cutlass::Status status, const char* doing) {
    if (status == cutlass::Status::kSuccess) return;
    throw std::runtime_error(std::string("grouped_fp8: CUTLASS failed while ") + doing + ": " +
                             cutlassGetStatusString(status));
  }

  // Mostly TMA descriptors, whose number differs between kernels and between CUTLASS's releases.
  static int64_t workspace_bytes(int entries, int sm_count) {
    CutlassArrays arrays{};
    arrays.entries = entries;
    return Gemm::get_workspace_size(arguments_for(arrays, sm_count));
  }

  // Not as a programmatic dependent: CUTLASS's kernels read the arrays before they wait.
  static void launch(const CutlassArrays& arrays, int sm_count, cudaStream_t stream) {
    typename Gemm::Arguments arguments = arguments_for(arrays, sm_count);
    check_cuda(cudaGetDevice(&arguments.hw_info.device_id), "finding the current device");
    Gemm gemm;
    check(Gemm::can_implement(arguments), "checking a grouped GEMM");
    check(gemm.initialize(arguments, arrays.workspace, stream), "preparing a grouped GEMM");
    check(gemm.run(stream), "launching a grouped GEMM");
  }

 public:
  static CutlassKernel kernel() { return {workspace_bytes, launch}; }
};

}  // namespace g8::sm100
