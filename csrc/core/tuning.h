// Measured choices of tile, which the planner prefers to its cost model.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/tile_config.h"

namespace g8 {

// The largest M of the bucket that a problem falls in. Buckets end at powers of two and 1.5 times those.
int64_t bucket_rows(const Problem& problem);

struct TunedEntry {
  std::string gpu;
  Problem problem;
  Choice choice;
};

// Replaces the process's table. Calls in other threads see the old one or the new, whole.
void set_tuning(const std::vector<TunedEntry>& entries);

std::optional<Choice> tuned_choice(std::string_view gpu, const Problem& problem);

}  // namespace g8
