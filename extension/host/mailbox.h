// Sends and receives. A sender offers; the receiver matches the offer, and accepts or refuses it;
// then the data flows, in the order accepted. Nothing is held for a receiver that has not come.
#pragma once

#include <deque>
#include <list>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "host/memory.h"

namespace nbdist {

constexpr int kAnySource = -1;

struct Letter {
  uint64_t id;  // The caller's choice, and never used twice.
  bool is_send;
  int peer;
  int64_t tag;
  uint64_t digest;
  Span span;  // In use until a Receipt is collected, or the group is aborted.
};

struct Receipt {
  uint64_t id;
  int peer;
  bool refused;  // The two sides' calls differ, and no data has moved.
};

// Any thread may call any method. Letters move only while some thread is in `collect`.
class Mailbox {
 public:
  Mailbox(const Board& board, const Memory& memory, Stream stream);

  void post(const Letter& letter);
  // Returns once there are receipts, or another thread has collected the one for `awaited`.
  std::vector<Receipt> collect(Wait& wait, std::optional<uint64_t> awaited);
  // After an abort: returns once no thread is touching a letter's memory.
  void quiesce() { const std::lock_guard lock(mutex_); }

 private:
  struct Transfer {
    Letter letter;
    size_t moved = 0;
  };
  struct Outgoing {
    Note note;
    std::optional<Letter> receive;  // Which goes on only when its answer is in the pipe.
  };
  struct Peer {
    std::deque<Outgoing> outgoing;
    std::unordered_map<uint64_t, Letter> offered;
    std::deque<Transfer> sending, receiving;
  };
  struct Offer {
    int peer;
    Note note;
  };

  bool advance();
  bool take_posted();
  bool read_notes(int peer);
  bool write_notes(int peer);
  void match(const Offer& offer);
  void match(const Letter& receive);
  void answer(Letter receive, const Offer& offer);
  bool move_chunk(std::deque<Transfer>& queue, int from, int to);
  std::optional<int> dead_peer();

  const Board& board_;
  const Memory& memory_;
  const std::unique_ptr<Device> device_;
  const size_t chunk_bytes_;

  std::mutex posted_mutex_;  // Apart from the other, so that posting never waits for a copy.
  std::vector<Letter> posted_;

  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<Offer> unmatched_offers_;
  std::list<Letter> unmatched_receives_;
  std::vector<Receipt> receipts_;
  std::unordered_set<uint64_t> uncollected_;
};

}  // namespace nbdist
