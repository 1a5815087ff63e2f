#include "host/rounds.h"

#include <sched.h>

namespace nbdist {

Rounds::Rounds(const ControlBlock& control, const Memory& memory, Device& device, Wait& wait,
               uint64_t digest)
    : control_(control),
      memory_(memory),
      device_(device),
      wait_(wait),
      done_(control.member(control.rank()).rounds.read()) {
  header(rank(), done_).digest = digest;
  announce_longest(0);
}

void Rounds::announce_splits(const std::vector<Chain>& sends, const std::vector<Chain>& receives) {
  for (int peer = 0; peer < size(); ++peer) {
    header(rank(), done_).with[peer] = {sends[peer].size(), receives[peer].size()};
  }
  has_splits_ = true;
}

void Rounds::exchange() {
  device_.finish();  // Our writes have landed, and our reads of the last round are over.
  if (compared_) wait_.check();
  meet();
  if (!compared_) compare_headers();
  compared_ = true;
}

void Rounds::meet() {
  MemberState& self = control_.member(rank());
  const uint64_t core = sched_getcpu();
  if (self.core.read() != core) self.core.publish(core);
  self.rounds.publish(++done_);
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < size() && has_arrived(arrived)) ++arrived;
    return arrived == size();
  };
  // Only the last to come notifies, so that a sleeper wakes once in a round.
  if (all_arrived()) return control_.round_event().notify();
  wait_.until(
      control_.round_event(), all_arrived, [&] { return dead_peer(); }, spin_for(arrived, core));
}

Spin Rounds::spin_for(int peer, uint64_t core) const {
  if (layout().oversubscribed) return Spin::yielding;
  // Spinning would keep a peer off the core we share, while a wake-up moves us to an idle one.
  return control_.member(peer).core.read() == core ? Spin::none : Spin::busy;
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
  const uint64_t digest = header(rank(), done_ - 1).digest;
  for (int peer = 0; peer < size(); ++peer) {
    const Header& theirs = header(peer, done_ - 1);
    if (theirs.digest != digest) throw CallsDiffer(peer);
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
