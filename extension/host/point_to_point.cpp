#include "host/point_to_point.h"

#include <utility>

namespace nbdist {
namespace {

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

void PointToPoint::post(const Transfer& transfer) {
  if (transfer.peer >= control_.size() || transfer.peer < (transfer.is_send ? 0 : kAnySource)) {
    throw std::invalid_argument("The peer is " + std::to_string(transfer.peer) +
                                ", but this group's ranks count from 0 to " +
                                std::to_string(control_.size() - 1) + ".");
  }
  {
    const std::lock_guard lock(posted_mutex_);
    posted_.push_back(transfer);
  }
  control_.member(control_.rank()).transfer_event.notify();
}

std::vector<Completion> PointToPoint::collect(Wait& wait, std::optional<uint64_t> awaited) {
  FutexEvent& event = control_.member(control_.rank()).transfer_event;
  std::vector<Completion> collected;
  bool over = false, flowing = false;
  const auto moved = [&] {
    const std::lock_guard lock(mutex_);
    wait.throw_if_aborted();
    const bool advanced = advance();
    collected = std::exchange(completions_, {});
    for (const Completion& completion : collected) uncollected_.erase(completion.id);
    over = !collected.empty() || (awaited && !uncollected_.count(*awaited));
    flowing = std::any_of(peers_.begin(), peers_.end(), [](const Peer& peer) {
      return !peer.sending.empty() || !peer.receiving.empty();
    });
    return advanced || over;
  };
  while (!over) {
    wait.check();
    wait.until(
        event, moved, [&] { return dead_peer(); },
        awaited || flowing ? Spin::yielding : Spin::none);
  }
  if (!awaited || collected.size() != 1 || collected[0].id != *awaited) {
    event.notify();  // Another thread may be asleep over one of these.
  }
  return collected;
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
  return advanced;
}

bool PointToPoint::take_posted() {
  const std::lock_guard lock(posted_mutex_);
  for (const Transfer& transfer : posted_) {
    uncollected_.insert(transfer.id);
    if (transfer.is_send) {
      Peer& peer = peers_[transfer.peer];
      peer.offered.emplace(transfer.id, transfer);
      peer.outgoing.push_back(
          {{Message::offer, transfer.id, transfer.tag, transfer.digest, transfer.span.bytes}, {}});
    } else {
      match(transfer);
    }
  }
  return !std::exchange(posted_, {}).empty();
}

bool PointToPoint::read_messages(int peer) {
  Pipe& pipe = control_.pipe(peer, control_.rank());
  const uint64_t first = pipe.messages_read.read(), last = pipe.messages_written.read();
  if (first == last) return false;
  for (uint64_t i = first; i < last; ++i) {
    const Message message = pipe.messages[i % Pipe::kMessages];
    if (message.kind == Message::offer) {
      match(Offer{peer, message});
      continue;
    }
    if (message.kind == Message::accept) {
      peers_[peer].sending.push_back({peers_[peer].offered.at(message.send)});
    } else {
      completions_.push_back({message.send, peer, true});
    }
    peers_[peer].offered.erase(message.send);
  }
  pipe.messages_read.publish(last);
  return true;
}

bool PointToPoint::write_messages(int peer) {
  std::deque<Outgoing>& outgoing = peers_[peer].outgoing;
  if (outgoing.empty()) return false;
  Pipe& pipe = control_.pipe(control_.rank(), peer);
  uint64_t next = pipe.messages_written.read();
  const uint64_t limit = pipe.messages_read.read() + Pipe::kMessages;
  if (next == limit) return false;
  for (; next < limit && !outgoing.empty(); ++next, outgoing.pop_front()) {
    const auto& [message, receive] = outgoing.front();
    pipe.messages[next % Pipe::kMessages] = message;
    if (message.kind == Message::accept) peers_[peer].receiving.push_back({*receive});
    if (message.kind == Message::refuse) completions_.push_back({receive->id, peer, true});
  }
  pipe.messages_written.publish(next);
  return true;
}

void PointToPoint::match(const Offer& offer) {
  const auto found =
      std::find_if(unmatched_receives_.begin(), unmatched_receives_.end(),
                   [&](const Transfer& each) { return fits(each, offer.peer, offer.message); });
  if (found == unmatched_receives_.end()) return unmatched_offers_.push_back(offer);
  answer(*found, offer);
  unmatched_receives_.erase(found);
}

void PointToPoint::match(const Transfer& receive) {
  const auto found =
      std::find_if(unmatched_offers_.begin(), unmatched_offers_.end(),
                   [&](const Offer& each) { return fits(receive, each.peer, each.message); });
  if (found == unmatched_offers_.end()) return unmatched_receives_.push_back(receive);
  answer(receive, *found);
  unmatched_offers_.erase(found);
}

void PointToPoint::answer(Transfer receive, const Offer& offer) {
  Message message = offer.message;
  const bool same = message.digest == receive.digest && message.bytes == receive.span.bytes;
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
    completions_.push_back({transfer.id, transfer.peer, false});
    queue.pop_front();
  }
  return true;
}

std::optional<int> PointToPoint::dead_peer() {
  const std::lock_guard lock(mutex_);
  const auto awaits = [&](int source) {
    return std::any_of(unmatched_receives_.begin(), unmatched_receives_.end(),
                       [&](const Transfer& receive) { return receive.peer == source; });
  };
  bool all_ended = awaits(kAnySource);  // Which is hopeless only when no sender is left.
  std::optional<int> ended;
  for (int rank = 0; rank < control_.size(); ++rank) {
    const Peer& peer = peers_[rank];
    const bool needed = !peer.outgoing.empty() || !peer.offered.empty() || !peer.sending.empty() ||
                        !peer.receiving.empty() || awaits(rank);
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
