// Sends and receives. A sender offers; the receiver matches the offer, and accepts or refuses it;
// then the data flows, in the order accepted. Nothing is held for a receiver that has not come,
// except that the smallest data travels with its offer.
#pragma once

#include <deque>
#include <mutex>
#include <unordered_set>

#include "host/memory.h"

namespace nbdist {

constexpr int kAnySource = -1;

struct Transfer {
  uint64_t id;  // The caller's choice, and never used twice.
  bool is_send;
  int peer;
  int64_t tag;
  uint64_t digest;
  Span span;  // In use until a Completion is collected, or the group is aborted.
};

struct Completion {
  uint64_t id;
  int peer;
  bool refused;  // The two sides' calls differ, and no data has moved.
};

// Any thread may call any method. Transfers move only while some thread waits here.
class PointToPoint {
 public:
  PointToPoint(const ControlBlock& control, const Memory& memory, Stream stream);

  void post(const Transfer& transfer);
  // Returns once there are completions, or another thread has collected the one for `awaited`.
  // With none awaited, also once no posted transfer is left.
  std::vector<Completion> collect(Wait& wait, std::optional<uint64_t> awaited);
  // The completions that a moment brings, if `awaited` finds its peer there.
  std::vector<Completion> poll(Wait& wait, uint64_t awaited);
  // Returns when `result` is set, which no `collect` will give. It must last until then, or an
  // abort.
  void complete(Wait& wait, const Transfer& transfer, std::optional<Completion>& result);
  // After an abort: returns once no thread is touching a transfer's memory.
  void quiesce() { const std::lock_guard lock(mutex_); }

 private:
  struct Open : Transfer {
    std::optional<Completion>* result;  // Where its own thread looks, unless it was posted.
  };
  struct Progress {
    Open transfer;
    size_t moved = 0;
  };
  struct Outgoing {
    Message message;
    std::optional<Open> receive;  // Which goes on only when its answer is in the pipe.
  };
  struct Peer {
    std::deque<Outgoing> outgoing;
    std::deque<Open> offered;
    std::deque<Progress> sending, receiving;
    uint64_t written = 0, known_read = 0;  // Our messages to it.
  };
  struct Offer {
    int peer;
    Message message;
  };

  FutexEvent& own_event() const { return control_.member(control_.rank()).transfer_event; }
  bool fits_offer(size_t bytes) const {
    return bytes <= sizeof(Message::data) && !control_.layout().on_gpu;
  }
  void check_peer(const Transfer& transfer) const;
  std::vector<Completion> take_completions();
  bool advance();
  bool take_posted();
  void begin(const Open& transfer);
  void finish(const Open& transfer, bool refused);
  bool read_messages(int peer);
  bool write_messages(int peer);
  void match(const Offer& offer);
  void match(const Open& receive);
  void answer(Open receive, const Offer& offer);
  bool move_chunk(std::deque<Progress>& queue, int from, int to);
  std::optional<int> dead_peer();

  const ControlBlock& control_;
  const Memory& memory_;
  const std::unique_ptr<Device> device_;
  const size_t chunk_bytes_;

  std::mutex posted_mutex_;  // Apart from the other, so that posting never waits for a copy.
  std::vector<Transfer> posted_;
  std::atomic<bool> has_posted_{false};

  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::deque<Offer> unmatched_offers_;
  std::deque<Open> unmatched_receives_;
  std::vector<Completion> completions_;
  std::unordered_set<uint64_t> uncollected_;
  uint64_t unposted_id_ = UINT64_MAX;  // Counts down, away from the callers' own.
};

}  // namespace nbdist
