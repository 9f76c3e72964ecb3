// The mainloop and epilogue of tiles whose tokens take the MMA's 64-row side (see has_tokens_on_rows).
//
// The warpgroups take turns at runs of 64 tokens, each against all the tile's weights. In a run's sums,
// element 4j + 2h + e is token `fragment.row + 8h`, feature 8j + `fragment.column` + e.
#pragma once

#include "kernels/sm90/epilogue.cuh"

namespace g8::sm90 {

template <class T>
struct TokenRuns {
  static constexpr int kStride = T::kConsumerThreads / kWarpgroup * kMmaRows;  // between one warpgroup's runs
  static constexpr int kCount = T::kTokens / kStride;
  static constexpr int kSize = T::kFeatures / 2;
};

template <class T, int kRuns = TokenRuns<T>::kCount>
__device__ __forceinline__ void multiply_token_rows(Pipeline<T>& pipeline, const Fragment& fragment,
                                                    float* sums, int rows, int stages) {
  using Runs = TokenRuns<T>;
  if constexpr (kRuns > 0) {
    if (rows <= (kRuns - 1) * Runs::kStride + fragment.warpgroup * kMmaRows) {
      return multiply_token_rows<T, kRuns - 1>(pipeline, fragment, sums, rows, stages);
    }
  }
#pragma unroll
  for (int i = 0; i < Runs::kCount * Runs::kSize; ++i) sums[i] = 0.0f;

  // A warpgroup is away from the tensor cores from one run's last MMA to the next run's first, and barely
  // has time to scale. So the next stage's scales are fetched during an MMA, if they have landed by then.
  struct Scales {
    float weight, tokens[Runs::kCount][2];
  } fetched;
  const auto fetch = [&](const Pipeline<T>& stage) {
    const auto* tokens = reinterpret_cast<const float*>(stage.token_scales(0)) + fragment.row;
    fetched.weight = __uint_as_float(*stage.feature_scales(0));
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i)
      fetched.tokens[i / 2][i % 2] = tokens[i / 2 * Runs::kStride + i % 2 * 8];
  };
  float partial[Runs::kSize];
  bool landed = false;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    const Pipeline<T> current = pipeline;
    const Operand weights(current.weights(0));
    const Operand tokens(current.tokens(0) + fragment.warpgroup * kMmaRows * kSliceBytes);
    pipeline.advance();
    if (!landed) {
      current.wait_full();
      fetch(current);
    }
    if constexpr (kRuns == 0) current.release();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto issue = [&] {
#pragma unroll
        for (int step = 0; step < kMmasPerSlice; ++step) {
          mma_e4m3<T::kFeatures>(partial, tokens.at(run * Runs::kStride * kSliceBytes + step * kMmaBytes),
                                 weights.at(step * kMmaBytes), step > 0);
        }
      };
      float scales[] = {fetched.tokens[run][0] * fetched.weight, fetched.tokens[run][1] * fetched.weight};
      run_mmas<Runs::kSize>(partial, issue, [&] {
        pin<2>(scales);
        if (run < kRuns - 1) return;
        landed = pipeline.is_full();
        if (landed) fetch(pipeline);
      });
      if (run == kRuns - 1) current.release();
      float* run_sums = sums + run * Runs::kSize;
#pragma unroll
      for (int i = 0; i < Runs::kSize; ++i) run_sums[i] = fmaf(partial[i], scales[i / 2 % 2], run_sums[i]);
      pin<Runs::kSize>(run_sums);
    }
  }
}

template <class T>
class TokenRowsEpilogue {
  using Runs = TokenRuns<T>;

 public:
  __device__ TokenRowsEpilogue(const Params& params, const TileSlot<T>& slot, const Fragment& fragment,
                               const float* sums)
      : params_(params), slot_(slot), tile_(slot.tile), fragment_(fragment), sums_(sums) {}

  template <class Out>
  __device__ __forceinline__ void store_direct() const {
    const OutputView& out = params_.args.out;
    const int features = params_.args.problem.n - tile_.feature - fragment_.column;
#pragma unroll
    for (int i = 0; i < 2 * Runs::kCount; ++i) {
      const int run = i / 2, half = i % 2, token = run * Runs::kStride + fragment_.row + 8 * half;
      if (token >= tile_.rows) continue;
      Out* target = static_cast<Out*>(out.data) + (tile_.row + token) * out.row_stride + tile_.feature +
                    fragment_.column;
#pragma unroll
      for (int feature = 0; feature < T::kFeatures; feature += 8) {
        const float2 values = finish(run, feature, half, bias(feature));
        if (feature < features) target[feature] = Out(values.x);
        if (feature + 1 < features) target[feature + 1] = Out(values.y);
      }
    }
  }

  // A warp's 16 tokens are exactly a box high.
  template <class Out>
  __device__ __forceinline__ void store_staged(const Staging<T>& staging) const {
    const int lane = threadIdx.x % kWarp, warp = uniform(threadIdx.x % kWarpgroup / kWarp);
    const int rows = uniform(tile_.rows);
    // A load cannot pass a store to shared memory, so all are done first.
    float2 biases[T::kFeatures / 8];
#pragma unroll
    for (int feature = 0; feature < T::kFeatures; feature += 8) biases[feature / 8] = bias(feature);
#pragma unroll
    for (int run = 0; run < Runs::kCount; ++run) {
      const int first_box = run * 8 + warp * 2;
      if (Staging<T>::first_token(fragment_.warpgroup, first_box) >= rows) break;
      const auto packed = [&](int first, int half) {
        return pack<Out>(finish(run, first, half, biases[first / 8]));
      };
#pragma unroll
      for (int feature = 0; feature < T::kFeatures; feature += 16) {
        cute::SM90_U32x4_STSM_N::copy(
            packed(feature, 0), packed(feature, 1), packed(feature + 8, 0), packed(feature + 8, 1),
            staging.at(first_box + feature / kMmaRows, lane % 16, feature % kMmaRows / 8 + lane / 16));
      }
    }
  }

 private:
  __device__ __forceinline__ float2 bias(int feature) const {
    return *reinterpret_cast<const float2*>(slot_.bias + feature + fragment_.column);
  }

  // Final values of two adjacent features, from the 8 that start at `feature`, for one of the thread's
  // tokens.
  __device__ __forceinline__ float2 finish(int run, int feature, int half, float2 biases) const {
    const float* pair = sums_ + run * Runs::kSize + feature / 2 + 2 * half;
    return {pair[0] + biases.x, pair[1] + biases.y};
  }

  const Params& params_;
  const TileSlot<T>& slot_;
  const Tile tile_;
  const Fragment& fragment_;
  const float* sums_;
};

}  // namespace g8::sm90
