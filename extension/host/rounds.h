// A collective is a series of rounds. In each, every member fills its outbox, waits until all
// have, and reads theirs. Two slots take turns as the outbox, and that needs no second wait:
// whoever has published round n has finished reading round n - 1, whose slot n + 1 reuses.
#pragma once

#include "host/memory.h"

namespace nbdist {

struct CallsDiffer : std::exception {
  explicit CallsDiffer(int rank) : peer(rank) {}
  int peer;
};

// The rounds of one call.
class Rounds {
 public:
  Rounds(const Board& board, const Memory& memory, Device& device, Wait& wait, uint64_t digest);

  int rank() const { return board_.rank(); }
  int size() const { return board_.size(); }
  const Plan& plan() const { return board_.plan(); }
  Device& device() const { return device_; }

  // Before the first exchange: what the others cannot know from the digest.
  void announce_longest(size_t bytes) { heading(rank(), done_).longest = bytes; }
  void announce_splits(const std::vector<Chain>& sends, const std::vector<Chain>& receives);
  // After it: the largest that anyone announced.
  size_t longest() const { return longest_; }

  // Ours until the next exchange, and so also good as scratch space.
  Byte* outbox() const { return slot(rank(), done_); }
  // What `peer` put in its outbox before the last exchange.
  const Byte* inbox(int peer) const { return slot(peer, done_ - 1); }

  // The first exchange throws CallsDiffer on every member or on none, which keeps them in step.
  void exchange();

 private:
  Heading& heading(int rank, uint64_t round) const {
    return board_.member(rank).headings[round % 2];
  }
  Byte* slot(int rank, uint64_t round) const {
    return memory_.buffer(rank) + round % 2 * plan().slot_bytes;
  }
  bool has_arrived(int peer) const { return board_.member(peer).rounds.read() >= done_; }
  void meet();
  Spin spin_for(int peer, uint64_t core) const;
  std::optional<int> dead_peer() const;
  void compare_headings();
  bool splits_match(int from, int to) const;

  const Board& board_;
  const Memory& memory_;
  Device& device_;
  Wait& wait_;
  uint64_t done_;
  size_t longest_ = 0;
  bool has_splits_ = false, compared_ = false;
};

}  // namespace nbdist
