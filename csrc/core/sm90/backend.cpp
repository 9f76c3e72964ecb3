// Planning for Hopper: the choices worth costing, and the grid, schedule and shared memory of the chosen one.
#include "core/backend.h"

#include <algorithm>

#include "core/sm90/cost_model.h"

namespace g8::sm90 {
namespace {

constexpr int kBandFeatures = 2048;
constexpr int kMinStages = 2;
constexpr int kHalfOfL2Bytes = 25 << 20;
constexpr double kMinMaskedClusterBytes = 200e6;
constexpr int kMinAloneK = 512, kMaxAloneRows = 24;  // of a mean group

constexpr int kMaxScalings = 8, kMaxLoaders = 4;

// Where a tile's kernel for a kind of problem is in the index.
constexpr int key_of(TileId tile, GemmKind kind, Epilogue epilogue, TokenLoader token_loader,
                     Scaling scaling) {
  return (((tile * 2 + int(kind)) * 2 + int(epilogue)) * kMaxLoaders + int(token_loader)) * kMaxScalings +
         int(scaling);
}

constexpr auto kKernelIndex = [] {
  std::array<const Kernel*, kTileCount * 2 * 2 * kMaxLoaders * kMaxScalings> index{};
  for (const Kernel& kernel : kKernels)
    index[key_of(kernel.tile_id, kernel.kind, kernel.epilogue, kernel.token_loader,
                 kernel.mainloop().scaling)] = &kernel;
  return index;
}();

int token_step(TileId tile, const Problem& problem) {
  const Kernel* kernel = find_kernel(tile, problem);
  return kernel ? kernel->cluster_token_step() : 0;
}

// The next smaller token count worth costing, or 0. Smaller tiles give a small problem enough of them for all
// the SMs; and where sizes are known, a slightly smaller one may fill the last wave better.
int next_cut(const Problem& problem, const Kernel& kernel, int tokens) {
  const TileConfig& tile = kernel.tile();
  if (tokens <= kMmaRows * tile.cluster) return 0;
  const int step = kernel.token_step(), most = tile.cluster_tokens();
  if (knows_sizes(problem) && tile.cluster == 1 && step < kMmaRows && tokens > most * 3 / 4)
    return tokens - step;
  const int half = round_up(most / 2, step);
  return tokens > half ? half : round_up(tokens / 2, step);
}

// A cluster needs two free SMs side by side, which another stream's blocks may not leave. It also takes
// longer to launch, which would show in a masked call whose slabs are nearly empty, unless that has many
// weights to read.
bool may_cluster(const Problem& problem, const Gpu& gpu, int sm_count) {
  const double weight_bytes = double(problem.groups) * problem.n * problem.weight_row_bytes();
  return sm_count == gpu.sm_count &&
         (problem.grouping != Grouping::kMasked || weight_bytes >= kMinMaskedClusterBytes);
}

void rank(const Problem& problem, const Gpu& gpu, int sm_count, std::optional<TileId> only,
          Ranking& ranking) {
  const CostModel model(problem, gpu, sm_count, kFittedCosts);
  for (int index = 0; index < kTileCount; ++index) {
    const TileId id = static_cast<TileId>(index);
    const Kernel* kernel = find_kernel(id, problem);
    if (!kernel || only.value_or(id) != id) continue;
    if (kernel->tile().cluster > 1 && !only && !may_cluster(problem, gpu, sm_count)) continue;
    for (int tokens = kernel->tile().cluster_tokens(); tokens > 0;
         tokens = next_cut(problem, *kernel, tokens))
      ranking.add({id, tokens}, model.cycles(*kernel, tokens) + model.hot_expert_cycles(*kernel));
  }
}

// Where FP8 rows start inside a line, each stage shares lines with the next. DRAM then serves one block with
// a long pipeline 5% faster than two with short ones, as long as the block has few tokens to multiply.
bool streams_alone(const Problem& problem, const Kernel& kernel, int sm_count) {
  const TileConfig& tile = kernel.tile();
  const int rows = problem.likely_rows(), groups = std::min(problem.groups, rows);
  const bool is_mx = problem.scaling == Scaling::kMx || problem.scaling == Scaling::kMxfp4;
  return !is_mx && tile.features == kMmaRows && problem.k % kLineBytes && problem.k >= kMinAloneK &&
         rows <= kMaxAloneRows * groups &&
         int64_t{groups} * ceil_div(problem.n, tile.features) >= 2 * tile.blocks_per_sm * sm_count;
}

// Evicting weights first keeps x and the output in L2. Where those do not fit, or a line is shared by two
// stages that are far apart in time, it is slower: weights can leave before they are used up.
int evict_first_rows(const Problem& problem, const Kernel& kernel, bool is_alone) {
  const bool splits_lines = kernel.stage().k / weights_per_byte(problem.scaling) < kLineBytes;
  if ((problem.weight_row_bytes() % kLineBytes && !is_alone) ||
      (splits_lines && problem.scaling == Scaling::kMxfp4))
    return 0;
  if (problem.scaling == Scaling::kTransposed) return 0;  // each fetch also brings a neighbouring tile's line
  const int64_t out_bytes = problem.epilogue == Epilogue::kGate ? problem.n / 2 : int64_t{2} * problem.n;
  return kHalfOfL2Bytes / std::max(problem.k + out_bytes, int64_t{1});
}

std::optional<Plan> lay_out(const Problem& problem, const Gpu& gpu, int sm_count, Choice choice) {
  const Kernel& kernel = *find_kernel(choice.tile, problem);
  const TileConfig& tile = kernel.tile();
  // Extra blocks would spread over the SMs that a limit is meant to leave free; so would an early start.
  const bool whole_gpu = sm_count == gpu.sm_count;
  const bool is_alone = streams_alone(problem, kernel, sm_count);
  const int blocks_per_sm = !whole_gpu || is_alone ? 1
                            : kernel.most_blocks_per_sm() == tile.blocks_per_sm
                                ? tile.blocks_per_sm
                                : CostModel(problem, gpu, sm_count, kFittedCosts).blocks_per_sm(kernel);
  const int64_t resident_clusters = sm_count * blocks_per_sm / tile.cluster;
  const SharedLayout shared =
      shared_layout(kernel, problem, gpu.shared_bytes_per_sm / blocks_per_sm - kReservedSharedBytes);
  if (resident_clusters == 0 || shared.stages < kMinStages) return std::nullopt;

  const int features = tile.cluster_features();
  const int slab_rows = has_slabs(problem.grouping) ? problem.m / problem.groups : 0;
  Schedule schedule{choice.tokens, kernel.cluster_token_step(),   slab_rows,
                    features,      ceil_div(problem.n, features), kBandFeatures / features};
  const int64_t groups_with_rows = std::min(problem.groups, problem.m);
  const int64_t most_token_tiles = groups_with_rows + (problem.m - groups_with_rows) / choice.tokens;
  const int clusters = std::min(resident_clusters, most_token_tiles * schedule.feature_tiles);
  const bool can_halve = choice.tokens >= kMinHalvedRows && problem.m >= groups_with_rows * kMinHalvedRows;
  schedule.wave = can_halve ? clusters : 0;
  schedule.evict_first_rows = evict_first_rows(problem, kernel, is_alone);

  return Plan{choice.tile, schedule, clusters * tile.cluster, whole_gpu, &kernel, shared};
}

}  // namespace

int index_of(const Kernel& kernel) { return &kernel - kKernels; }

const Kernel* find_kernel(TileId tile, const Problem& problem) {
  return kKernelIndex[key_of(tile, problem.kind, problem.epilogue, problem.token_loader, problem.scaling)];
}

const Backend kBackend{token_step, rank, lay_out};

}  // namespace g8::sm90
