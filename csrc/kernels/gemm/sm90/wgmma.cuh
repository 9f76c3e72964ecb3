// Warpgroup MMAs (wgmma): 64 weight rows by a run of tokens.
//
// In a result, a thread holds weight rows `row` and `row + 8` of the tokens 8j + `column` and
// 8j + `column` + 1: element 4j + 2h + e is row `row + 8h`, token 8j + `column` + e.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "kernels/gemm/sm90/config.cuh"

namespace g8::sm90 {

inline constexpr int kMmaBytes = 32;  // of K, in one MMA
inline constexpr int kMmasPerSlice = kSliceBytes / kMmaBytes;

// Moves a value that all lanes share into a uniform register. With every branch around the MMAs decided
// this way, their descriptors stay out of the registers that the accumulators need. A shuffle is not enough.
__device__ __forceinline__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

// Whether any thread of the warpgroup passes true. Barriers 0 to 2 are the scheduler's.
__device__ __forceinline__ bool any_in_warpgroup(bool value, int warpgroup) {
  int result = value;
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.s32 %0, 1, 0, p; }"
               : "+r"(result)
               : "r"(3 + warpgroup), "n"(kWarpgroup));
  return __any_sync(kAllLanes, result);  // which tells the compiler that the lanes agree
}

// The same among the four lanes that hold one row of a wgmma.
__device__ __forceinline__ bool any_in_row(bool value) {
  return __ballot_sync(kAllLanes, value) >> threadIdx.x % kWarp / 4 * 4 & 0xf;
}

struct Fragment {
  int warpgroup;
  int row;  // within the tile
  int column;
  int scale_skew = 0;        // for MXFP4 weights: see Mxfp4Scales
  float row_scales[2] = {};  // likewise: what the mainloop leaves for the epilogue to apply
  bool has_rows_instead = false;

  __device__ static Fragment of_this_thread() {
    const int warpgroup = uniform(threadIdx.x / kWarpgroup);
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    return {warpgroup, warp * 16 + lane / 4, lane % 4 * 2};
  }
};

// A tile whose tokens take the 64-row side instead. The warpgroups take turns at runs of 64 tokens or, in a
// wide tile, each has half of the features. In a run's result, element 4j + 2h + e is token `row + 8h`,
// feature 8j + `column` + e.
template <class C>
struct TokenRuns {
  static constexpr int kFeatures = C::kIsWide ? C::kFeatures / C::kWarpgroups : C::kFeatures;
  static constexpr int kStride =
      (C::kIsWide ? 1 : C::kWarpgroups) * kMmaRows;  // between one warpgroup's runs
  static constexpr int kCount = C::kTokens / kStride;
  static constexpr int kRegisters = kFeatures / 2;

  __device__ static int first_token(const Fragment& fragment) {
    return C::kIsWide ? 0 : fragment.warpgroup * kMmaRows;
  }
  __device__ static int first_feature(const Fragment& fragment) {
    return C::kIsWide ? fragment.warpgroup * kFeatures : 0;
  }
  __device__ static int row(const Fragment& fragment) {
    return C::kIsWide ? fragment.row % kMmaRows : fragment.row;
  }
};

// Describes K-major rows of 128 swizzled bytes.
class SmemDescriptor {
 public:
  // In a cluster an address also names the block, above the bits that a descriptor holds.
  __device__ explicit SmemDescriptor(const void* shared)
      : address_(cute::cast_smem_ptr_to_uint(shared) >> 4 & 0x3fff) {}

  SmemDescriptor() = default;

  __device__ uint64_t at(int byte_offset) const {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    descriptor.bitfield.stride_byte_offset_ = 8 * kSliceBytes >> 4;
    descriptor.reg32_[0] = address_ + byte_offset / 16u;
    return descriptor.desc_;
  }

 private:
  uint32_t address_;
};

namespace detail {

template <class Atom, size_t... kIndex, class... Inputs>
__device__ __forceinline__ void issue(std::index_sequence<kIndex...>, float* acc, bool accumulate,
                                      const Inputs&... inputs) {
  static_assert(sizeof(typename Atom::CRegisters) == sizeof...(kIndex) * sizeof(float),
                "CuTe has no MMA of this width");
  using cute::SM90::GMMA::ScaleOut;
  Atom::fma(inputs..., acc[kIndex]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
}

template <int kColumns, int kMmaK>
using MmaShape = cute::Shape<cute::Int<kMmaRows>, cute::Int<kColumns>, cute::Int<kMmaK>>;

}  // namespace detail

template <int kColumns>
__device__ __forceinline__ void wgmma_e4m3(float* acc, uint64_t rows, uint64_t columns, bool accumulate) {
  using E4m3 = cutlass::float_e4m3_t;
  using Atom =
      decltype(cute::SM90::GMMA::ss_op_selector<E4m3, E4m3, float, detail::MmaShape<kColumns, 32>>());
  detail::issue<Atom>(std::make_index_sequence<kColumns / 2>{}, acc, accumulate, rows, columns);
}

template <int kColumns>
__device__ __forceinline__ void wgmma_e4m3(float* acc, const uint32_t (&weights)[4], uint64_t tokens,
                                           bool accumulate) {
  using E4m3 = cutlass::float_e4m3_t;
  using Atom =
      decltype(cute::SM90::GMMA::rs_op_selector<E4m3, E4m3, float, detail::MmaShape<kColumns, 32>>());
  detail::issue<Atom>(std::make_index_sequence<kColumns / 2>{}, acc, accumulate, weights[0], weights[1],
                      weights[2], weights[3], tokens);
}

template <int kColumns>
__device__ __forceinline__ void wgmma_bf16(float* acc, const uint32_t (&weights)[4], uint64_t tokens) {
  using Bf16 = cutlass::bfloat16_t;
  using Atom =
      decltype(cute::SM90::GMMA::rs_op_selector<Bf16, Bf16, float, detail::MmaShape<kColumns, 16>>());
  detail::issue<Atom>(std::make_index_sequence<kColumns / 2>{}, acc, true, weights[0], weights[1], weights[2],
                      weights[3], tokens);
}

// Stops the compiler from moving work on these registers across this point, into an MMA's asynchronous span.
template <int kCount, class Register>
__device__ __forceinline__ void fence_operands(Register* registers) {
#pragma unroll
  for (int i = 0; i != kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

template <int kCount>
__device__ __forceinline__ void clear_registers(float* registers) {
#pragma unroll
  for (int i = 0; i != kCount; ++i) registers[i] = 0.0f;
  fence_operands<kCount>(registers);
}

// Runs the MMAs that `issue` starts on the first kCount of `results`, does `meanwhile`, and waits for them.
template <int kCount, class Issue, class... Meanwhile>
__device__ __forceinline__ void run_wgmmas(float* results, Issue issue, Meanwhile... meanwhile) {
  cute::warpgroup_arrive();
  issue();
  cute::warpgroup_commit_batch();
  (meanwhile(), ...);
  cute::warpgroup_wait<0>();
  fence_operands<kCount>(results);
}

}  // namespace g8::sm90
