// Fetching the scales of a block's 4-bit weights. They are copied as they lie.
#pragma once

#include "kernels/gemm/sm90/load/async_copy.cuh"
#include "kernels/moe/one_token/share.cuh"

namespace g8::one_token {

// The first step needs up's, so they go as bulk copies, ahead of the weights. Warp w copies those of units w,
// w + kWarps and so on.
class UpScales {
 public:
  // It needs only the count of the picks.
  __device__ __forceinline__ UpScales(const Params& params, const UpShare& share)
      : params_(params), share_(share), warp_(sm90::uniform(threadIdx.x / kWarp)), first_(locate(warp_)) {}

  // Follows a change of the share.
  __device__ __forceinline__ void aim() { first_ = locate(warp_); }

  __device__ __forceinline__ void start(const Picks& picks) const {
    if (warp_ < share_.units) copy(picks, warp_, first_);
    if (warp_ + kWarps < share_.units) copy(picks, warp_ + kWarps, locate(warp_ + kWarps));
    if (warp_ == kWarps - 1 && cute::elect_one_sync())
      control_of(params_).scales_full.arrive_and_expect_tx(2 * share_.units * group_bytes());
    __syncwarp();
  }

  // `turn` counts the block's earlier shares. The vote tells the compiler that the lanes leave together.
  __device__ __forceinline__ static void wait(const Params& params, unsigned turn) {
    while (!__all_sync(kAllLanes, control_of(params).scales_full.try_wait(turn % 2))) {
    }
  }

 private:
  struct Unit {
    unsigned pick, offset;  // of its first row, in its expert's scales
  };

  __device__ unsigned group_bytes() const {
    return 4 * group_scale_words(Scaling::kMxfp4, params_.layer.up.k);
  }
  __device__ bool alternates() const { return halves_of(params_.layer.activation) == Halves::kInterleaved; }

  __device__ __forceinline__ Unit locate(unsigned index) const {
    const unsigned unit = share_.first + index;
    return {params_.pick_units.quotient(unit), params_.pick_units.remainder(unit) * group_bytes()
                                                   << alternates()};
  }

  __device__ __forceinline__ void copy(const Picks& picks, unsigned index, const Unit& unit) const {
    const InputFactors& scales = params_.layer.up.scale;
    const uint8_t* source =
        static_cast<const uint8_t*>(scales.data) + unit.offset + picks.group(unit.pick) * scales.group_stride;
    uint8_t* target = shared_at<uint8_t>(params_.layout.up_scales + 2 * index * group_bytes());
    uint64_t* barrier = sm90::address_of(control_of(params_).scales_full);
    const unsigned to_second = group_bytes() * (alternates() ? 1 : params_.pick_units.value);
    if (cute::elect_one_sync()) {
      cute::SM90_BULK_COPY_G2S::copy(source, barrier, target, group_bytes());
      cute::SM90_BULK_COPY_G2S::copy(source + to_second, barrier, target + group_bytes(), group_bytes());
    }
    __syncwarp();
  }

  const Params& params_;
  const UpShare& share_;
  unsigned warp_;
  Unit first_;
};

// Eight of down's rows of scales may not fill whole vectors, as at I = 1440, so the threads copy those.
inline constexpr unsigned kDownScalePiece = 8;

__device__ __forceinline__ void copy_down_scales(const Params& params, const Picks& picks,
                                                 const DownShare& share) {
  const Projection& down = params.layer.down;
  const unsigned row_bytes = down.k / unsigned{kMxBlock}, bytes = share.columns * row_bytes;
  // Each pick has a power of two of the threads.
  const unsigned shift = __clz(max(picks.count, 1) - 1) - __clz(kThreads - 1), pick = threadIdx.x >> shift;
  const uint8_t* source = static_cast<const uint8_t*>(down.scale.data) +
                          picks.group(pick) * down.scale.group_stride + share.first_column * row_bytes;
  const uint32_t target =
      cute::cast_smem_ptr_to_uint(shared_at<uint8_t>(params.layout.down_scales)) + pick * bytes;
#pragma unroll 1
  for (unsigned i = (threadIdx.x - (pick << shift)) * kDownScalePiece; pick < picks.count && i < bytes;
       i += kDownScalePiece << shift)
    sm90::copy_two_words_async(target + i, source + i);
  __syncwarp();
}

}  // namespace g8::one_token
