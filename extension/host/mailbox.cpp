#include "host/mailbox.h"

#include <utility>

namespace nbdist {
namespace {

bool fits(const Letter& receive, int sender, const Note& offer) {
  return (receive.peer == sender || receive.peer == kAnySource) && receive.tag == offer.tag;
}

}  // namespace

Mailbox::Mailbox(const Board& board, const Memory& memory, Stream stream)
    : board_(board),
      memory_(memory),
      device_(memory.device(stream)),
      chunk_bytes_(round_down(board.plan().slot_bytes / board.size() / Pipe::kChunks, kLine)),
      peers_(board.size()) {}

void Mailbox::post(const Letter& letter) {
  if (letter.peer >= board_.size() || letter.peer < (letter.is_send ? 0 : kAnySource)) {
    throw std::invalid_argument("The peer is " + std::to_string(letter.peer) +
                                ", but this group's ranks count from 0 to " +
                                std::to_string(board_.size() - 1) + ".");
  }
  {
    const std::lock_guard lock(posted_mutex_);
    posted_.push_back(letter);
  }
  board_.member(board_.rank()).mail.ring();
}

std::vector<Receipt> Mailbox::collect(Wait& wait, std::optional<uint64_t> awaited) {
  Bell& bell = board_.member(board_.rank()).mail;
  std::vector<Receipt> collected;
  bool over = false, flowing = false;
  const auto moved = [&] {
    const std::lock_guard lock(mutex_);
    wait.throw_if_aborted();
    const bool advanced = advance();
    collected = std::exchange(receipts_, {});
    for (const Receipt& receipt : collected) uncollected_.erase(receipt.id);
    over = !collected.empty() || (awaited && !uncollected_.count(*awaited));
    flowing = std::any_of(peers_.begin(), peers_.end(), [](const Peer& peer) {
      return !peer.sending.empty() || !peer.receiving.empty();
    });
    return advanced || over;
  };
  while (!over) {
    wait.check();
    wait.until(
        bell, moved, [&] { return dead_peer(); }, awaited || flowing ? Spin::yielding : Spin::none);
  }
  if (!awaited || collected.size() != 1 || collected[0].id != *awaited) {
    bell.ring();  // Another thread may be asleep over one of these.
  }
  return collected;
}

bool Mailbox::advance() {
  bool advanced = take_posted();
  for (int peer = 0; peer < board_.size(); ++peer) {
    bool news = read_notes(peer);
    news |= write_notes(peer);
    news |= move_chunk(peers_[peer].sending, board_.rank(), peer);
    news |= move_chunk(peers_[peer].receiving, peer, board_.rank());
    if (news) board_.member(peer).mail.ring();
    advanced |= news;
  }
  return advanced;
}

bool Mailbox::take_posted() {
  const std::lock_guard lock(posted_mutex_);
  for (const Letter& letter : posted_) {
    uncollected_.insert(letter.id);
    if (letter.is_send) {
      Peer& peer = peers_[letter.peer];
      peer.offered.emplace(letter.id, letter);
      peer.outgoing.push_back(
          {{Note::offer, letter.id, letter.tag, letter.digest, letter.span.bytes}, {}});
    } else {
      match(letter);
    }
  }
  return !std::exchange(posted_, {}).empty();
}

bool Mailbox::read_notes(int peer) {
  Pipe& pipe = board_.pipe(peer, board_.rank());
  const uint64_t first = pipe.notes_read.read(), last = pipe.notes_written.read();
  if (first == last) return false;
  for (uint64_t i = first; i < last; ++i) {
    const Note note = pipe.notes[i % Pipe::kNotes];
    if (note.kind == Note::offer) {
      match(Offer{peer, note});
      continue;
    }
    if (note.kind == Note::accept) {
      peers_[peer].sending.push_back({peers_[peer].offered.at(note.send)});
    } else {
      receipts_.push_back({note.send, peer, true});
    }
    peers_[peer].offered.erase(note.send);
  }
  pipe.notes_read.publish(last);
  return true;
}

bool Mailbox::write_notes(int peer) {
  std::deque<Outgoing>& outgoing = peers_[peer].outgoing;
  if (outgoing.empty()) return false;
  Pipe& pipe = board_.pipe(board_.rank(), peer);
  uint64_t next = pipe.notes_written.read();
  const uint64_t limit = pipe.notes_read.read() + Pipe::kNotes;
  if (next == limit) return false;
  for (; next < limit && !outgoing.empty(); ++next, outgoing.pop_front()) {
    const auto& [note, receive] = outgoing.front();
    pipe.notes[next % Pipe::kNotes] = note;
    if (note.kind == Note::accept) peers_[peer].receiving.push_back({*receive});
    if (note.kind == Note::refuse) receipts_.push_back({receive->id, peer, true});
  }
  pipe.notes_written.publish(next);
  return true;
}

void Mailbox::match(const Offer& offer) {
  const auto found =
      std::find_if(unmatched_receives_.begin(), unmatched_receives_.end(),
                   [&](const Letter& each) { return fits(each, offer.peer, offer.note); });
  if (found == unmatched_receives_.end()) return unmatched_offers_.push_back(offer);
  answer(*found, offer);
  unmatched_receives_.erase(found);
}

void Mailbox::match(const Letter& receive) {
  const auto found =
      std::find_if(unmatched_offers_.begin(), unmatched_offers_.end(),
                   [&](const Offer& each) { return fits(receive, each.peer, each.note); });
  if (found == unmatched_offers_.end()) return unmatched_receives_.push_back(receive);
  answer(receive, *found);
  unmatched_offers_.erase(found);
}

void Mailbox::answer(Letter receive, const Offer& offer) {
  Note note = offer.note;
  const bool same = note.digest == receive.digest && note.bytes == receive.span.bytes;
  note.kind = same ? Note::accept : Note::refuse;
  receive.peer = offer.peer;
  peers_[offer.peer].outgoing.push_back({note, receive});
}

bool Mailbox::move_chunk(std::deque<Transfer>& queue, int from, int to) {
  if (queue.empty()) return false;
  auto& [letter, moved] = queue.front();
  if (const size_t bytes = std::min(chunk_bytes_, letter.span.bytes - moved)) {
    Pipe& pipe = board_.pipe(from, to);
    const uint64_t written = pipe.chunks_written.read(), read = pipe.chunks_read.read();
    if (written - read == (letter.is_send ? Pipe::kChunks : 0)) return false;
    if (!device_->idle()) {
      Wait::nap();
      return true;  // No bell will say when it is, so the caller must come back.
    }
    const uint64_t number = letter.is_send ? written : read;
    Byte* chunk = memory_.buffer(from) + 2 * board_.plan().slot_bytes +
                  (to * Pipe::kChunks + number % Pipe::kChunks) * chunk_bytes_;
    const Spans spans{{letter.span.data + moved, bytes}};
    letter.is_send ? device_->pack(spans, chunk) : device_->unpack(chunk, spans);
    device_->finish();
    (letter.is_send ? pipe.chunks_written : pipe.chunks_read).publish(number + 1);
    moved += bytes;
  }
  if (moved == letter.span.bytes) {
    receipts_.push_back({letter.id, letter.peer, false});
    queue.pop_front();
  }
  return true;
}

std::optional<int> Mailbox::dead_peer() {
  const std::lock_guard lock(mutex_);
  const auto awaits = [&](int source) {
    return std::any_of(unmatched_receives_.begin(), unmatched_receives_.end(),
                       [&](const Letter& receive) { return receive.peer == source; });
  };
  bool all_ended = awaits(kAnySource);  // Which is hopeless only when no sender is left.
  std::optional<int> ended;
  for (int rank = 0; rank < board_.size(); ++rank) {
    const Peer& peer = peers_[rank];
    const bool needed = !peer.outgoing.empty() || !peer.offered.empty() || !peer.sending.empty() ||
                        !peer.receiving.empty() || awaits(rank);
    if (rank == board_.rank() || !(needed || all_ended)) continue;
    if (!board_.member(rank).process.has_ended()) {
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
