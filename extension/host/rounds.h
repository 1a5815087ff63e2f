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
  Rounds(const ControlBlock& control, const Memory& memory, Device& device, Wait& wait,
         uint64_t digest);

  int rank() const { return control_.rank(); }
  int size() const { return control_.size(); }
  const SegmentLayout& layout() const { return control_.layout(); }
  Device& device() const { return device_; }

  // Before the first exchange: what the others cannot know from the digest.
  void announce_longest(size_t bytes) { header(rank(), done_).longest = bytes; }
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
  Header& header(int rank, uint64_t round) const {
    return control_.member(rank).headers[round % 2];
  }
  Byte* slot(int rank, uint64_t round) const {
    return memory_.buffer(rank) + round % 2 * layout().slot_bytes;
  }
  bool has_arrived(int peer) const { return control_.member(peer).rounds.read() >= done_; }
  void meet();
  Spin spin_for(int peer, uint64_t core) const;
  std::optional<int> dead_peer() const;
  void compare_headers();
  bool splits_match(int from, int to) const;

  const ControlBlock& control_;
  const Memory& memory_;
  Device& device_;
  Wait& wait_;
  uint64_t done_;
  size_t longest_ = 0;
  bool has_splits_ = false, compared_ = false;
};

}  // namespace nbdist
