// The vocabulary of a grouped GEMM: its kind, group layout and sizes.
#pragma once

#include <cstdint>

#include "core/formats.h"

namespace g8 {

inline constexpr int kMaxGroups = 4096;
// Coordinates are 32-bit, with room left to round one up to a whole tile.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 16);
// TMA and vector accesses need bases and row strides that are multiples of this many bytes.
inline constexpr int kVectorBytes = 16;
// The widest weight whose column maxima the forward quantizer can hold in one block's registers.
inline constexpr int kMaxAmaxColumns = 16384;

enum class Grouping {
  kOffsets,  // groups follow one another; a tensor holds their cumulative ends
  kSizes,    // groups follow one another; a tensor holds their sizes
  kMasked,   // each group starts its own slab; a tensor holds how many rows it fills
  kUniform,  // each group fills its own slab (batched, or dense when there is one)
};

G8_HOST_DEVICE constexpr bool has_slabs(Grouping grouping) {
  return grouping == Grouping::kMasked || grouping == Grouping::kUniform;
}

enum class GemmKind {
  kForward,  // the groups divide the rows of x; the input gradient (dgrad) is one too
  kWgrad,    // the groups divide the summed dimension, and each has its own slab of the output
};

// How rows of x reach the GEMM.
enum class TokenLoader {
  kTma,      // as they lie
  kLateTma,  // the same, but the first stages' weights are loaded before the earlier kernels have written x
  kGather,   // each from the token that an index names
};

// What becomes of a tile's sums.
enum class Epilogue {
  kStore,  // they are the result
  kGate,   // they are gate and up. The result is half as wide, in FP8 with a scale for each 128
};

struct Problem {
  int m;  // rows of all groups together, unused ones included
  int n;
  int k;  // for a weight gradient, the groups' mean length
  int groups;
  Grouping grouping;
  Scaling scaling;
  GemmKind kind = GemmKind::kForward;
  bool has_float_output = false;  // Blackwell's kernels each write one type: bfloat16, or else float32
  TokenLoader token_loader = TokenLoader::kTma;
  int likely_unused_rows = 0;    // a hint for planning
  bool has_row_weights = false;  // each row of the result is multiplied by its own, before it is rounded
  Epilogue epilogue = Epilogue::kStore;
  int picks = 1;  // of each token, in a layer. They seldom name one group twice

  G8_HOST_DEVICE constexpr bool is_wgrad() const { return kind == GemmKind::kWgrad; }
  constexpr int weight_row_bytes() const { return k / weights_per_byte(scaling); }
  constexpr int likely_rows() const { return m - likely_unused_rows; }
  constexpr int likely_most_rows() const { return m / picks; }  // of one group
};

// Whether the host knows each group's rows of the output.
constexpr bool knows_sizes(const Problem& problem) {
  return problem.grouping == Grouping::kUniform || problem.groups == 1;
}

// The weight gradient [groups, n, k] of a call on m rows.
constexpr Problem wgrad_problem(int64_t m, int n, int k, int groups, Scaling scaling) {
  const int mean_rows = m ? ceil_div(m, groups) : 1;
  return {groups * n, k, mean_rows, groups, Grouping::kUniform, scaling, GemmKind::kWgrad};
}

// The kinds of call that planning tells apart. Any call on one group is dense.
enum class Layout { kStacked, kMasked, kBatched, kDense, kWgrad };

constexpr Layout layout_of(const Problem& problem) {
  if (problem.is_wgrad()) return Layout::kWgrad;
  if (problem.groups == 1) return Layout::kDense;
  if (problem.grouping == Grouping::kMasked) return Layout::kMasked;
  return problem.grouping == Grouping::kUniform ? Layout::kBatched : Layout::kStacked;
}

}  // namespace g8
