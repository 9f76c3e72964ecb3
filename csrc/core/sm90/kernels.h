// The Hopper kernels that kernels.def lists, and the shared memory that each one needs.
#pragma once

#include "core/schedule.h"
#include "core/tile_config.h"

namespace g8::sm90 {

inline constexpr int kMmaRows = 64;                 // of one warpgroup's wgmma
inline constexpr int kSliceBytes = 128;             // one swizzled row of an operand
inline constexpr int kExpandedK = kSliceBytes / 2;  // the bfloat16 elements in such a row
inline constexpr int kMaxStages = 8;
inline constexpr int kReservedSharedBytes = 1024;  // the driver's share of each block
inline constexpr int kLineBytes = 128;             // of L2

constexpr int warpgroups(const TileConfig& tile) { return tile.features > kMmaRows ? 2 : 1; }

// A large tile has its SM to itself, and warps that store its results.
constexpr bool is_large(const TileConfig& tile) { return tile.staged_tokens > 0; }

// In a wide tile each warpgroup has two wgmmas' worth of weight rows.
constexpr bool is_wide(const TileConfig& tile) { return tile.features > 2 * kMmaRows; }

// A gating tile interleaves runs of this many gate rows and up rows, so that one thread holds both.
inline constexpr int kGateRun = 8;

// Rows of x in one TMA load.
constexpr int token_box(const TileConfig& tile) { return tile.tokens > 64 ? 32 : tile.tokens > 32 ? 16 : 8; }

// The scale words that an operand has for each 128 of K in a stage. kRowBytes is a row's e8m0 bytes as they
// lie in memory. Those of a span of K come with its first stage, with one more word because the row may start
// inside a word.
enum class StageScales { kNone, kOne, kEachRow, kRowBytes };
inline constexpr int kScaleSpanSlices = 4;

enum class MainloopId {
#define G8_SM90_MAINLOOP(id, ...) id,
#include "core/kernels.def"
};

struct MainloopInfo {
  Scaling scaling;
  StageScales token_scales;
  StageScales weight_scales;
  bool tokens_on_rows;  // tokens take the wgmma's 64-row side, where weights usually are
  bool expands_tokens;  // a pass before the GEMM turns x into bfloat16
};

inline constexpr MainloopInfo kMainloops[] = {
#define G8_SM90_MAINLOOP(id, scaling, token_scales, weight_scales, ...) \
  {Scaling::scaling, StageScales::token_scales, StageScales::weight_scales, __VA_ARGS__},
#include "core/kernels.def"
};

// What one pipeline stage holds: slices of weights, then slices of tokens, and apart from them the scales.
struct StageShape {
  int k;
  int weight_slices;
  int weight_slice_bytes;
  int token_slices;
  int token_slice_bytes;
  int token_scale_words;   // for each weight slice
  int weight_scale_words;  // likewise

  constexpr int weight_bytes() const { return weight_slices * weight_slice_bytes; }
  constexpr int operand_bytes() const { return weight_bytes() + token_slices * token_slice_bytes; }
  constexpr int scale_bytes() const { return weight_slices * (token_scale_words + weight_scale_words) * 4; }
};

struct Kernel {
  TileId tile_id;
  GemmKind kind;
  MainloopId mainloop_id;
  TokenLoader token_loader;
  Epilogue epilogue;

  constexpr const TileConfig& tile() const { return kTiles[tile_id]; }
  constexpr const MainloopInfo& mainloop() const { return kMainloops[static_cast<int>(mainloop_id)]; }

  // The mainloop is compiled for each multiple of this many tokens.
  constexpr int token_step() const {
    return kind == GemmKind::kWgrad || mainloop().tokens_on_rows ? kMmaRows : smaller(token_box(tile()), 16);
  }

  constexpr int cluster_token_step() const { return token_step() * tile().token_parts(); }

  constexpr int result_features() const { return tile().features / (epilogue == Epilogue::kGate ? 2 : 1); }

  // Whether it reads block scales from their tokens too. In other tiles that costs more than dispatch saves.
  constexpr bool gathers_scales() const {
    return token_loader == TokenLoader::kGather && epilogue == Epilogue::kGate &&
           has_token_blocks(mainloop().scaling);
  }

  // Whether it also runs Scaling::kRowPrecise, without row weights, so that both of a layer's GEMMs can be
  // this one.
  constexpr bool takes_rows_too() const {
    return mainloop_id == MainloopId::kMixedScaled && token_loader == TokenLoader::kLateTma;
  }

  // Whether x has one scale a row, which waits for the epilogue.
  constexpr bool epilogue_scales_tokens() const {
    const Scaling scaling = mainloop().scaling;
    return is_row_scaled(scaling) || scaling == Scaling::kMxfp4 || scaling == Scaling::kTransposed;
  }

  // Expanding 4-bit weights keeps a tile's warps busy, so a third block can be worth its place.
  constexpr int most_blocks_per_sm() const {
    const bool has_room = tile().tokens <= 16 && warpgroups(tile()) == 1;
    return tile().blocks_per_sm + (mainloop().scaling == Scaling::kMxfp4 && has_room);
  }

  // A layer of 4-bit weights measures 2 to 3% slower if this tile asks for more of them ahead.
  constexpr int most_stages() const {
    return mainloop().scaling == Scaling::kMxfp4 && tile_id == sm90_64x16 ? 6 : kMaxStages;
  }

  constexpr StageShape stage() const {
    // Registers hold a whole stage of 4-bit weights once they are expanded.
    const int tile_k = mainloop().scaling == Scaling::kMxfp4 ? smaller(tile().tile_k, 256) : tile().tile_k;
    const int k = tile_k / (mainloop().expands_tokens ? 2 : 1);
    const int row_bytes = k / weights_per_byte(mainloop().scaling);
    const int slice_bytes = smaller(row_bytes, kSliceBytes), weight_slices = row_bytes / slice_bytes;
    // kOne has room for a wide tile's four, which also keeps the next slice's 16-byte aligned.
    const auto words = [&](StageScales scales, int rows) {
      if (scales == StageScales::kRowBytes) return rows * (kScaleSpanSlices + 1) / weight_slices;
      return scales == StageScales::kEachRow ? round_up(rows, 16) : scales == StageScales::kOne ? 4 : 0;
    };
    return {k,
            weight_slices,
            tile().features * slice_bytes,
            tile_k / kSliceBytes,
            tile().tokens * kSliceBytes,
            words(mainloop().token_scales, tile().tokens),
            words(mainloop().weight_scales, tile().features)};
  }
};

inline constexpr Kernel kKernels[] = {
#define G8_SM90_KERNEL(unit, tile, kind, mainloop, token_loader, epilogue) \
  {tile, GemmKind::kind, MainloopId::mainloop, TokenLoader::token_loader, Epilogue::epilogue},
#include "core/kernels.def"
};

// Its place in kKernels.
int index_of(const Kernel& kernel);

// Null if kernels.def lists none.
const Kernel* find_kernel(TileId tile, const Problem& problem);

// Tiles whose TileInfo can wait in shared memory. Small tiles may be only one stage long, so they queue more.
constexpr int queued_tiles(const TileConfig& tile) { return is_large(tile) ? 2 : 4; }

// Room for the barriers and the queue of TileInfo.
constexpr int control_bytes(const TileConfig& tile) {
  return 448 + queued_tiles(tile) * (32 + 4 * (tile.tokens + 2 * tile.features));
}

// Byte offsets into a block's shared memory. The operand stages come first.
struct SharedLayout {
  int stages;
  int staging;
  int scales;
  int control;
  int displaced_scales;  // the token scales of each queued tile, when row weights take their place
  int table;
  int bytes;
};

// Fits as many stages as `budget` bytes leave beside the group table.
constexpr SharedLayout shared_layout(const Kernel& kernel, const Problem& problem, int budget) {
  const StageShape stage = kernel.stage();
  const int staging_bytes = kernel.tile().staged_tokens * kernel.result_features() * 2;
  const bool displaces = problem.has_row_weights && kernel.epilogue_scales_tokens();
  const int displaced_bytes = displaces ? queued_tiles(kernel.tile()) * kernel.tile().tokens * 4 : 0;
  const int spare =
      budget - staging_bytes - control_bytes(kernel.tile()) - displaced_bytes - table_bytes(problem.groups);
  SharedLayout layout{};
  layout.stages = smaller(kernel.most_stages(), spare / (stage.operand_bytes() + stage.scale_bytes()));
  layout.staging = layout.stages * stage.operand_bytes();
  layout.scales = layout.staging + staging_bytes;
  layout.control = layout.scales + layout.stages * stage.scale_bytes();
  layout.displaced_scales = layout.control + control_bytes(kernel.tile());
  layout.table = layout.displaced_scales + displaced_bytes;
  layout.bytes = layout.table + table_bytes(problem.groups);
  return layout;
}

}  // namespace g8::sm90
