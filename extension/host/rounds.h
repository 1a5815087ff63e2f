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

// The others have not come, and the call is left in its first round.
struct NotYet : std::exception {};

// How a call treats its first round.
enum class Attempt {
  whole,
  unless_late,  // Enter it, but throw NotYet rather than wait long.
  resumed,      // After NotYet, with the same call.
};

// The rounds of one call.
class Rounds {
 public:
  // `done` counts the rounds that this member has entered, over all its calls.
  Rounds(const ControlBlock& control, const Memory& memory, Device& device, Wait& wait,
         uint64_t& done, uint64_t digest, Attempt attempt);

  int rank() const { return control_.rank(); }
  int size() const { return control_.size(); }
  const SegmentLayout& layout() const { return control_.layout(); }
  Device& device() const { return device_; }

  // Before the first exchange: what the others cannot know from the digest.
  void announce_longest(size_t bytes) { longest_ = bytes; }
  void announce_splits(const std::vector<Chain>& sends, const std::vector<Chain>& receives);
  // After it: the largest that anyone announced.
  size_t longest() const { return longest_; }

  // Ours until the next exchange, and so also good as scratch space.
  Byte* outbox() const { return slot(rank(), done_); }
  // What `peer` put in its outbox before the last exchange.
  const Byte* inbox(int peer) const { return slot(peer, done_ - 1); }

  // The same for a member that sends `bytes` in the whole call, all of them to everyone.
  Byte* outbox_for(size_t bytes) const {
    return fits_header(bytes) ? header(rank(), done_).data : outbox();
  }
  const Byte* inbox_for(int peer, size_t bytes) const {
    return fits_header(bytes) ? header(peer, done_ - 1).data : inbox(peer);
  }

  // Fills the outbox, unless an earlier attempt has, in which case the others may be reading it.
  void offer(const Spans& from, Byte* to) const {
    if (attempt_ != Attempt::resumed) device_.pack(from, to);
  }

  // The first exchange throws CallsDiffer on every member or on none, which keeps them in step.
  void exchange();

 private:
  Header& header(int rank, uint64_t round) const {
    return control_.member(rank).headers[round % 2];
  }
  Byte* slot(int rank, uint64_t round) const {
    return memory_.buffer(rank) + round % 2 * layout().slot_bytes;
  }
  bool fits_header(size_t bytes) const { return bytes <= sizeof(Header::data) && !layout().on_gpu; }
  bool has_arrived(int peer) const {
    return header(peer, done_ - 1).rounds.load(std::memory_order_seq_cst) >= done_;
  }
  void meet();
  std::optional<int> dead_peer() const;
  void compare_headers();
  bool splits_match(int from, int to) const;

  const ControlBlock& control_;
  const Memory& memory_;
  Device& device_;
  Wait& wait_;
  uint64_t& done_;
  const uint64_t digest_;
  Attempt attempt_;
  size_t longest_ = 0;
  bool has_splits_ = false, compared_ = false;
};

}  // namespace nbdist
