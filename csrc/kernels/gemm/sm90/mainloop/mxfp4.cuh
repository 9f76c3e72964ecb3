// The mainloop for MXFP4 weights, which it expands to e4m3 in registers.
//
// A slice is 128 of K, so it has four blocks in each weight row. Each block is expanded under its scale's
// ratio to the largest of the four, and that largest scales the slice's sum as it is added in float32.
// A row in which a ratio is too small for e4m3 takes that slice block by block instead. Either way a slice
// adds one term to a row's sum, which depends on no other row.
#pragma once

#include "kernels/gemm/sm90/mainloop/mxfp4_stage.cuh"

namespace g8::sm90 {

// A slice of weights as the wgmmas take them, with the scale of each row's sum.
struct ExpandedSlice {
  uint32_t weights[kMmasPerSlice][4];
  float scales[2];

  __device__ __forceinline__ void fence() {
#pragma unroll
    for (auto& block : weights) fence_operands<4>(block);
  }
};

template <class C, int kTokens>
class Mainloop<C, kTokens, MainloopId::kMxfp4> : public MainloopBase<C, kTokens> {
  using Base = MainloopBase<C, kTokens>;
  using Base::acc_, Base::fragment_, Base::pipeline_, Base::kRun, Base::kRunRegisters;
  using Slice = ExpandedSlice;
  static constexpr int kSlices = C::kTokenSlices;

 public:
  using Base::Base;

  __device__ __forceinline__ void run(int k) {
    this->clear();
    // The compiler would load a constant that it can see through again for each use.
    const uint32_t ones = permute_bytes(kByteOnes, kByteOnes, fragment_.column);
    const int blocks = uniform(k / kMxBlock);
    if constexpr (kOverlaps) {
      run_overlapped(blocks, ones);
    } else {
      run_in_turn(blocks, ones);
    }
  }

 private:
  // A large tile has its SM to itself, and only two warpgroups to fill each other's waits.
  static constexpr bool kOverlaps = C::kWarpgroups > 1;
  // The other blocks' codes are loaded after a slice's first wgmma, or ptxas would expand them all before it.
  static constexpr int kEarlyBlocks = 2;
  static constexpr int kStageBlocks = kSlices * kMmasPerSlice;

  // What a stage's scales come to, for each slice and each of the thread's rows.
  struct Factors {
    uint32_t shifts[kSlices][2];
    float scales[kSlices][2];
    bool may_be_spoilt;  // in any row of the warpgroup

    __device__ __forceinline__ void take(const Mxfp4Stage<C>& stage, int warpgroup) {
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        shifts[i / 2][i % 2] = stage.shifts(i / 2, i % 2);
        scales[i / 2][i % 2] = stage.largest_scale(i / 2, i % 2);
      }
      may_be_spoilt = any_in_warpgroup(stage.may_shift_too_far(), warpgroup);
    }
  };

  __device__ int warpgroup() const { return C::kWarpgroups > 1 ? fragment_.warpgroup : 0; }

  // Each block is expanded during the wgmma of the one before, and the next stage's scales are worked out
  // during this one's last wgmmas. The inner loop runs until it finds a stage that needs a closer look.
  __device__ __forceinline__ void run_overlapped(int blocks_left, uint32_t ones) {
#pragma unroll 1
    do {
      pipeline_.wait_full();
      const Mxfp4Stage<C> stage(pipeline_, fragment_, blocks_left);
      Factors factors;
      factors.take(stage, warpgroup());
      if (__builtin_expect(factors.may_be_spoilt, 0) && has_spoilt_rows(stage)) {
        multiply_carefully(stage);
        pipeline_.advance();
        blocks_left -= kStageBlocks;
        continue;
      }
      Slice slice;
      load_codes<0, kEarlyBlocks>(stage, 0, slice);
#pragma unroll 1
      do {
        blocks_left -= kStageBlocks;
        multiply_stage(slice, factors, blocks_left, ones);
      } while (blocks_left > 0 && !factors.may_be_spoilt);
    } while (blocks_left > 0);
  }

  // Into the registers that they are then expanded in.
  template <int kFirstBlock, int kEndBlock>
  __device__ __forceinline__ static void load_codes(const Mxfp4Codes<C>& stage, int index, Slice& slice) {
#pragma unroll
    for (int i = 4 * kFirstBlock; i < 4 * kEndBlock; ++i)
      slice.weights[i / 4][i % 4] = stage.codes(index * kMmasPerSlice + i / 4, i % 2, i % 4 / 2);
  }

  // Takes this stage's first codes and its factors, and leaves the next one's in their place.
  __device__ __forceinline__ void multiply_stage(Slice& slice, Factors& factors, int blocks_after,
                                                 uint32_t ones) {
    const Pipeline<C> stage = pipeline_;
    const SmemDescriptor tokens(stage.tokens(0));
    pipeline_.advance();
    // After the last stage there is nothing to wait for. Reading that one again spares a branch.
    Pipeline<C> next = stage;
    next.move_to(blocks_after > 0 ? pipeline_.stage() : stage.stage());
#pragma unroll
    for (int index = 0; index < kSlices; ++index) {
      const float scales[] = {factors.scales[index][0], factors.scales[index][1]};
      this->for_each_run([&](auto first, auto is_last) {
        const bool ends_stage = is_last && index == kSlices - 1;
#pragma unroll
        for (int block = 0; block < kMmasPerSlice; ++block) {
          uint32_t (&weights)[4] = slice.weights[block];
          if constexpr (first == 0) {
#pragma unroll
            for (int i = 0; i < 4; ++i)
              weights[i] = E2m1Table(byte_of(factors.shifts[index][i % 2], block), ones)(weights[i]);
            fence_operands<4>(weights);
          }
          if (first == 0 || block == 0) cute::warpgroup_arrive();
          wgmma_e4m3<kRun>(partial_, weights,
                           tokens.at(index * C::kTokenSliceBytes + first * kSliceBytes + block * kMmaBytes),
                           block > 0);
          if (first == 0 && block == 0)
            load_codes<kEarlyBlocks, kMmasPerSlice>(Mxfp4Codes<C>(stage, fragment_), index, slice);
        }
        cute::warpgroup_commit_batch();
        if (ends_stage) {
          if (blocks_after > 0) pipeline_.wait_full();
          factors.take(Mxfp4Stage<C>(next, fragment_, blocks_after), warpgroup());
        }
        cute::warpgroup_wait<0>();
        fence_operands<kRunRegisters>(partial_);
        if (is_last)
          load_codes<0, kEarlyBlocks>(Mxfp4Codes<C>(ends_stage ? next : stage, fragment_),
                                      (index + 1) % kSlices, slice);
        if (ends_stage) stage.release();
        add_scaled<kRunRegisters>(acc_ + first / 2, partial_, scales);
      });
    }
  }

  // Expands a whole stage, and then multiplies it.
  __device__ __forceinline__ void run_in_turn(int blocks_left, uint32_t ones) {
#pragma unroll 1
    do {
      pipeline_.wait_full();
      const Mxfp4Stage<C> stage(pipeline_, fragment_, blocks_left);
      // After the branch below, these would run once the wgmmas had ended, with nothing to hide them.
      pipeline_.advance_now();
      blocks_left -= kStageBlocks;
      asm volatile("" : "+r"(blocks_left));
      Slice slices[kSlices];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) slices[slice] = expand(stage, slice, ones);
      if (__builtin_expect(any_in_warpgroup(stage.may_shift_too_far(), warpgroup()), 0) &&
          has_spoilt_rows(stage)) {
        multiply_carefully(stage);
      } else {
        multiply<kSlices>(stage, slices, 0, [&] { stage.place.release(); });
      }
    } while (blocks_left > 0);
  }

  __device__ __forceinline__ static Slice expand(const Mxfp4Stage<C>& stage, int slice, uint32_t ones) {
    Slice expanded;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t shifts = stage.shifts(slice, half);
      expanded.scales[half] = stage.largest_scale(slice, half);
#pragma unroll
      for (int block = 0; block < kMmasPerSlice; ++block) {
        stage.expand(slice * kMmasPerSlice + block, half, E2m1Table(byte_of(shifts, block), ones),
                     expanded.weights[block]);
      }
    }
    return expanded;
  }

  // Adds the products of kParts slices, from the stage's `first_slice`. Each is summed apart. `after` is
  // called when the last wgmma is done.
  template <int kParts, class After>
  __device__ __forceinline__ void multiply(const Mxfp4Stage<C>& stage, Slice* parts, int first_slice,
                                           After after) {
    const SmemDescriptor tokens(stage.place.tokens(first_slice));
#pragma unroll
    for (int part = 0; part < kParts; ++part) parts[part].fence();
    this->for_each_run([&](auto first, auto is_last) {
      run_wgmmas<kParts * kRunRegisters>(partial_, [&] {
#pragma unroll
        for (int i = 0; i < kParts * kMmasPerSlice; ++i) {
          const int part = i % kParts, block = i / kParts;
          wgmma_e4m3<kRun>(partial_ + part * kRunRegisters, parts[part].weights[block],
                           tokens.at(part * C::kTokenSliceBytes + first * kSliceBytes + block * kMmaBytes),
                           block > 0);
        }
      });
      if constexpr (is_last) after();
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        add_scaled<kRunRegisters>(acc_ + first / 2, partial_ + part * kRunRegisters, parts[part].scales);
    });
  }

  __device__ __forceinline__ bool has_spoilt_rows(const Mxfp4Stage<C>& stage) const {
    bool has_any = false;
#pragma unroll 1
    for (int i = 0; i < 2 * kSlices; ++i) has_any |= is_inexact(stage, i / 2, i % 2);
    return any_in_warpgroup(has_any, warpgroup());
  }

  // Each row takes its term of a slice from one of the two ways, and zero from the other.
  __device__ __forceinline__ void multiply_carefully(const Mxfp4Stage<C>& stage) {
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) {
      const bool is_spoilt[] = {is_inexact(stage, slice, 0), is_inexact(stage, slice, 1)};
      multiply_by_blocks<0>(stage, slice, is_spoilt);
      Slice expanded = expand(stage, slice, kByteOnes);
#pragma unroll
      for (int i = 0; i < 4 * kMmasPerSlice; ++i) {
        if (is_spoilt[i % 2]) expanded.weights[i / 4][i % 4] = 0;
      }
      multiply<1>(stage, &expanded, slice, [] {});
    }
    stage.place.release();
  }

  // A quantizer gives a block of zeros the least scale, which does no harm.
  __device__ __forceinline__ bool is_inexact(const Mxfp4Stage<C>& stage, int slice, int half) const {
    const uint32_t shifts = stage.shifts(slice, half);
    uint32_t lost = 0;
#pragma unroll 1
    for (int block = 0; block < kMmasPerSlice; ++block) {
      const int in_stage = slice * kMmasPerSlice + block;
      if (byte_of(shifts, block) > kMaxE2m1Shift)
        lost |= stage.codes(in_stage, half, 0) | stage.codes(in_stage, half, 1);
    }
    return any_in_row(lost & 0x7777);
  }

  // A few tokens at a time, since their terms need registers of their own.
  template <int kFirst>
  __device__ __forceinline__ void multiply_by_blocks(const Mxfp4Stage<C>& stage, int slice,
                                                     const bool (&is_wanted)[2]) {
    constexpr int kCount = smaller(kTokens - kFirst, C::kWarpgroups > 1 ? 48 : 32);
    float terms[kCount / 2] = {};
#pragma unroll 1
    for (int block = 0; block < kMmasPerSlice; ++block) {
      uint32_t weights[4];
      float scales[2], sums[kCount / 2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        stage.expand(slice * kMmasPerSlice + block, half, E2m1Table(0), weights);
        const float scale = e8m0_to_float(byte_of(stage.scale_bytes(slice, half), block));
        scales[half] = is_wanted[half] ? scale : 0;
      }
      fence_operands<4>(weights);
      const SmemDescriptor tokens(stage.place.tokens(slice) + block * kMmaBytes);
      run_wgmmas<kCount / 2>(
          sums, [&] { wgmma_e4m3<kCount>(sums, weights, tokens.at(kFirst * kSliceBytes), false); });
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) terms[i] = fmaf(sums[i], scales[i / 2 % 2], terms[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) acc_[kFirst / 2 + i] += terms[i];
    fence_operands<kCount / 2>(acc_ + kFirst / 2);
    if constexpr (kFirst + kCount < kTokens) multiply_by_blocks<kFirst + kCount>(stage, slice, is_wanted);
  }

  float partial_[kSlices * kRunRegisters];
};

}  // namespace g8::sm90
