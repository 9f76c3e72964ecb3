// Multiplying a step of 4-bit weights, with the bits of MainloopId::kMxfp4.
//
// One ldmatrix gives a lane eight adjacent codes of each block. That is not the wgmma's order within a block,
// so the tokens are permuted to match, which changes no sum.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "kernels/common/numeric.cuh"
#include "kernels/moe/one_token/share.cuh"

namespace g8::one_token {

// Where the four tokens' elements from column `k` go.
__device__ __forceinline__ unsigned permuted_column(unsigned k) {
  return k / kMxBlock * kMxBlock + k / 4 % 2 * 16 + k % kMxBlock / 8 * 4;
}

// A warp's 16 rows of a step. Four lanes have the same two rows, so each works on the scales of one row and
// slice.
class Mxfp4Step {
  static constexpr int kBlocks = sm90::kMmasPerSlice;

 public:
  __device__ static unsigned own_half(unsigned lane) { return lane % 2; }
  __device__ static unsigned own_slice(unsigned lane) { return lane / 2 % 2; }

  // This lane's scales start at byte `offset` of shared memory, and `blocks` of them exist.
  __device__ __forceinline__ Mxfp4Step(const uint8_t* weights, const Tokens& tokens, unsigned offset,
                                       int blocks, unsigned lane)
      : weights_(weights), tokens_(tokens), lane_(lane) {
    const uint32_t* words = shared_at<uint32_t>(offset / 4 * 4);
    // Blocks past the end of K hold zeros, and take the first block's scale.
    if (blocks > 0)
      bytes_ = permute_bytes(__funnelshift_r(words[0], words[1], 8 * offset), 0,
                             0x3210 & (1 << 4 * min(blocks, kBlocks)) - 1);
    const uint32_t largest = largest_byte(bytes_);
    shifts_ = largest * kByteOnes - bytes_;
    largest_ = e8m0_to_float(largest);
  }

  // Whether any of the team's rows may have scales that are too far apart for one e4m3 operand. The whole
  // team asks.
  __device__ bool needs_care(int team) const { return sm90::any_in_warpgroup(shifts_ & 0xf8f8f8f8, team); }

  // Gives each slice's term of the sum. The whole team calls it.
  __device__ __forceinline__ void multiply(float (&terms)[2 * kSums], bool is_careful, int team) const {
    // The compiler would load a constant that it can see through again for each use.
    const uint32_t ones = permute_bytes(kByteOnes, kByteOnes, lane_ % 4);
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      float* sums = terms + slice * kSums;
      uint32_t expanded[kBlocks][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Codes codes = load_codes(slice, half);
        const uint32_t shifts = from_lane(shifts_, slice, half);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          E2m1Table(byte_of(shifts, block), ones)
              .eight(codes.of[block], expanded[block][half], expanded[block][half + 2]);
      }
#pragma unroll
      for (auto& block : expanded) sm90::fence_operands<4>(block);
      float scales[2];
      const auto issue = [&] {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          sm90::wgmma_e4m3<kColumns>(sums, expanded[block], tokens_.descriptor(slice * kBlocks + block),
                                     block > 0);
      };
      sm90::run_wgmmas<kSums>(sums, issue, [&] {
        scales[0] = from_lane(largest_, slice, 0), scales[1] = from_lane(largest_, slice, 1);
      });
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] *= scales[i / 2];
    }
    if (__builtin_expect(is_careful, 0)) {
#pragma unroll 1
      for (int slice = 0; slice < 2; ++slice) mend(slice, terms, team);
    }
  }

 private:
  struct Codes {
    uint32_t of[kBlocks];
  };

  template <class T>
  __device__ __forceinline__ static T from_lane(T value, int slice, int half) {
    return __shfl_sync(kAllLanes, value, 2 * slice + half, 4);
  }

  __device__ __forceinline__ Codes load_codes(int slice, int half) const {
    const unsigned row = lane_ % kGroupRows, vector = slice * kBlocks + lane_ / kGroupRows;
    const uint8_t* source = weights_ + half * kGroupSliceBytes + row * kSlice + (vector ^ row) * kVectorBytes;
    Codes codes;
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), codes.of[0], codes.of[1],
                                  codes.of[2], codes.of[3]);
    return codes;
  }

  // One block of those.
  __device__ __forceinline__ uint32_t load_codes(int slice, int half, int block) const {
    unsigned lane = lane_;
    asm volatile("" : "+r"(lane));  // or these rare addresses hold registers through every step
    const unsigned row = lane / 4, vector = slice * kBlocks + block;
    return reinterpret_cast<const uint32_t*>(weights_ + half * kGroupSliceBytes + row * kSlice +
                                             (vector ^ row) * kVectorBytes)[lane % 4];
  }

  // Multiplies block by block, for the rows that expansion has spoilt.
  __device__ __forceinline__ void mend(int slice, float (&terms)[2 * kSums], int team) const {
    bool is_spoilt[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t shifts = from_lane(shifts_, slice, half);
      uint32_t lost = 0;
#pragma unroll 1
      for (int block = 0; block < kBlocks; ++block)
        lost |= byte_of(shifts, block) > kMaxE2m1Shift ? load_codes(slice, half, block) : 0;
      is_spoilt[half] = sm90::any_in_row(lost & 0x77777777);
    }
    if (!sm90::any_in_warpgroup(is_spoilt[0] || is_spoilt[1], team)) return;
    float sums[kSums] = {};
#pragma unroll 1
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t expanded[4];
      float products[kSums];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        E2m1Table(0).eight(load_codes(slice, half, block), expanded[half], expanded[half + 2]);
      sm90::fence_operands<4>(expanded);
      sm90::run_wgmmas<kSums>(products, [&] {
        sm90::wgmma_e4m3<kColumns>(products, expanded, tokens_.descriptor(slice * kBlocks + block), false);
      });
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        sums[i] = fmaf(products[i], e8m0_to_float(byte_of(from_lane(bytes_, slice, i / 2), block)), sums[i]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) {
      if (i / kSums == slice && is_spoilt[i / 2 % 2]) terms[i] = sums[i % kSums];
    }
  }

  const uint8_t* weights_;
  const Tokens& tokens_;
  unsigned lane_;
  uint32_t bytes_ = 0, shifts_;
  float largest_;
};

}  // namespace g8::one_token
