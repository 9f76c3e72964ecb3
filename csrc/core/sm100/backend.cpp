// Planning for Blackwell. CUTLASS schedules the tiles and picks the stages, so only the tile is chosen here.
#include "core/backend.h"

#include <algorithm>

namespace g8::sm100 {
namespace {

bool has_scaling(const TileConfig& tile, Scaling scaling) {
  return tile.is_mx ? scaling == Scaling::kMx : is_row_scaled(scaling);
}

int token_step(TileId id, const Problem& problem) {
  const TileConfig& tile = kTiles[id];
  const bool runs = tile.architecture == Architecture::kSm100 && has_scaling(tile, problem.scaling) &&
                    tile.has_float_output == problem.has_float_output &&
                    problem.token_loader == TokenLoader::kTma;
  return runs ? tile.tokens : 0;
}

// Nothing has been measured here. FBGEMM's best tiles for Llama4's 16 experts are the smallest that hold
// twice the mean group, so those come first, and then the largest of the rest.
void rank(const Problem& problem, const Gpu&, int, std::optional<TileId> only, Ranking& ranking) {
  const int rows = problem.likely_rows();
  const double mean_rows = double(rows) / std::clamp(rows, 1, problem.groups);
  const double wanted = knows_sizes(problem) ? mean_rows : 2 * mean_rows;
  for (int index = 0; index < kTileCount; ++index) {
    const TileId id = static_cast<TileId>(index);
    const int tokens = token_step(id, problem);
    if (tokens && only.value_or(id) == id)
      ranking.add({id, tokens}, (tokens >= wanted ? -1.0 : 1.0) / tokens);
  }
}

std::optional<Plan> lay_out(const Problem&, const Gpu&, int sm_count, Choice choice) {
  const int cluster = kTiles[choice.tile].cluster, blocks = sm_count / cluster * cluster;
  return blocks ? std::optional(Plan{choice.tile, {choice.tokens}, blocks}) : std::nullopt;
}

}  // namespace

const Backend kBackend{token_step, rank, lay_out};

}  // namespace g8::sm100
