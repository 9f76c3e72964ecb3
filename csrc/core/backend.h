// What the planner asks of each architecture.
#pragma once

#include <algorithm>
#include <array>

#include "core/planner.h"

namespace g8 {

// Choices with their costs, of which only the order matters. It never allocates, since every call plans.
class Ranking {
 public:
  struct Entry {
    Choice choice;
    double cost;
  };

  void add(const Choice& choice, double cost) { entries_.at(count_++) = {choice, cost}; }
  Entry* begin() { return entries_.data(); }
  Entry* end() { return entries_.data() + count_; }

  // Null if there are none.
  Entry* cheapest() {
    return count_ ? std::min_element(begin(), end(),
                                     [](const Entry& a, const Entry& b) { return a.cost < b.cost; })
                  : nullptr;
  }

 private:
  std::array<Entry, 32> entries_;
  size_t count_ = 0;
};

struct Backend {
  // The step between the tile's token counts, or 0 if the tile has no kernel for the problem.
  int (*token_step)(TileId tile, const Problem& problem);

  // Adds the choices that are worth considering, of one tile if `only` names it.
  void (*rank)(const Problem& problem, const Gpu& gpu, int sm_count, std::optional<TileId> only,
               Ranking& ranking);

  // Gives nothing if the choice cannot run on this many SMs.
  std::optional<Plan> (*lay_out)(const Problem& problem, const Gpu& gpu, int sm_count, Choice choice);
};

namespace sm90 {
extern const Backend kBackend;
}
namespace sm100 {
extern const Backend kBackend;
}

}  // namespace g8
