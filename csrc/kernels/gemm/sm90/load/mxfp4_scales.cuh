// Loading the scales of MXFP4 weights. A span's scales go into its first stage.
//
// A checkpoint's rows of scales may start at any byte: at K = 2880 they are 90 bytes long. So the stage takes
// the aligned words around each row's bytes, and the mainloop skips the row's skew.
#pragma once

#include "kernels/gemm/sm90/load/async_copy.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace g8::sm90 {

template <class C>
class Mxfp4Scales {
  static constexpr int kSpanK = kScaleSpanSlices * kSliceBytes, kSpanBlocks = kSpanK / kMxBlock;

 public:
  static constexpr int kRowWords = kScaleSpanSlices + 1;

  // How far into a word a row of a tile starts. Rows that are a multiple of four apart start alike.
  __device__ static int skew(const InputFactors& scales, int group, int row) {
    const auto low = [](auto value) { return static_cast<uint32_t>(value); };
    return (low(reinterpret_cast<uintptr_t>(scales.data)) + group * low(scales.group_stride) +
            row * low(scales.row_stride)) %
           4;
  }

  __device__ __forceinline__ Mxfp4Scales(const Params& params, const Tile& tile)
      : scales_(params.args.w_scale),
        first_(static_cast<const uint8_t*>(scales_.data) + tile.group * scales_.group_stride +
               tile.feature * scales_.row_stride),
        blocks_(static_cast<unsigned>(params.args.problem.k) / kMxBlock),
        rows_(min(C::kFeatures, params.args.problem.n - tile.feature)),
        has_skews_(!is_aligned(first_, scales_.row_stride, 4)) {
    // cp.async takes whole words, so it must leave out a row whose last one reaches past the tensor.
    const Problem& problem = params.args.problem;
    const bool is_last = tile.group == problem.groups - 1 && rows_ > 0 && tile.feature + rows_ == problem.n;
    const bool overruns = is_last && (skew(scales_, tile.group, problem.n - 1) + blocks_) % 4;
    async_rows_ = scales_.k_stride == 1 ? rows_ - overruns : 0;
  }

  // A whole warp calls this. Returns false if some scales were stored without cp.async.
  __device__ __forceinline__ bool start_copies(const Pipeline<C>& pipeline, int k) const {
    if (static_cast<unsigned>(k) % kSpanK) return true;
    const int first_block = static_cast<unsigned>(k) / kMxBlock,
              blocks = min(blocks_ - first_block, kSpanBlocks);
    int lane = threadIdx.x % kWarp;
    asm volatile("" : "+r"(lane));  // or what follows from it is kept in registers, and this warp has few
    copy_words<0, kScaleSpanSlices>(pipeline.weight_scales(0), lane, first_block, blocks);
    if (has_skews_) copy_words<kScaleSpanSlices, 1>(pipeline.weight_scales(0), lane, first_block, blocks);
    if (async_rows_ == C::kFeatures) return true;
    copy_bytes(pipeline.weight_scales(0), lane, first_block, blocks);
    fill_missing_rows(pipeline.weight_scales(0), lane);
    return false;
  }

 private:
  template <int kFirstWord, int kRowLanes>
  __device__ __forceinline__ void copy_words(uint32_t* stage, unsigned lane, int first_block,
                                             int blocks) const {
    constexpr int kRowsAtOnce = kWarp / kRowLanes;
    static_assert(kRowsAtOnce % 4 == 0, "all the rows of one lane must have one skew");
    const int own_row = lane / kRowLanes, word = kFirstWord + lane % kRowLanes;
    const uint8_t* source = first_ + own_row * scales_.row_stride + first_block;
    const int start =
        4 * word - reinterpret_cast<uintptr_t>(source) % 4;  // the word's first block in the span
    const int rows = start < blocks ? async_rows_ - own_row : 0;
    const uint32_t target = cute::cast_smem_ptr_to_uint(stage + own_row * kRowWords + word);
    source += start;
#pragma unroll
    for (int row = 0; row < C::kFeatures; row += kRowsAtOnce, source += kRowsAtOnce * scales_.row_stride) {
      if (row < rows) copy_word_of_line_async(target + row * kRowWords * 4, source, 4);
    }
  }

  __device__ __forceinline__ void copy_bytes(uint32_t* stage, unsigned lane, int first_block,
                                             int blocks) const {
    const int block = lane % kSpanBlocks;
#pragma unroll 1
    for (int row = async_rows_ + lane / kSpanBlocks; row < rows_ && block < blocks;
         row += kWarp / kSpanBlocks) {
      const uint8_t* source = first_ + row * scales_.row_stride;
      reinterpret_cast<uint8_t*>(stage + row * kRowWords)[reinterpret_cast<uintptr_t>(source) % 4 + block] =
          source[(first_block + block) * scales_.k_stride];
    }
  }

  // Rows past N hold zeros. Whatever the stage had for their scales could send the mainloop its slowest way.
  __device__ __forceinline__ void fill_missing_rows(uint32_t* stage, unsigned lane) const {
    constexpr uint32_t kUnitScales = 0x7f7f7f7f;
#pragma unroll 1
    for (int i = max(rows_, 0) * kRowWords + lane; i < C::kFeatures * kRowWords; i += kWarp)
      stage[i] = kUnitScales;
  }

  const InputFactors& scales_;
  const uint8_t* first_;  // of the tile
  int blocks_;            // of a row
  int rows_;              // may be negative, in a cluster's second block
  bool has_skews_;
  int async_rows_;
};

}  // namespace g8::sm90
