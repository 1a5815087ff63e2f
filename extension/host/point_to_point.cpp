#include "host/point_to_point.h"

#include <cstring>
#include <utility>

namespace nbdist {
namespace {

constexpr Clock::duration kMoment = std::chrono::microseconds(20);  // For a peer that is in step.
constexpr Clock::duration kDoze = std::chrono::microseconds(500);
constexpr int kStepsUnchecked = 8;  // More than a small transfer takes, which spares it the clock.

bool fits(const Transfer& receive, int sender, const Message& offer) {
  return (receive.peer == sender || receive.peer == kAnySource) && receive.tag == offer.tag;
}

}  // namespace

PointToPoint::PointToPoint(const ControlBlock& control, const Memory& memory, Stream stream)
    : control_(control),
      memory_(memory),
      device_(memory.device(stream)),
      chunk_bytes_(round_down(control.layout().slot_bytes / control.size() / Pipe::kChunks, kLine)),
      peers_(control.size()) {}

void PointToPoint::check_peer(const Transfer& transfer) const {
  if (transfer.peer >= control_.size() || transfer.peer < (transfer.is_send ? 0 : kAnySource)) {
    throw std::invalid_argument("The peer is " + std::to_string(transfer.peer) +
                                ", but this group's ranks count from 0 to " +
                                std::to_string(control_.size() - 1) + ".");
  }
}

// Tells the peers that this member's transfers have a thread to move them.
class PointToPoint::Waiter {
 public:
  explicit Waiter(MemberState& member) : waiters_(member.transfers.waiters) { ++waiters_; }
  Waiter(const Waiter&) = delete;
  ~Waiter() { --waiters_; }

 private:
  std::atomic<uint32_t>& waiters_;
};

void PointToPoint::post(const Transfer& transfer, Outcome& outcome, bool awaited) {
  check_peer(transfer);
  ++own().transfers.open;
  {
    const std::lock_guard lock(posted_mutex_);
    posted_.push_back({transfer, &outcome});
    has_posted_ = true;
  }
  if (awaited) return;
  note_visit();
  own().transfer_event.notify();
  if (server_sleeps_ && server_sleeps_.exchange(false)) ring(control_.rank());
}

void PointToPoint::poll(Wait& wait) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  wait.throw_if_aborted();
  advance();
}

bool PointToPoint::await_briefly(Wait& wait, const Outcome& outcome, int peer) {
  if (outcome.has_ended()) return true;
  const Waiter waiter(own());
  note_visit();
  const auto ended = [&] { return poll(wait), outcome.has_ended(); };
  return wait.briefly(ended, spin_for(peer) == Spin::busy ? Spin::busy : Spin::none, kMoment);
}

void PointToPoint::await(Wait& wait, const Outcome& outcome, int peer) {
  const Waiter waiter(own());
  const auto moved = [&] {
    if (outcome.has_ended()) return true;
    const std::lock_guard lock(mutex_);
    wait.throw_if_aborted();
    return advance() || outcome.has_ended();
  };
  const Spin spin = spin_for(peer);
  for (int steps = 1; !outcome.has_ended(); ++steps) {
    if (steps % kStepsUnchecked == 0) wait.check();
    note_visit();
    if (wait.briefly(moved, spin, kMoment)) continue;
    ring_absent_peers();
    wait.until(
        own().transfer_event, moved, [&] { return dead_peer(); },
        spin == Spin::none ? spin : Spin::yielding);
  }
}

void PointToPoint::watch(Outcome& outcome, uint64_t number) {
  {
    const std::lock_guard lock(mutex_);
    ++watched_;
    outcome.watched_as = number;
    if (outcome.has_ended()) ended_.push_back(number);
  }
  own().bell.notify();
  own().transfer_event.notify();
}

std::vector<uint64_t> PointToPoint::serve(Wait& wait) {
  std::vector<uint64_t> ended;
  while (ended.empty()) {
    rest(wait);
    const uint64_t seen = visits();
    bool over = false, flowing = false;
    const auto moved = [&] {
      if (!watched_ && (visits() != seen || !own().transfers.open)) return over = true;
      const std::lock_guard lock(mutex_);
      wait.throw_if_aborted();
      const bool advanced = advance();
      ended.swap(ended_);
      watched_ -= ended.size();
      over = !ended.empty();
      flowing = std::any_of(peers_.begin(), peers_.end(), [](const Peer& peer) {
        return !peer.sending.empty() || !peer.receiving.empty();
      });
      return advanced || over;
    };
    while (!over) {
      wait.check();
      wait.until(
          own().transfer_event, moved, [&] { return dead_peer(); },
          flowing ? Spin::yielding : Spin::none);
    }
  }
  return ended;
}

// While callers keep coming the server only dozes, so that a post need not wake it.
void PointToPoint::rest(Wait& wait) {
  const auto called = [&] {
    wait.throw_if_aborted();
    return own().transfers.rung.exchange(false) || watched_;
  };
  uint64_t seen;
  do {
    seen = visits();
    if (own().bell.sleep_unless(called, kDoze) || called()) return;
  } while (visits() != seen);
  const auto needed = [&] { return called() || own().transfers.open; };
  server_sleeps_ = true;
  while (!own().bell.sleep_unless(needed, std::chrono::hours(1))) continue;
  server_sleeps_ = false;
}

void PointToPoint::ring(int rank) const {
  control_.member(rank).transfers.rung = true;
  control_.member(rank).bell.notify();
}

// This only saves time: their servers would come when their dozes end.
void PointToPoint::ring_absent_peers() {
  const std::lock_guard lock(mutex_);
  for (int rank = 0; rank < control_.size(); ++rank) {
    const auto& theirs = control_.member(rank).transfers;
    if (needs(rank) && theirs.open && !theirs.waiters) ring(rank);
  }
}

bool PointToPoint::advance() {
  bool advanced = take_posted();
  for (int peer = 0; peer < control_.size(); ++peer) {
    bool news = read_messages(peer);
    news |= write_messages(peer);
    news |= move_chunk(peers_[peer].sending, control_.rank(), peer);
    news |= move_chunk(peers_[peer].receiving, peer, control_.rank());
    if (news) control_.member(peer).transfer_event.notify();
    advanced |= news;
  }
  // This thread may leave now, and what it has set going is then a sleeping one's to carry on.
  if (advanced) own().transfer_event.notify();
  return advanced;
}

bool PointToPoint::take_posted() {
  if (!has_posted_) return false;
  const std::lock_guard lock(posted_mutex_);
  for (Open& transfer : posted_) {
    if (transfer.is_send) transfer.id = ++sends_;
    begin(transfer);
  }
  posted_.clear();
  has_posted_ = false;
  return true;
}

void PointToPoint::begin(const Open& transfer) {
  if (!transfer.is_send) return match(transfer);
  const auto [data, bytes] = transfer.span;
  Message offer{Message::offer, transfer.id, transfer.tag, transfer.digest, bytes, {}};
  if (fits_offer(bytes)) std::copy_n(data, bytes, offer.data);
  peers_[transfer.peer].offered.push_back(transfer);
  peers_[transfer.peer].outgoing.push_back({offer, {}});
}

void PointToPoint::finish(const Open& transfer, bool refused) {
  Outcome& outcome = *transfer.outcome;
  outcome.peer = transfer.peer;
  outcome.refused = refused;
  outcome.time = Clock::now();
  if (outcome.watched_as) ended_.push_back(*outcome.watched_as);
  --own().transfers.open;
  outcome.ended.store(true, std::memory_order_release);
}

bool PointToPoint::read_messages(int peer) {
  Pipe& pipe = control_.pipe(peer, control_.rank());
  const uint64_t first = pipe.messages_read.read();
  uint64_t next = first;
  for (; pipe.slots[next % Pipe::kMessages].written.load(std::memory_order_seq_cst) > next;
       ++next) {
    const Message& message = pipe.slots[next % Pipe::kMessages].message;
    if (message.kind == Message::offer) {
      match(Offer{peer, message});
      continue;
    }
    std::deque<Open>& offered = peers_[peer].offered;
    const auto send = std::find_if(offered.begin(), offered.end(),
                                   [&](const Open& each) { return each.id == message.send; });
    if (message.kind == Message::accept && !fits_offer(message.bytes)) {
      peers_[peer].sending.push_back({*send});
    } else {
      finish(*send, message.kind == Message::refuse);
    }
    offered.erase(send);
  }
  if (next != first) pipe.messages_read.publish(next);
  return next != first;
}

bool PointToPoint::write_messages(int rank) {
  Peer& peer = peers_[rank];
  Pipe& pipe = control_.pipe(control_.rank(), rank);
  const auto is_full = [&] { return peer.written == peer.known_read + Pipe::kMessages; };
  const uint64_t first = peer.written;
  for (; !peer.outgoing.empty(); peer.outgoing.pop_front()) {
    if (is_full()) peer.known_read = pipe.messages_read.read();
    if (is_full()) break;
    const auto& [message, receive] = peer.outgoing.front();
    auto& slot = pipe.slots[peer.written % Pipe::kMessages];
    const bool carries = message.kind == Message::offer && fits_offer(message.bytes);
    std::memcpy(&slot.message, &message, offsetof(Message, data) + (carries ? message.bytes : 0));
    slot.written.store(++peer.written, std::memory_order_seq_cst);
    if (message.kind == Message::accept && !fits_offer(message.bytes)) {
      peer.receiving.push_back({*receive});
    } else if (receive) {
      finish(*receive, message.kind == Message::refuse);
    }
  }
  return peer.written != first;
}

void PointToPoint::match(const Offer& offer) {
  const auto found =
      std::find_if(unmatched_receives_.begin(), unmatched_receives_.end(),
                   [&](const Transfer& each) { return fits(each, offer.peer, offer.message); });
  if (found == unmatched_receives_.end()) return unmatched_offers_.push_back(offer);
  answer(*found, offer);
  unmatched_receives_.erase(found);
}

void PointToPoint::match(const Open& receive) {
  const auto found =
      std::find_if(unmatched_offers_.begin(), unmatched_offers_.end(),
                   [&](const Offer& each) { return fits(receive, each.peer, each.message); });
  if (found == unmatched_offers_.end()) return unmatched_receives_.push_back(receive);
  answer(receive, *found);
  unmatched_offers_.erase(found);
}

void PointToPoint::answer(Open receive, const Offer& offer) {
  Message message = offer.message;
  const bool same = message.digest == receive.digest && message.bytes == receive.span.bytes;
  if (same && fits_offer(message.bytes))
    std::copy_n(message.data, message.bytes, receive.span.data);
  message.kind = same ? Message::accept : Message::refuse;
  receive.peer = offer.peer;
  peers_[offer.peer].outgoing.push_back({message, receive});
}

bool PointToPoint::move_chunk(std::deque<Progress>& queue, int from, int to) {
  if (queue.empty()) return false;
  auto& [transfer, moved] = queue.front();
  if (const size_t bytes = std::min(chunk_bytes_, transfer.span.bytes - moved)) {
    Pipe& pipe = control_.pipe(from, to);
    const uint64_t written = pipe.chunks_written.read(), read = pipe.chunks_read.read();
    if (written - read == (transfer.is_send ? Pipe::kChunks : 0)) return false;
    if (!device_->idle()) {
      Wait::sleep_briefly();
      return true;  // No event will say when it is, so the caller must come back.
    }
    const uint64_t number = transfer.is_send ? written : read;
    Byte* chunk = memory_.buffer(from) + 2 * control_.layout().slot_bytes +
                  (to * Pipe::kChunks + number % Pipe::kChunks) * chunk_bytes_;
    const Spans spans{{transfer.span.data + moved, bytes}};
    transfer.is_send ? device_->pack(spans, chunk) : device_->unpack(chunk, spans);
    device_->finish();
    (transfer.is_send ? pipe.chunks_written : pipe.chunks_read).publish(number + 1);
    moved += bytes;
  }
  if (moved == transfer.span.bytes) {
    finish(transfer, false);
    queue.pop_front();
  }
  return true;
}

bool PointToPoint::awaits(int source) const {
  return std::any_of(unmatched_receives_.begin(), unmatched_receives_.end(),
                     [&](const Transfer& receive) { return receive.peer == source; });
}

bool PointToPoint::needs(int rank) const {
  const Peer& peer = peers_[rank];
  return !peer.outgoing.empty() || !peer.offered.empty() || !peer.sending.empty() ||
         !peer.receiving.empty() || awaits(rank);
}

std::optional<int> PointToPoint::dead_peer() {
  const std::lock_guard lock(mutex_);
  bool all_ended = awaits(kAnySource);  // Which is hopeless only when no sender is left.
  std::optional<int> ended;
  for (int rank = 0; rank < control_.size(); ++rank) {
    const bool needed = needs(rank);
    if (rank == control_.rank() || !(needed || all_ended)) continue;
    if (!control_.member(rank).process.has_ended()) {
      all_ended = false;
    } else if (needed) {
      return rank;
    } else {
      ended = rank;
    }
  }
  return all_ended ? ended : std::nullopt;
}

}  // namespace nbdist
