// The two kernels. The first routes, quantizes x, multiplies by up and gates. The second quantizes the gated
// values, multiplies by down and combines. Each reads a picked expert's weights once, and no block waits for
// another.
//
// The second's blocks start as the first's end, and fill their rings before they wait for the gated values.
#include "kernels/moe/few_tokens/operands.cuh"

namespace g8::few_tokens {

// A thread's results are its row of each half of a unit, for the job's rows column() and column() + 1.
__device__ __forceinline__ unsigned column() { return threadIdx.x % 4 * 2; }
__device__ __forceinline__ unsigned row_in_group() { return threadIdx.x % kWarp / 4; }

// The teams multiply at the same time, but add in the order of K. `store` gets a unit's number and the
// thread's results, before they are rounded.
template <Scaling kScaling, class Store>
__device__ __forceinline__ void multiply_share(const Params& params, const Gemm& gemm, const Steps& steps,
                                               Store store) {
  Control& control = control_of(gemm);
  const float* token_scales = shared_at<float>(gemm.shared.token_scales) + column();
  const float* scales = shared_at<float>(gemm.shared.scales);
  const sm90::SmemDescriptor weights(steps.weights());
  float4& handed_on = control.sums[steps.warp][threadIdx.x % kWarp];
  uint32_t phase = 0;
#pragma unroll 1
  for (int step = steps.team; step < steps.count; step += kTeams, phase ^= 1) {
    const unsigned k = steps.k(step), unit = min(steps.unit(step), steps.share.units - 1);
    float slices[2 * kSums] = {};
    steps.full().wait(phase);
    multiply(weights, {gemm.shared.operand + k * params.tokens.value, params.tokens.value}, slices);
    steps.load(step + kTeams);

    control.turn[steps.team][steps.warp].wait(phase ^ (steps.team == 0));
    const float4 before = k > 0 ? handed_on : float4{};
    float sums[] = {before.x, before.y, before.z, before.w};
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) {
      const unsigned slice = k / kSlice + i / kSums, own = i % kSums;
      if (i < kSums || slice < gemm.slices.value)
        sums[own] = add_slice<kScaling>(sums[own], slices[i], token_scales[slice * kColumns + own % 2],
                                        scales[(2 * unit + own / 2) * gemm.slices.value + slice]);
    }
    handed_on = {sums[0], sums[1], sums[2], sums[3]};
    control.turn[(steps.team + 1) % kTeams][steps.warp].arrive();

    if (k + kStepK < gemm.projection.k || steps.unit(step) >= steps.share.units) continue;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int row = (2 * unit + i / 2) * kGroupRows + row_in_group();
      const float bias = gemm.projection.bias.data ? shared_at<float>(gemm.shared.biases)[row] : 0;
      sums[i] = finish<kScaling>(sums[i], token_scales[i % 2], scales[row], bias);
    }
    store(steps.share.first_unit + unit, sums);
    __syncwarp();
  }
}

template <Scaling kScaling, bool kIsUp>
__device__ __forceinline__ void run_share(const Params& params, const Gemm& gemm, const Steps& steps) {
  const Layer& layer = params.layer;
  const Control& control = control_of(gemm);
  int slots[2];
  float weights[] = {1, 1};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    slots[i] = column() + i < control.rows ? control.slots[column() + i] : -1;
    // A pick may be too large for float16 until it has been weighted.
    if (!kIsUp && slots[i] >= 0 && layer.gemm_dtype == Dtype::kFloat16 && !layer.weight_input)
      weights[i] = load_float(layer.weights, layer.weight_dtype, slots[i]);
  }
  __syncwarp();
  multiply_share<kScaling>(params, gemm, steps, [&](int unit, const float (&results)[kSums]) {
    const int feature = unit * kGroupRows + row_in_group();
    if constexpr (kIsUp) {
      float gates[] = {results[0], results[1]}, ups[] = {results[2], results[3]};
      round_to(layer.gemm_dtype, gates), round_to(layer.gemm_dtype, ups);
      apply_gate(gates, ups, layer.activation, clamps(layer.activation));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (slots[i] >= 0)
          store_float(params.scratch.gated, params.down.input.dtype, slots[i] * gemm.half_rows + feature,
                      gates[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const int index = (2 * slots[i % 2] + i / 2) * gemm.half_rows + feature;
        float result[] = {results[i] * weights[i % 2]};
        round_to(layer.gemm_dtype, result);
        if (slots[i % 2] >= 0) params.scratch.results[index] = result[0];
      }
    }
  });
}

// Whether every other job's block has stored its results for this block's columns. The whole block asks.
__device__ __forceinline__ bool arrives_last(const Params& params, const Share& share) {
  __syncthreads();
  unsigned earlier = 0;
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(earlier)
                 : "l"(params.scratch.arrivals + share.rank)
                 : "memory");
  return __syncthreads_or(threadIdx.x == 0 && earlier + 1 == share.jobs);
}

// Adds up each token's results for the block's columns, in the order of its picks.
__device__ __forceinline__ void combine(const Params& params, const Control& control) {
  constexpr int kAtOnce = 8;
  const int picks = params.picks.value, half_rows = params.down.half_rows,
            columns = control.share.units * kGroupRows;
#pragma unroll 1
  for (int item = threadIdx.x; item < params.tokens.value * columns / 2; item += kThreads) {
    const int run = small_quotient(item, columns / 4), token = run / 2;  // a run is a half of one token's
    const int column = run % 2 * half_rows + control.share.first_unit * kGroupRows + 4 * item - run * columns;
    float sums[4] = {};
#pragma unroll 1
    for (int first = token * picks, end = first + picks; first < end; first += kAtOnce) {
      const auto is_added = [&](int i) { return first + i < end && control.kept >> first + i & 1; };
      float4 results[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* source = params.scratch.results + (first + i) * 2 * half_rows + column;
        results[i] = is_added(i) ? __ldcg(reinterpret_cast<const float4*>(source)) : float4{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (!is_added(i)) continue;
        const float values[] = {results[i].x, results[i].y, results[i].z, results[i].w};
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] = fmaf(values[j], control.weights[first + i], sums[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j)
      store_float(params.out.data, params.out.dtype, token * params.out.row_stride + column + j, sums[j]);
  }
}

template <Scaling kScaling, bool kIsUp>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    few_tokens_kernel(const __grid_constant__ Params params) {
  const Gemm& gemm = kIsUp ? params.up : params.down;
  Control& control = control_of(gemm);
  if (threadIdx.x < kTeams) control.full[threadIdx.x].init(kStepWarps);
  if (threadIdx.x < kTeams * kStepWarps)
    control.turn[threadIdx.x / kStepWarps][threadIdx.x % kStepWarps].init(kWarp);
  if (threadIdx.x < kColumns) control.maxima[threadIdx.x] = 0;
  if (threadIdx.x == kWarp) gemm.maps.prefetch(gemm.projection);
  cutlass::arch::fence_barrier_init();
  // The second kernel starts only once the first has passed this wait, so it finds the ids and weights final.
  if constexpr (kIsUp) pdl_wait();
  const int slot = threadIdx.x - kWarp;
  if (sm90::uniform(slot < 0)) {
    route(params, gemm);
  } else if (kIsUp && slot == 0) {
    params.scratch.arrivals[blockIdx.x] = 0;
  } else if (!kIsUp && slot < params.layer.picks.slots) {
    const Layer& layer = params.layer;
    const bool is_weighted = layer.weight_input || layer.gemm_dtype == Dtype::kFloat16;
    control.weights[slot] = is_weighted ? 1 : load_float(layer.weights, layer.weight_dtype, slot);
  }
  __syncthreads();

  const Steps steps(gemm, control.share);
  steps.load(steps.team);
  fetch_factors<kScaling>(gemm, steps.share);
  if constexpr (!kIsUp) pdl_wait();
  stage_rows<has_token_blocks(kScaling), kIsUp>(params, gemm);
  sm90::wait_for_copies();
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  run_share<kScaling, kIsUp>(params, gemm, steps);
  if (!kIsUp && steps.share.units > 0 && arrives_last(params, control.share)) combine(params, control);
}

namespace {

constexpr int kMaxColumns = 1 << 15;

// A block has at most `units`.
SharedLayout shared_layout(const Projection& projection, int tokens, int units) {
  const int padded_k = round_up(projection.k, kStepK);
  SharedPlan shared;
  shared.take(kTeams * kStepBytes);
  SharedLayout layout{};
  layout.operand = shared.take(padded_k * tokens);
  layout.token_scales = shared.take(4 * kColumns * padded_k / kSlice);
  layout.scales = shared.take(4 * 2 * units * group_scale_words(projection.scaling, projection.k));
  layout.biases = shared.take(projection.bias.data ? 4 * units * kUnitRows : 0);
  layout.control = shared.take(sizeof(Control));
  layout.bytes = shared.bytes();
  return layout;
}

Gemm gemm_of(const Projection& projection, int groups, int half_rows, Halves halves,
             const QuantizeArgs& input, const SharedLayout& shared) {
  return {WeightMaps::of(projection, groups, half_rows, halves),
          projection,
          halves,
          half_rows,
          input,
          Divisor::of(ceil_div(projection.k, kSlice)),
          Divisor::of(ceil_div(projection.k, kStepK)),
          Divisor::of(round_up(projection.k, kStepK) / kVector),
          shared};
}

template <Scaling kScaling, bool kIsUp>
void launch_gemm(const Params& params, int blocks, cudaStream_t stream) {
  allow_all_shared_memory<few_tokens_kernel<kScaling, kIsUp>>();
  launch(few_tokens_kernel<kScaling, kIsUp>,
         {blocks, kThreads, (kIsUp ? params.up : params.down).shared.bytes}, stream, params);
}

template <Scaling kUp, Scaling kDown>
void launch_both(const Params& params, const Layout& layout, cudaStream_t stream) {
  launch_gemm<kUp, true>(params, layout.blocks, stream);
  launch_gemm<kDown, false>(params, layout.blocks, stream);
}

}  // namespace

std::optional<Layout> lay_out(const Layer& layer, const Gpu& gpu) {
  const int tokens = layer.tokens.groups.rows, slots = layer.picks.slots, hidden = layer.up.k,
            inner = layer.down.k;
  if (layer.up.scaling != Scaling::kRowPrecise && layer.up.scaling != Scaling::kBlock128) return std::nullopt;
  if (layer.shares_scale || !layer.activation.is_gated() || !has_whole_vectors(layer.tokens))
    return std::nullopt;
  if (tokens > kMaxTokens || slots < 1 || slots > std::min(kMaxSlots, gpu.sm_count)) return std::nullopt;
  if (inner % kVector || std::max(hidden, inner) > kMaxColumns) return std::nullopt;

  const int blocks = kBlocksPerSm * gpu.sm_count,
            job_blocks = blocks / std::min(slots, layer.groups + slots / tokens);
  const Layout layout{blocks, shared_layout(layer.up, tokens, ceil_div(inner / kGroupRows, job_blocks)),
                      shared_layout(layer.down, tokens, ceil_div(hidden / kUnitRows, job_blocks))};
  const int most_bytes = gpu.shared_bytes_per_sm / kBlocksPerSm - sm90::kReservedSharedBytes;
  return std::max(layout.up.bytes, layout.down.bytes) > most_bytes ? std::nullopt : std::optional(layout);
}

void launch_layer(const Layer& layer, const Layout& layout, const Scratch& scratch, const Result& out,
                  cudaStream_t stream) {
  const int tokens = layer.tokens.groups.rows, hidden = layer.up.k, inner = layer.down.k;
  QuantizeArgs gated = layer.tokens;
  gated.x = {scratch.gated, inner};
  gated.dtype = has_token_blocks(layer.down.scaling) ? Dtype::kBfloat16 : Dtype::kFloat32;
  gated.columns = inner;
  const Params params{
      gemm_of(layer.up, layer.groups, inner, halves_of(layer.activation), layer.tokens, layout.up),
      gemm_of(layer.down, layer.groups, hidden / 2, Halves::kConsecutive, gated, layout.down),
      layer,
      scratch,
      out,
      Divisor::of(tokens),
      Divisor::of(layer.picks.slots / tokens)};
  switch (layer.down.scaling) {
    case Scaling::kBlock128:
      return launch_both<Scaling::kBlock128, Scaling::kBlock128>(params, layout, stream);
    case Scaling::kMixed: return launch_both<Scaling::kRowPrecise, Scaling::kMixed>(params, layout, stream);
    default: return launch_both<Scaling::kRowPrecise, Scaling::kRowPrecise>(params, layout, stream);
  }
}

}  // namespace g8::few_tokens
