// The kernel. Each block streams its share of up's rows and then its columns of every pick's down weights, so
// memory never idles and combine is local. The gated values are the one exchange, and it hides behind down's
// first loads.
//
// A block that has waited too long for another's values computes them itself. Both then write the same bits.
// So the kernel ends however few of its blocks the GPU runs at a time.
#include "kernels/moe/one_token/factors.cuh"
#include "kernels/moe/one_token/multiply.cuh"
#include "kernels/moe/one_token/mxfp4_scales.cuh"
#include "kernels/moe/one_token/operands.cuh"

namespace g8::one_token {

// Looks at the exchange, each a trip to L2. That is longer than any share of up takes.
constexpr int kPatience = 500;

__device__ Exchange exchanges[kExchanges];

template <Scaling kScaling>
__device__ __forceinline__ void multiply_up(const Params& params, Ring<kScaling>& ring) {
  const unsigned k = params.layer.up.k, column = ring.warp_in_team(), lane = fresh_lane();
  const bool alternates = halves_of(params.layer.activation) == Halves::kInterleaved;
#pragma unroll 1
  while (ring.is_in_up()) {
    const WarpRows rows = ring.up_rows();
    const Tokens tokens{kRingBytes + rows.k / kChunkK * kChunkK, kStepWarps};
    run_step(
        params, ring,
        {lane, rows, k, rows.k < k ? 2 : 0, {column, column}, tokens, params.layout.up_scales, alternates});
  }
}

// A unit's first eight threads have its gate, and the next eight its up.
template <Scaling kUp, Scaling kDown>
__device__ __forceinline__ void send_share(const Params& params, const UpShare& share, PendingFloat bias) {
  const Layer& layer = params.layer;
  const unsigned rows = share.units * kUnitRows, row = threadIdx.x;
  uint32_t* target = gated_value(params, share, row / kUnitRows * kGroupRows + row % kGroupRows);
  asm volatile("" : "+l"(target));  // keeps that arithmetic before the wait
  sm90::wait_for_copies();
  __syncthreads();
  if (!is_warp_among(rows)) return;
  float gate[] = {finish_row<kUp>(params, layer.up, min(row, rows - 1), control_of(params).token_scales,
                                  params.layout.up_scales, bias.widen(layer.up.bias_dtype))};
  round_to(layer.gemm_dtype, gate);
  float up[] = {__shfl_xor_sync(kAllLanes, gate[0], kGroupRows)};
  apply_gate(gate, up, layer.activation, clamps(layer.activation));
  if constexpr (has_token_blocks(kDown)) round_to(Dtype::kBfloat16, gate);
  if (row < rows && row % kUnitRows < kGroupRows) send_gated(target, gate[0]);
}

template <Scaling kScaling>
__device__ __forceinline__ void multiply_down(const Params& params, Ring<kScaling>& ring,
                                              const DownShare& share, unsigned picks) {
  const unsigned k = params.layer.down.k, lane = fresh_lane();
#pragma unroll 1
  while (!ring.is_done()) {
    const WarpRows rows = ring.down_rows();
    // A step's eight row groups are of at most eight picks, which take the wgmma's columns.
    const unsigned first_pick = share.eights.quotient(rows.first_group - 2 * ring.warp_in_team());
    const auto column = [&](int half) { return share.eights.quotient(rows.first_group + half) - first_pick; };
    const Tokens tokens{kRingBytes + operand_offset(rows.k, picks, first_pick), picks};
    const int row_groups = share.row_groups(picks) - int(rows.first_group);
    run_step(params, ring,
             {lane, rows, k, row_groups, {column(0), column(1)}, tokens, params.layout.down_scales, false});
  }
}

// Rounds each pick's result, and adds up each column's in the order of the picks. Lane i has the i-th's
// weight.
template <Scaling kScaling>
__device__ __forceinline__ void combine(const Params& params, const DownShare& share, int picks, float bias,
                                        float weight) {
  const Layer& layer = params.layer;
  float* table = shared_at<float>(params.layout.table);
  const unsigned row = threadIdx.x, pitch = table_pitch(layer.down.k);
  const unsigned own_pick = share.eights.quotient(row / kGroupRows);
  const bool weighs_first = layer.gemm_dtype == Dtype::kFloat16;
  const float first_weight = __shfl_sync(kAllLanes, weighs_first ? weight : 1, own_pick);
  __syncthreads();
  if (row < picks * share.columns) {
    const float* token_scales = control_of(params).token_scales +
                                own_pick * (has_token_blocks(kScaling) ? params.down_slices.value : 1);
    float result[] = {
        finish_row<kScaling>(params, layer.down, row, token_scales, params.layout.down_scales, bias) *
        first_weight};
    round_to(layer.gemm_dtype, result);
    table[row * pitch] = result[0];
  }
  __syncthreads();
  if (!is_warp_among(share.columns)) return;
  const float* results = table + min(row, share.columns - 1) * pitch;
  float sum = 0;
  const auto add_eight = [&](int first) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = results[min(first + i, picks - 1) * share.columns * pitch];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float factor = __shfl_sync(kAllLanes, weighs_first ? 1 : weight, first + i);
      if (first + i < picks) sum = fmaf(values[i], factor, sum);
    }
  };
#pragma unroll 1
  for (int first = 0; first < picks; first += 8) add_eight(first);
  if (row < share.columns) store_float(params.out, params.out_dtype, share.first_column + row, sum);
}

// Computes each share that has not come, starting with the next block's.
template <Scaling kUp, Scaling kDown>
__device__ __forceinline__ void stand_in(const Params& params, const Picks& picks, Ring<kUp>& ring) {
  forget_maxima(params);
#pragma unroll 1
  for (int further = 1, turn = 0; further < params.blocks.value; ++further) {
    const UpShare share(params, picks.count, params.blocks.remainder(blockIdx.x + further));
    if (sm90::uniform(has_come(params, share))) continue;
    ring.drain();
    const PendingFloat bias = fetch_up_factors<kUp>(params, picks, share);
    if constexpr (kUp == Scaling::kMxfp4)
      UpScales(params, share).start(picks), UpScales::wait(params, ++turn);
    sm90::wait_for_copies();
    __syncthreads();
    ring.fill(ring.aim(share));
    multiply_up(params, ring);
    send_share<kUp, kDown>(params, share, bias);
  }
  __syncthreads();
}

template <Scaling kUp, Scaling kDown>
__global__ void __launch_bounds__(kThreads, 2) token_kernel(const __grid_constant__ Params params) {
  const Layer& layer = params.layer;
  Ring<kUp>::init_barriers(params);
  if (threadIdx.x == kWarp) params.up_maps.prefetch(layer.up), params.down_maps.prefetch(layer.down);
  forget_maxima(params);
  const DownShare down(params);
  Picks picks(layer);
  Ring<kUp> ring(params, picks, down);
  UpShare own(params, picks.count, blockIdx.x);
  Source first = ring.aim(own);  // worked out during the wait
  UpScales up_scales(params, own);
  __syncthreads();
  pdl_wait();

  // Whatever is asked of memory after the first weights waits behind them.
  unsigned ticket;
  if (threadIdx.x == kThreads - 1) ticket = take_ticket(params);
  const TokenVector token(layer.tokens, 0, threadIdx.x * kVector);
  picks.fetch(layer);  // last, since it waits for its load
  if (picks.settle()) {
    own = UpShare(params, picks.count, blockIdx.x), first = ring.aim(own);
    up_scales.aim();
  }
  if constexpr (kUp == Scaling::kMxfp4) up_scales.start(picks);
  ring.fill(first);
  stage_token<kUp>(params, token);
  if (threadIdx.x == kThreads - 1) control_of(params).turn = ticket >= params.blocks.value;
  publish_operand();
  clear_next_turn(params);
  if constexpr (kUp == Scaling::kMxfp4) copy_down_scales(params, picks, down);
  const PendingFloat bias = fetch_down_factors<kDown>(params, picks, down);
  const PendingFloat up_bias = fetch_up_factors<kUp>(params, picks, own);
  if constexpr (kUp == Scaling::kMxfp4) UpScales::wait(params, 0);
  multiply_up(params, ring);
  send_share<kUp, kDown>(params, own, up_bias);
  const PendingFloat weight = fetch_weight(layer, picks);
  __syncthreads();  // looking any sooner would only slow the sending

  GatedValues<kDown> values(params, picks.count);
  // Any sooner, this would slow the blocks that are still in up. 4-bit weights do not wait for memory.
  const auto prefetch = [&] { kUp == Scaling::kMxfp4 ? void() : ring.prefetch(); };
  if (__builtin_expect(!sm90::uniform(values.receive(kPatience, prefetch)), 0)) {
    stand_in<kUp, kDown>(params, picks, ring);
    values.receive(1, [] {});
  }
  values.stage();
  publish_operand();
  multiply_down(params, ring, down, picks.count);
  combine<kDown>(params, down, picks.count, bias.widen(layer.down.bias_dtype),
                 layer.weight_input ? 1 : weight.widen(layer.weight_dtype));
}

namespace {

template <Scaling kUp, Scaling kDown>
void launch_scaled(const Params& params, cudaStream_t stream) {
  allow_all_shared_memory<token_kernel<kUp, kDown>>();
  launch(token_kernel<kUp, kDown>, {params.layout.blocks, kThreads, params.layout.bytes}, stream, params);
}

// The scales of 4-bit weights are copied in pieces of `piece` bytes.
bool can_multiply(const Projection& projection, int piece) {
  const InputFactors& scales = projection.scale;
  if (projection.scaling != Scaling::kMxfp4)
    return projection.scaling == Scaling::kRowPrecise || has_token_blocks(projection.scaling);
  return scales.k_stride == 1 && scales.row_stride == projection.k / kMxBlock &&
         is_aligned(scales.data, scales.group_stride | kGroupRows * scales.row_stride, piece);
}

}  // namespace

std::optional<Layout> lay_out(const Layer& layer, const Gpu& gpu) {
  const int picks = layer.picks.slots, hidden = layer.up.k, inner = layer.down.k, blocks = gpu.sm_count;
  if (!can_multiply(layer.up, kVectorBytes) || !can_multiply(layer.down, kDownScalePiece) ||
      !has_whole_vectors(layer.tokens))
    return std::nullopt;
  if (!layer.activation.is_gated() || (layer.weight_input && picks > 1)) return std::nullopt;
  if (picks < 1 || picks > kMaxPicks || inner % kGroupRows) return std::nullopt;
  if (hidden > kThreads * kVector || int64_t{picks} * ceil_div(inner, kSlice) > kMaxGatedSlices)
    return std::nullopt;
  const int up_groups = 2 * ceil_div(picks * inner / kGroupRows, blocks);
  const int down_groups = picks * ceil_div(hidden / kGroupRows, blocks);
  if (std::max(up_groups, down_groups) * kGroupRows > kThreads) return std::nullopt;

  SharedPlan shared;
  shared.take(kRingBytes + std::max(round_up(hidden, kChunkK), round_up(inner, kStepK) * picks));
  Layout layout{blocks};
  layout.table = shared.take(4 * kGroupRows *
                             std::max(up_groups * table_pitch(hidden), down_groups * table_pitch(inner)));
  // A step reads one word past its scales.
  layout.up_scales = shared.take(4 * (up_groups * group_scale_words(layer.up.scaling, hidden) + 1));
  layout.down_scales = shared.take(4 * (down_groups * group_scale_words(layer.down.scaling, inner) + 1));
  layout.control = shared.take(sizeof(Control));
  layout.bytes = shared.bytes();
  if (layout.bytes > gpu.shared_bytes_per_sm - sm90::kReservedSharedBytes) return std::nullopt;
  return layout;
}

void launch_layer(const Layer& layer, const Layout& layout, int exchange, void* out, Dtype out_dtype,
                  cudaStream_t stream) {
  const int hidden = layer.up.k, inner = layer.down.k;
  void* all_exchanges;
  check_cuda(cudaGetSymbolAddress(&all_exchanges, exchanges), "finding the exchanges");
  const Params params{WeightMaps::of(layer.up, layer.groups, inner, halves_of(layer.activation)),
                      WeightMaps::of(layer.down, layer.groups, hidden, Halves::kWhole),
                      layer,
                      layout,
                      static_cast<Exchange*>(all_exchanges) + exchange,
                      out,
                      out_dtype,
                      Divisor::of(layout.blocks),
                      Divisor::of(inner / kGroupRows),
                      Divisor::of(ceil_div(hidden, kChunkK)),
                      Divisor::of(ceil_div(inner, kStepK)),
                      Divisor::of(ceil_div(inner, kSlice))};
  switch (layer.down.scaling) {
    case Scaling::kBlock128: return launch_scaled<Scaling::kBlock128, Scaling::kBlock128>(params, stream);
    case Scaling::kMixed: return launch_scaled<Scaling::kRowPrecise, Scaling::kMixed>(params, stream);
    case Scaling::kMxfp4: return launch_scaled<Scaling::kMxfp4, Scaling::kMxfp4>(params, stream);
    default: return launch_scaled<Scaling::kRowPrecise, Scaling::kRowPrecise>(params, stream);
  }
}

}  // namespace g8::one_token
