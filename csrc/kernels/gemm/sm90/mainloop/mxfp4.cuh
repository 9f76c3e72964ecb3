// The mainloop for MXFP4 weights, which it expands to e4m3 in registers.
//
// Every instruction here shows in the GEMM's time. So each row has one scale for the whole tile, which waits
// for the epilogue, and each block is expanded under its ratio to that. If a ratio turns out not to fit
// e4m3, Mxfp4AnyScales takes over from that span on. Its sums differ by powers of two alone, so the
// bits do not depend on where that happens.
#pragma once

#include "kernels/gemm/sm90/mainloop/mxfp4_any_scales.cuh"

namespace g8::sm90 {

template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kMxfp4> : public Mxfp4AnyScales<C, kTokens> {
  using Base = Mxfp4AnyScales<C, kTokens>;
  using Base::acc_, Base::exists, Base::fragment_, Base::kRun, Base::kRunRegisters, Base::kSlices,
      Base::partial_, Base::pipeline_;
  using Codes = Mxfp4Codes<C>;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    this->clear();
    this->blocks_ = uniform(k / kMxBlock);
    pipeline_.wait_full();
    const ScaleWindow window(pipeline_, fragment_);
    if constexpr (kOverlaps) {
      run_overlapped(window);
    } else {
      run_in_turn(window);
    }
    float (&scales)[2] = fragment_.row_scales;
    scales[0] = window.top_scale(0), scales[1] = window.top_scale(1);
    if (__builtin_expect(exists(slice_), 0)) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) acc_[i] *= scales[i / 2 % 2];
      scales[0] = scales[1] = 1;
      this->run_with_any_scales(slice_);
    }
  }

 private:
  // Few tokens' wgmmas are too short to hide an expansion, and leave registers for two slices' sums. With
  // four warpgroups on an SM, each has half as many registers.
  static constexpr bool kOverlaps =
      kSlices == 1 || kTokens > (C::kWarpgroups * C::kBlocksPerSm < 4 ? 96 : 16);
  // The other blocks' codes are loaded after a slice's first wgmma, or ptxas would expand them all before it.
  static constexpr int kEarlyBlocks = 2;

  __device__ bool starts_span() const { return unsigned(slice_) % kScaleSpanSlices == 0; }

  __device__ __forceinline__ void load_span(const ScaleWindow& window, const Pipeline<C>& stage) {
    shifts_ = window.shifts(load_span_scales(stage, fragment_));
  }

  // Whether any of the warpgroup's rows leaves its window in this span.
  __device__ __forceinline__ bool strays() const {
    return this->any_in_own_warpgroup(!ScaleWindow::holds(shifts_, this->own_blocks(slice_)));
  }

  __device__ __forceinline__ void add(float* acc, const float* sums) const {
#pragma unroll
    for (int i = 0; i < kRunRegisters; ++i) acc[i] += sums[i];
    fence_operands<kRunRegisters>(acc);
  }

  // Into the registers that they are then expanded in.
  template <int kFirstBlock, int kEndBlock>
  __device__ __forceinline__ static void load_codes(const Codes& stage, int index, ExpandedSlice& slice) {
#pragma unroll
    for (int i = 4 * kFirstBlock; i < 4 * kEndBlock; ++i)
      slice.weights[i / 4][i % 4] = stage.codes(index * kMmasPerSlice + i / 4, i % 2, i % 4 / 2);
  }

  __device__ __forceinline__ void expand(ExpandedSlice& slice, int block, const uint32_t (&shifts)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      slice.weights[block][i] = E2m1Table(byte_of(shifts[i % 2], block), ones_)(slice.weights[block][i]);
    fence_operands<4>(slice.weights[block]);
  }

  // Expands a whole stage, and then multiplies it. Its scales are checked meanwhile, since they nearly always
  // hold.
  __device__ __forceinline__ void run_in_turn(const ScaleWindow& window) {
#pragma unroll 1
    while (true) {
      const Pipeline<C> current = pipeline_;
      const SmemDescriptor tokens(current.tokens(0));
      if (starts_span()) load_span(window, current);
      ExpandedSlice slices[kSlices];
#pragma unroll
      for (int index = 0; index < kSlices; ++index) {
        const uint32_t shifts[] = {shifts_.of(slice_ + index, 0), shifts_.of(slice_ + index, 1)};
        load_codes<0, kMmasPerSlice>(this->codes_at(current), index, slices[index]);
#pragma unroll
        for (int block = 0; block < kMmasPerSlice; ++block) expand(slices[index], block, shifts);
      }
      const auto issue = [&] {
#pragma unroll
        for (int i = 0; i < kSlices * kMmasPerSlice; ++i) {
          const int index = i % kSlices, block = i / kSlices;
          wgmma_e4m3<kRun>(partial_ + index * kRunRegisters, slices[index].weights[block],
                           tokens.at(index * C::kTokenSliceBytes + block * kMmaBytes), block > 0);
        }
      };
      bool is_spoilt;
      run_wgmmas<kSlices * kRunRegisters>(partial_, issue, [&] {
        is_spoilt = starts_span() && strays();
        pipeline_.advance_now();
      });
      if (__builtin_expect(is_spoilt, 0)) return pipeline_.follow_if(true, current);
      current.release();
#pragma unroll
      for (int index = 0; index < kSlices; ++index) add(acc_, partial_ + index * kRunRegisters);
      if (!exists(slice_ += kSlices)) return;
      pipeline_.wait_full();
    }
  }

  // Each block is expanded during the wgmma of the one before, and the next slice's shifts are found during
  // this one's last wgmmas.
  __device__ __forceinline__ void run_overlapped(const ScaleWindow& window) {
    load_span(window, pipeline_);
    Codes stage = this->codes_at(pipeline_);
    SmemDescriptor tokens(pipeline_.tokens(0));
    uint32_t shifts[] = {shifts_.of(0, 0), shifts_.of(0, 1)};
    ExpandedSlice slice;
    load_codes<0, kEarlyBlocks>(stage, 0, slice);
    if (__builtin_expect(strays(), 0)) return;
    bool goes_on;
#pragma unroll 1
    do {
      const Pipeline<C> current = pipeline_;
#pragma unroll
      for (int index = 0; index < kSlices; ++index) {
        this->for_each_run([&](auto first, auto is_last) {
          const bool ends_stage = is_last && index == kSlices - 1;
#pragma unroll
          for (int block = 0; block < kMmasPerSlice; ++block) {
            if (first == 0) expand(slice, block, shifts);
            if (first == 0 || block == 0) cute::warpgroup_arrive();
            wgmma_e4m3<kRun>(partial_, slice.weights[block],
                             tokens.at(index * C::kTokenSliceBytes + first * kSliceBytes + block * kMmaBytes),
                             block > 0);
            if (first == 0 && block == 0) load_codes<kEarlyBlocks, kMmasPerSlice>(stage, index, slice);
          }
          cute::warpgroup_commit_batch();
          if (is_last) ++slice_;
          if (ends_stage) {
            pipeline_.advance();
            // After the last stage there is nothing to wait for. Reading that one again spares a branch.
            Pipeline<C> next = current;
            next.follow_if(exists(slice_), pipeline_);
            next.wait_full();
            stage = this->codes_at(next), tokens = SmemDescriptor(next.tokens(0));
            goes_on = exists(slice_);
            if (starts_span()) {
              load_span(window, next);
              goes_on &= !strays();
            }
          }
          if (is_last) shifts[0] = shifts_.of(slice_, 0), shifts[1] = shifts_.of(slice_, 1);
          cute::warpgroup_wait<0>();
          fence_operands<kRunRegisters>(partial_);
          if (is_last) load_codes<0, kEarlyBlocks>(stage, (index + 1) % kSlices, slice);
          if (ends_stage) current.release();
          add(acc_ + first / 2, partial_);
        });
      }
    } while (goes_on);
  }

  int slice_ = 0;     // of K, the next to multiply
  SpanWords shifts_;  // of its span
  // The compiler would load a constant that it can see through again for each use.
  const uint32_t ones_ = permute_bytes(kByteOnes, kByteOnes, fragment_.column);
};

}  // namespace g8::sm90
