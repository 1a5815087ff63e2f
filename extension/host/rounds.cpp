#include "host/rounds.h"

namespace nbdist {
namespace {

// Longer than a hand-over to another thread, or each rank's would make the other late in turn.
constexpr Clock::duration kLate = std::chrono::microseconds(50);

}  // namespace

Rounds::Rounds(const ControlBlock& control, const Memory& memory, Device& device, Wait& wait,
               uint64_t& done, uint64_t digest, Attempt attempt)
    : control_(control),
      memory_(memory),
      device_(device),
      wait_(wait),
      done_(done),
      digest_(digest),
      attempt_(attempt) {
  if (attempt == Attempt::resumed) --done_;
}

void Rounds::announce_splits(const std::vector<Chain>& sends, const std::vector<Chain>& receives) {
  for (int peer = 0; attempt_ != Attempt::resumed && peer < size(); ++peer) {
    header(rank(), done_).with[peer] = {sends[peer].size(), receives[peer].size()};
  }
  has_splits_ = true;
}

void Rounds::exchange() {
  device_.finish();  // Our writes have landed, and our reads of the last round are over.
  if (compared_) wait_.check();
  meet();
  attempt_ = Attempt::whole;
  if (!compared_) compare_headers();
  compared_ = true;
}

void Rounds::meet() {
  const uint64_t core = control_.announce_core();
  Header& own = header(rank(), done_++);
  if (attempt_ != Attempt::resumed) {
    own.digest = digest_;
    own.longest = longest_;
    own.rounds.store(done_, std::memory_order_seq_cst);
  }
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < size() && has_arrived(arrived)) ++arrived;
    return arrived == size();
  };
  // Only the last to come notifies, so that a sleeper wakes once in a round.
  if (all_arrived()) return control_.round_event().notify();
  const Spin spin = control_.spin_for(arrived, core);
  if (attempt_ != Attempt::unless_late) {
    wait_.until(control_.round_event(), all_arrived, [&] { return dead_peer(); }, spin);
  } else if (!wait_.briefly(all_arrived, spin, kLate)) {
    throw NotYet();
  }
}

std::optional<int> Rounds::dead_peer() const {
  for (int peer = 0; peer < size(); ++peer) {
    // Asked twice: one that arrives and then exits has done its part.
    if (!has_arrived(peer) && control_.member(peer).process.has_ended() && !has_arrived(peer)) {
      return peer;
    }
  }
  return std::nullopt;
}

void Rounds::compare_headers() {
  for (int peer = 0; peer < size(); ++peer) {
    const Header& theirs = header(peer, done_ - 1);
    if (theirs.digest != digest_) throw CallsDiffer(peer);
    longest_ = std::max<size_t>(longest_, theirs.longest);
  }
  if (!has_splits_) return;
  // Every pair, and ours first, so that a member at fault names the one it disagrees with.
  for (int step = 0; step < size(); ++step) {
    const int one = (rank() + step) % size();
    for (int other = 0; other < size(); ++other) {
      if (!splits_match(one, other) || !splits_match(other, one)) throw CallsDiffer(other);
    }
  }
}

bool Rounds::splits_match(int from, int to) const {
  return header(from, done_ - 1).with[to].sends == header(to, done_ - 1).with[from].expects;
}

}  // namespace nbdist
