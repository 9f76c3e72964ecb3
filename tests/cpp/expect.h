// The little that these test programs need in place of a framework.
#pragma once

#include <cstdio>
#include <string>

#include "core/errors.h"
#include "core/formats.h"
#include "core/tile_config.h"

namespace g8::test {

// The tiles of Hopper that serve every recipe come first.
inline constexpr int kSm90TileCount = sm90_128x256_c2 + 1;

inline constexpr Scaling kScalings[] = {Scaling::kRowPrecise, Scaling::kRowFast, Scaling::kBlock128,
                                        Scaling::kMx};

inline int failures = 0;
inline std::string context;  // printed beside a failure

inline void expect(bool holds, const char* claim, int line) {
  if (!holds && ++failures <= 20) std::printf("line %d: expected %s  [%s]\n", line, claim, context.c_str());
}

// The message of the ArgumentError that `call` throws, or nothing.
template <class Call>
std::string refusal(Call call) {
  try {
    call();
  } catch (const ArgumentError& error) {
    return error.what();
  }
  return "";
}

template <class... Values>
void describe(const Values&... values) {
  std::ostringstream text;
  ((text << values << ' '), ...);
  context = text.str();
}

inline int finish() {
  std::printf("%d failures\n", failures);
  return failures != 0;
}

}  // namespace g8::test

#define EXPECT(...) g8::test::expect((__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define EXPECT_REFUSED(text, ...) \
  EXPECT(g8::test::refusal([&] { __VA_ARGS__; }).find(text) != std::string::npos)
