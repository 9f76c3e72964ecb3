// How an operand's elements and scales are stored, and which pair of formats each recipe multiplies.
#pragma once

#include "core/arithmetic.h"

namespace g8 {

enum class Dtype { kOther, kE4m3, kE8m0, kBfloat16, kFloat16, kFloat32, kUint8, kInt32, kInt64 };

// As torch names them, in the order of Dtype.
inline constexpr const char* kDtypeNames[] = {
    "", "float8_e4m3fn", "float8_e8m0fnu", "bfloat16", "float16", "float32", "uint8", "int32", "int64"};

constexpr const char* name_of(Dtype dtype) { return kDtypeNames[static_cast<int>(dtype)]; }

G8_HOST_DEVICE constexpr int float_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// What shares one scale: a whole tensor, each group's matrix, each row, or each block of a matrix.
enum class ScaleGranularity { kTensor, kMatrix, kRow, kBlock };

// How a GEMM's mainloop applies scales and accumulates.
enum class Scaling {
  kRowPrecise,  // one scale a row; the tensor cores' sum moves into float32 every 128 of K
  kRowFast,     // one scale a row; the whole sum stays in the tensor cores
  kBlock128,    // float32 scales for each 128 of K
  kMixed,       // those for x, and one scale for each row of the weights
  kMx,          // e8m0 scales for each 32 of K
  kMxfp4,       // the same for 4-bit weights, and one scale for each row of x
  kTransposed,  // one for each row of x, and one for each 128 x 128 of weights that lie as [K, N]
};

constexpr bool is_row_scaled(Scaling scaling) {
  return scaling == Scaling::kRowPrecise || scaling == Scaling::kRowFast;
}

// Whether x has a float32 scale for each 128 of K.
G8_HOST_DEVICE constexpr bool has_token_blocks(Scaling scaling) {
  return scaling == Scaling::kBlock128 || scaling == Scaling::kMixed;
}

G8_HOST_DEVICE constexpr int weights_per_byte(Scaling scaling) { return scaling == Scaling::kMxfp4 ? 2 : 1; }

enum class FormatId {
#define G8_FORMAT(id, ...) id,
#include "core/formats.def"
};

struct Format {
  FormatId id;
  const char* name;
  Dtype element;  // as stored: a byte of e2m1 holds two, with the even one in its low half
  int bits;       // of an element
  Dtype scale;
  ScaleGranularity granularity;
  int block_rows;  // under one scale; 0 stands for all of them
  int block_columns;

  constexpr bool has_blocks() const { return granularity == ScaleGranularity::kBlock; }
  constexpr int per_byte() const { return 8 / bits; }
};

inline constexpr Format kFormats[] = {
#define G8_FORMAT(id, name, element, bits, scale, granularity, ...) \
  {FormatId::id, name, Dtype::element, bits, Dtype::scale, ScaleGranularity::granularity, __VA_ARGS__},
#include "core/formats.def"
};

constexpr const Format& format_of(FormatId id) { return kFormats[static_cast<int>(id)]; }

struct Recipe {
  const char* name;
  const Format& activations;
  const Format& weights;
  Scaling scaling;  // without fast_accum

  constexpr const Format& format(bool is_weight) const { return is_weight ? weights : activations; }
};

enum class RecipeId {
#define G8_RECIPE(id, ...) id,
#include "core/formats.def"
};

inline constexpr Recipe kRecipes[] = {
#define G8_RECIPE(id, name, activations, weights, scaling) \
  {name, format_of(FormatId::activations), format_of(FormatId::weights), Scaling::scaling},
#include "core/formats.def"
};

constexpr const Recipe& recipe_of(RecipeId id) { return kRecipes[static_cast<int>(id)]; }

// Under rowwise, an expert layer's gate writes blocks. This is then its down GEMM's, and no recipe of a
// user's.
inline constexpr Recipe kMixedRecipe{"_mixed", format_of(FormatId::kFp8Block), format_of(FormatId::kFp8Row),
                                     Scaling::kMixed};

// A dgrad's, if it reads the forward pass's weights as they lie. It is no recipe of a user's either.
inline constexpr Recipe kTransposedRecipe{"_transposed", format_of(FormatId::kFp8Row),
                                          format_of(FormatId::kFp8Square), Scaling::kTransposed};

inline constexpr int kBlockwiseBlock = format_of(FormatId::kFp8Block).block_columns;
inline constexpr int kMxBlock = format_of(FormatId::kMxfp8).block_columns;

}  // namespace g8
