// The collectives by name. nbdist/group/calls.py says what the lists of each one hold.
#pragma once

#include <string_view>

#include "host/rounds.h"

namespace nbdist {

using Reductions = SmallVector<Reduction, 4>;

struct Call {
  std::string_view name;
  uint64_t digest = 0;
  Spans inputs, outputs;
  int root = 0;
  Reductions reductions;  // One for each output.
};

// The all-to-all of a single tensor comes here as "all_to_all", already cut.
void run_collective(Rounds& rounds, const Call& call);

}  // namespace nbdist
