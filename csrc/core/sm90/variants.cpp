#include "core/sm90/variants.h"

#include <algorithm>

#include "core/backend.h"
#include "core/sm90/cost_model.h"
#include "core/tuning.h"

namespace g8::sm90 {
namespace {

// Fewer bytes of copies than this stay in L2, and cost next to nothing.
constexpr double kMinGatheredBytes = 8 << 20;
// Gathering slows every tile of features a little, and saves the copies only once.
constexpr double kMaxGatheringFeatures = 2048, kMaxBlockScaledFeatures = 1280, kMaxGatingFeatures = 6144;

// The cost model was fitted to plain GEMMs. A gating one still wins where it predicts this loss.
constexpr double kGatingAllowance = 1.08, kBlockScaledGatingAllowance = 1.15;

// A masked call is planned for full slabs, which often hold only this many rows.
constexpr int kSmallGroupRows = 32;
constexpr double kMinMaskedSplitBytes = 100e6;  // of weights

constexpr int kMaxSharedTileRows = 32;

// In a short layer of 4-bit weights whose experts nearly all fit a small tile, one that preloads has measured
// faster than a larger one, even where the cost model puts it this many cycles behind.
constexpr int kMaxShortLayerRows = 4096;
constexpr double kPreloadingAllowance = 28000;

// The best plan among the tiles that have the problem's token loader, if it takes at most `gain` cycles more
// than `plain`. A tile that was asked for stays.
std::optional<Plan> plan_on_another_tile(const Problem& problem, const Plan& plain, const Gpu& gpu,
                                         const Overrides& overrides, double gain) {
  if (plain.tuned || overrides.tile || !plain.overlap) return std::nullopt;
  Ranking ranking;
  kBackend.rank(problem, gpu, gpu.sm_count, std::nullopt, ranking);
  const Ranking::Entry* best = ranking.cheapest();
  const CostModel model(problem, gpu, gpu.sm_count, kFittedCosts);
  if (!best || best->cost > model.cycles(*plain.kernel, plain.schedule.tile_tokens) + gain)
    return std::nullopt;
  return kBackend.lay_out(problem, gpu, gpu.sm_count, best->choice);
}

}  // namespace

std::optional<Plan> gating_plan(Problem problem, GateLayout gate, const Plan& plain, const Gpu& gpu,
                                const Overrides& overrides) {
  // A warpgroup's up rows must lie under one block scale.
  const int step = problem.scaling == Scaling::kBlock128 && gate == GateLayout::kHalves ? kMmaRows : kGateRun;
  if (!plain.kernel || problem.n % (2 * step)) return std::nullopt;
  const Problem unfused = problem;
  problem.epilogue = Epilogue::kGate;
  if (overrides.tile)
    return find_kernel(*overrides.tile, problem) ? std::optional(make_plan(problem, gpu, overrides))
                                                 : std::nullopt;
  if (!plain.overlap) return std::nullopt;  // there is an SM limit
  if (const std::optional<Choice> tuned = tuned_choice(gpu.name, problem))
    return is_valid(*tuned, problem) ? std::optional(make_plan(problem, gpu)) : std::nullopt;
  if (plain.kernel->tile().tokens < kMmaRows) return std::nullopt;

  Ranking ranking;
  kBackend.rank(problem, gpu, gpu.sm_count, std::nullopt, ranking);
  const Ranking::Entry* best = ranking.cheapest();
  const CostModel model(unfused, gpu, gpu.sm_count, kFittedCosts);
  const double separate = model.cycles(*plain.kernel, plain.schedule.tile_tokens) + model.gate_pass_cycles();
  // A tile that is partly empty takes as long as a full one, and leaves its stages half filled.
  const double filled = double(problem.n) / round_up(problem.n, kTiles[sm90_256x128_c2].features);
  const double allowance =
      problem.scaling == Scaling::kBlock128 ? kBlockScaledGatingAllowance : kGatingAllowance;
  if (!best || best->cost > allowance * filled * separate) return std::nullopt;
  return kBackend.lay_out(problem, gpu, gpu.sm_count, best->choice);
}

std::optional<Plan> gathering_plan(Problem problem, int tokens, const Plan& plain, const Gpu& gpu,
                                   const Overrides& overrides) {
  const double rows = problem.likely_rows(), copies = rows - tokens;
  if (!plain.kernel || problem.k % kVectorBytes) return std::nullopt;
  const bool expands = problem.scaling == Scaling::kMx;
  const bool is_like_rowwise = is_row_scaled(problem.scaling) || problem.scaling == Scaling::kTransposed ||
                               (expands && is_large(plain.kernel->tile()));
  const double most_features = problem.epilogue == Epilogue::kGate ? kMaxGatingFeatures
                               : is_like_rowwise                   ? kMaxGatheringFeatures
                                                                   : kMaxBlockScaledFeatures;
  const double copied_bytes = copies * problem.k * (expands ? 2 : 1);
  if (copied_bytes < kMinGatheredBytes || problem.n * rows > most_features * copies) return std::nullopt;
  // MXFP8's other mainloop rounds differently, and gathering must change no bit.
  if (expands != plain.kernel->mainloop().expands_tokens) return std::nullopt;

  problem.token_loader = TokenLoader::kGather;
  // No cluster gathers, so one that nobody asked for gives way to the same tile alone.
  const bool drops_cluster = plain.tile == sm90_128x256_c2 && !plain.tuned && !overrides.tile;
  const TileId tile = drops_cluster ? sm90_128x256 : plain.tile;
  if (find_kernel(tile, problem))
    return make_plan(problem, gpu, {tile, overrides.sm_limit, plain.schedule.tile_tokens});
  // The copies would be written, and read back.
  return plan_on_another_tile(problem, plain, gpu, overrides, 2 * copied_bytes / gpu.memory_bytes_per_cycle);
}

Plan preloading_plan(Problem problem, Plan plan, const Gpu& gpu, const Overrides& overrides) {
  if (!plan.kernel || !plan.overlap) return plan;
  problem.token_loader = TokenLoader::kLateTma;
  if (const Kernel* preloading = find_kernel(plan.tile, problem)) {
    plan.kernel = preloading;
  } else if (problem.scaling == Scaling::kMxfp4 &&
             problem.likely_rows() <= std::min(kSmallGroupRows * problem.groups, kMaxShortLayerRows)) {
    return plan_on_another_tile(problem, plan, gpu, overrides, kPreloadingAllowance).value_or(plan);
  }
  return plan;
}

std::optional<Plan> sharing_plan(Problem up, const Plan& plan, const Plan& down, const Gpu& gpu) {
  if (up.scaling != Scaling::kRowPrecise || plan.tile != down.tile || !down.kernel ||
      !down.kernel->takes_rows_too())
    return std::nullopt;
  up.scaling = Scaling::kMixed, up.token_loader = TokenLoader::kLateTma;
  return kBackend.lay_out(up, gpu, gpu.sm_count, {plan.tile, plan.schedule.tile_tokens});
}

std::optional<Plan> split_by_group_size(const Problem& problem, Plan& plan, const Gpu& gpu,
                                        const Overrides& overrides) {
  if (!plan.kernel || problem.scaling != Scaling::kMx || knows_sizes(problem) || plan.tuned || overrides.tile)
    return std::nullopt;
  const auto divide = [](Plan& small, Plan& large, int rows) {
    small.schedule.most_rows = rows;
    large.schedule.least_rows = rows + 1;
  };
  const bool is_masked = problem.grouping == Grouping::kMasked;
  if (is_masked && is_large(plan.kernel->tile()) && likely_weights(problem) >= kMinMaskedSplitBytes) {
    Plan small = make_plan(problem, gpu, {sm90_64x16, overrides.sm_limit});
    divide(small, plan, kSmallGroupRows);
    return small;
  }
  // The two kernels round differently. So a layer, which knows its picks, skips only a launch with no work.
  if (splits_off_hot_groups(problem, *plan.kernel) && problem.likely_most_rows() > kHotGroupRows) {
    Plan large = make_plan(problem, gpu, {sm90_128x256, overrides.sm_limit, kHotGroupRows});
    divide(plan, large, kHotGroupRows);
    return large;
  }
  return std::nullopt;
}

Overrides layer_overrides(const Problem& up, const Problem& down, const Gpu& gpu, Overrides overrides) {
  if (gpu.architecture != Architecture::kSm90 || overrides.tile || up.m > kMaxSharedTileRows)
    return overrides;
  const Plan first = make_plan(up, gpu, overrides), second = make_plan(down, gpu, overrides);
  const bool differ_in_features =
      first.tile != second.tile && kTiles[first.tile].tokens == kTiles[second.tile].tokens;
  // Alone, a wider tile may be faster on a few rows of MXFP4. In a layer it has measured slower.
  const bool is_short_mxfp4 = up.scaling == Scaling::kMxfp4 && up.m <= kTiles[sm90_64x16].tokens;
  if ((differ_in_features || is_short_mxfp4) && !first.tuned && !second.tuned) overrides.tile = sm90_64x16;
  return overrides;
}

}  // namespace g8::sm90
