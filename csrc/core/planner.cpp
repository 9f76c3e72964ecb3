#include "core/planner.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "core/cost_model.h"
#include "core/errors.h"
#include "core/tuning.h"

namespace g8 {
namespace {

constexpr int kReservedSharedBytes = 1024;  // the driver's share of each block
constexpr int kBandFeatures = 2048;
constexpr int kMinStages = 2;
constexpr int kHalfOfL2Bytes = 25 << 20;

// Tokens, tile + 1 and the SM limit, in one word so that a reader never sees half of a change.
std::atomic<uint64_t> packed_overrides{0};

bool can_run(TileId id, const Problem& problem, const Gpu& gpu) {
  return kTiles[id].architecture == gpu.architecture && can_run(kTiles[id], problem);
}

// Evicting weights first keeps x and the output in L2. Where those do not fit, or a line is shared by two
// stages, it is slower: weights can leave before they are used up.
int streaming_rows(const Problem& problem) {
  return problem.k % kLineBytes ? 0
                                : kHalfOfL2Bytes / std::max(problem.k + int64_t{2} * problem.n, int64_t{1});
}

// Nothing if the tile cannot run on this many SMs.
std::optional<Plan> lay_out(const Problem& problem, const Gpu& gpu, int sm_count, Choice choice) {
  const auto [id, token_limit] = choice;
  const TileConfig& tile = kTiles[id];
  if (tile.architecture == Architecture::kSm100) {  // CUTLASS schedules the tiles, and picks the stages
    const int blocks = sm_count / tile.cluster * tile.cluster;
    return blocks ? std::optional(Plan{id, {token_limit}, {}, blocks, false}) : std::nullopt;
  }
  // Extra blocks would spread over the SMs that a limit is meant to leave free; so would an early start.
  const bool whole_gpu = sm_count == gpu.sm_count;
  const int blocks_per_sm = whole_gpu ? tile.blocks_per_sm : 1;
  const int64_t resident_clusters = sm_count * blocks_per_sm / tile.cluster;
  const SharedLayout shared =
      shared_layout(tile, problem, gpu.shared_bytes_per_sm / blocks_per_sm - kReservedSharedBytes);
  if (resident_clusters == 0 || shared.stages < kMinStages) return std::nullopt;

  const int features = tile.features * tile.cluster;
  const int slab_rows = has_slabs(problem.grouping) ? problem.m / problem.groups : 0;
  Schedule schedule{token_limit,
                    token_step(tile, problem.scaling, problem.sums_groups),
                    slab_rows,
                    features,
                    ceil_div(problem.n, features),
                    kBandFeatures / features};
  const int64_t groups_with_rows = std::min(problem.groups, problem.m);
  const int64_t most_token_tiles = groups_with_rows + (problem.m - groups_with_rows) / token_limit;
  const int clusters = std::min(resident_clusters, most_token_tiles * schedule.feature_tiles);
  const bool is_tall = token_limit >= kMinHalvedRows && problem.m >= groups_with_rows * kMinHalvedRows;
  schedule.wave = is_tall ? clusters : 0;
  schedule.streaming_rows = streaming_rows(problem);
  return Plan{id, schedule, shared, clusters * tile.cluster, whole_gpu};
}

// The next narrower cut worth costing, or 0. Narrower tiles give a small problem enough of them for all the
// SMs; and where sizes are known, a slightly narrower one may fill the last wave better.
int next_limit(const Problem& problem, const TileConfig& tile, int limit) {
  if (limit <= kMmaRows * tile.cluster || tile.architecture == Architecture::kSm100) return 0;
  const int step = token_step(tile, problem.scaling, problem.sums_groups);
  if (knows_sizes(problem) && tile.cluster == 1 && step < kMmaRows && limit > tile.tokens * 3 / 4)
    return limit - step;
  return limit > tile.tokens / 2 ? tile.tokens / 2 : limit / 2;
}

template <class Visit>
void for_each_choice(const Problem& problem, const Gpu& gpu, std::optional<TileId> only, Visit visit) {
  for (int index = 0; index < kTileCount; ++index) {
    const TileId id = static_cast<TileId>(index);
    const TileConfig& tile = kTiles[id];
    if (only.value_or(id) != id || !can_run(id, problem, gpu)) continue;
    for (int limit = tile.tokens; limit > 0; limit = next_limit(problem, tile, limit))
      visit(Choice{id, limit});
  }
}

std::optional<Plan> cheapest_plan(const Problem& problem, const Gpu& gpu, int sm_count,
                                  std::optional<TileId> only) {
  const CostModel model(problem, gpu, sm_count, kFittedCosts);
  std::optional<Plan> best;
  double best_cycles = std::numeric_limits<double>::infinity();
  for_each_choice(problem, gpu, only, [&](const Choice& choice) {
    const double cycles = model.cycles(choice);
    if (cycles >= best_cycles) return;
    // Laying out takes longer than costing, so only a leader is laid out.
    if (const std::optional<Plan> plan = lay_out(problem, gpu, sm_count, choice))
      best = plan, best_cycles = cycles;
  });
  return best;
}

std::optional<Plan> tuned_plan(const Problem& problem, const Gpu& gpu) {
  const std::optional<Choice> choice = tuned_choice(gpu.name, problem);
  if (!choice || !can_run(choice->tile, problem, gpu)) return std::nullopt;
  std::optional<Plan> plan = lay_out(problem, gpu, gpu.sm_count, *choice);
  if (plan) plan->tuned = true;
  return plan;
}

}  // namespace

Gpu named_gpu(std::string_view name) {
  if (name == "H100") return {"NVIDIA H100 80GB HBM3", 132, 233472, 3352e9 / 1980e6};
  if (name == "H200") return {"NVIDIA H200", 132, 233472, 4814e9 / 1980e6};
  if (name == "B200") return {"NVIDIA B200", 148, 233472, 7672e9 / 1965e6, Architecture::kSm100};
  refuse("plan", "gpu must be 'H100', 'H200' or 'B200', got '", name, "'");
}

Overrides current_overrides() {
  const uint64_t packed = packed_overrides.load(std::memory_order_relaxed);
  Overrides overrides;
  if (const uint8_t tile = packed >> 32) overrides.tile = static_cast<TileId>(tile - 1);
  overrides.tokens = packed >> 40;
  overrides.sm_limit = static_cast<uint32_t>(packed);
  return overrides;
}

void set_overrides(const Overrides& overrides) {
  const uint64_t tile = overrides.tile ? *overrides.tile + 1 : 0;
  const uint64_t tokens = overrides.tokens;
  packed_overrides.store(tokens << 40 | tile << 32 | static_cast<uint32_t>(overrides.sm_limit),
                         std::memory_order_relaxed);
}

TileId tile_named(std::string_view name) {
  std::string known;
  for (int id = 0; id < kTileCount; ++id) {
    if (name == kTiles[id].name) return static_cast<TileId>(id);
    known += (id ? ", " : "") + std::string(kTiles[id].name);
  }
  refuse("override", "config must be one of ", known, ", got '", name, "'");
}

std::vector<Choice> candidates(const Problem& problem, const Gpu& gpu) {
  std::vector<Choice> choices;
  for_each_choice(problem, gpu, std::nullopt, [&](const Choice& choice) {
    if (lay_out(problem, gpu, gpu.sm_count, choice)) choices.push_back(choice);
  });
  return choices;
}

Plan make_plan(const Problem& problem, const Gpu& gpu, const Overrides& overrides) {
  const int sm_count = overrides.sm_limit ? std::min(overrides.sm_limit, gpu.sm_count) : gpu.sm_count;
  std::optional<TileId> forced = overrides.tile;
  if (forced && kTiles[*forced].architecture != gpu.architecture) {
    refuse("override", "config ", kTiles[*forced].name, " is not one of those for the ", gpu.name);
  }
  if (forced && !can_run(*forced, problem, gpu)) forced.reset();

  std::optional<Plan> plan;
  if (forced && overrides.tokens) {
    const TileConfig& tile = kTiles[*forced];
    if (!is_valid({*forced, overrides.tokens}, problem)) {
      refuse("override", "tokens must be a multiple of ",
             token_step(tile, problem.scaling, problem.sums_groups), " up to ", tile.tokens, " for ",
             tile.name, " in this call, got ", overrides.tokens);
    }
    plan = lay_out(problem, gpu, sm_count, {*forced, overrides.tokens});
  } else {
    if (!forced && sm_count == gpu.sm_count) plan = tuned_plan(problem, gpu);
    if (!plan) plan = cheapest_plan(problem, gpu, sm_count, forced);
  }
  if (plan) return *plan;
  refuse("override", "config ", forced ? kTiles[*forced].name : "(any)", " cannot run ", problem.groups,
         " groups on ", sm_count, " SM; raise sm_limit or leave config unset");
}

}  // namespace g8
