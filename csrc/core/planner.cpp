#include "core/planner.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "core/backend.h"
#include "core/errors.h"
#include "core/tuning.h"

namespace g8 {
namespace {

// Tokens, tile + 1 and the SM limit, in one word so that a reader never sees half of a change.
std::atomic<uint64_t> packed_overrides{0};

// Null for a GPU that has no GEMM kernels.
const Backend* backend_of(Architecture architecture) {
  switch (architecture) {
    case Architecture::kSm90: return &sm90::kBackend;
    case Architecture::kSm100: return &sm100::kBackend;
    case Architecture::kPortable: break;
  }
  return nullptr;
}

int token_step(TileId tile, const Problem& problem) {
  return backend_of(kTiles[tile].architecture)->token_step(tile, problem);
}

std::optional<Plan> lay_out(const Problem& problem, const Gpu& gpu, int sm_count, Choice choice) {
  return backend_of(gpu.architecture)->lay_out(problem, gpu, sm_count, choice);
}

void rank(const Problem& problem, const Gpu& gpu, int sm_count, std::optional<TileId> only,
          Ranking& ranking) {
  if (const Backend* backend = backend_of(gpu.architecture))
    backend->rank(problem, gpu, sm_count, only, ranking);
}

std::optional<Plan> cheapest_plan(const Problem& problem, const Gpu& gpu, int sm_count,
                                  std::optional<TileId> only) {
  constexpr double kDoesNotFit = std::numeric_limits<double>::infinity();
  Ranking ranking;
  rank(problem, gpu, sm_count, only, ranking);
  while (true) {
    Ranking::Entry* best = ranking.cheapest();
    if (!best || best->cost == kDoesNotFit) return std::nullopt;
    if (const std::optional<Plan> plan = lay_out(problem, gpu, sm_count, best->choice)) return plan;
    best->cost = kDoesNotFit;
  }
}

std::optional<Plan> tuned_plan(const Problem& problem, const Gpu& gpu) {
  const std::optional<Choice> choice = tuned_choice(gpu.name, problem);
  if (!choice || kTiles[choice->tile].architecture != gpu.architecture || !is_valid(*choice, problem))
    return std::nullopt;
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

bool is_valid(const Choice& choice, const Problem& problem) {
  const int step = token_step(choice.tile, problem);
  return step && choice.tokens > 0 && choice.tokens <= kTiles[choice.tile].cluster_tokens() &&
         choice.tokens % step == 0;
}

std::vector<Choice> candidates(const Problem& problem, const Gpu& gpu) {
  Ranking ranking;
  rank(problem, gpu, gpu.sm_count, std::nullopt, ranking);
  std::vector<Choice> choices;
  for (const Ranking::Entry& entry : ranking) {
    if (lay_out(problem, gpu, gpu.sm_count, entry.choice)) choices.push_back(entry.choice);
  }
  return choices;
}

Plan make_plan(const Problem& problem, const Gpu& gpu, const Overrides& overrides) {
  const int sm_count = overrides.sm_limit ? std::min(overrides.sm_limit, gpu.sm_count) : gpu.sm_count;
  std::optional<TileId> forced = overrides.tile;
  if (forced && kTiles[*forced].architecture != gpu.architecture) {
    refuse("override", "config ", kTiles[*forced].name, " is not one of those for the ", gpu.name);
  }
  if (forced && !token_step(*forced, problem)) forced.reset();

  std::optional<Plan> plan;
  if (forced && overrides.tokens) {
    const TileConfig& tile = kTiles[*forced];
    if (!is_valid({*forced, overrides.tokens}, problem)) {
      refuse("override", "tokens must be a multiple of ", token_step(*forced, problem), " up to ",
             tile.cluster_tokens(), " for ", tile.name, " in this call, got ", overrides.tokens);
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
