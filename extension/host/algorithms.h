// The four patterns that every collective is one of. Lists have a Chain for each rank.
#pragma once

#include "host/rounds.h"

namespace nbdist {

// Everyone may read what this member has: broadcast, all_gather, gather, barrier.
void all_gather(Rounds& rounds, const Chain& input, const std::vector<Chain>& outputs);

// This member has something else for each: scatter, all_to_all.
void all_to_all(Rounds& rounds, const std::vector<Chain>& inputs,
                const std::vector<Chain>& outputs);

void reduce_scatter(Rounds& rounds, const std::vector<Chain>& inputs, const Chain& output,
                    Reduction how);

// Also reduce, where `output` is empty on all members but one.
void all_reduce(Rounds& rounds, const Chain& input, const Chain& output, Reduction how);

}  // namespace nbdist
