// Sends and receives. A sender offers; the receiver matches the offer, and accepts or refuses it;
// then the data flows, in the order accepted. Nothing is held for a receiver that has not come,
// except that the smallest data travels with its offer.
#pragma once

#include <deque>
#include <mutex>

#include "host/memory.h"

namespace nbdist {

constexpr int kAnySource = -1;

struct Transfer {
  bool is_send;
  int peer;
  int64_t tag;
  uint64_t digest;
  Span span;
};

// How a transfer ended. It and the transfer's memory are in use until then, or until an abort.
struct Outcome {
  bool has_ended() const { return ended.load(std::memory_order_acquire); }

  std::atomic<bool> ended{false};  // Written last.
  int peer = kAnySource;
  bool refused = false;  // The two sides' calls differ, and no data has moved.
  Clock::time_point time;
  std::optional<uint64_t> watched_as;
};

// Any thread may call any method. Whichever is inside one moves all the open transfers. The
// server, a thread that stays in `serve`, takes over when their callers have stopped coming.
class PointToPoint {
 public:
  PointToPoint(const ControlBlock& control, const Memory& memory, Stream stream);

  // Unless it is `awaited` straight away, the server will see to it.
  void post(const Transfer& transfer, Outcome& outcome, bool awaited);
  // Takes one step, unless another thread is taking one.
  void poll(Wait& wait);
  // Whether it ends within a moment. This never gives up the core.
  bool await_briefly(Wait& wait, const Outcome& outcome, int peer);
  void await(Wait& wait, const Outcome& outcome, int peer);
  // Has `serve` give `number` once that transfer has ended.
  void watch(Outcome& outcome, uint64_t number);
  // Returns only with the numbers of watched transfers.
  std::vector<uint64_t> serve(Wait& wait);
  // After an abort: returns once no thread is touching a transfer's memory.
  void quiesce() { const std::lock_guard lock(mutex_); }

 private:
  struct Open : Transfer {
    Outcome* outcome;
    uint64_t id = 0;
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

  class Waiter;

  MemberState& own() const { return control_.member(control_.rank()); }
  Spin spin_for(int peer) const {
    return control_.spin_for(std::max(peer, 0), control_.announce_core());
  }
  bool fits_offer(size_t bytes) const {
    return bytes <= sizeof(Message::data) && !control_.layout().on_gpu;
  }
  void check_peer(const Transfer& transfer) const;
  void note_visit() { visits_.store(visits() + 1, std::memory_order_relaxed); }
  uint64_t visits() const { return visits_.load(std::memory_order_relaxed); }
  void ring(int rank) const;
  void ring_absent_peers();
  void rest(Wait& wait);
  bool needs(int rank) const;
  bool awaits(int source) const;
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
  std::vector<Open> posted_;
  std::atomic<bool> has_posted_{false};

  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::deque<Offer> unmatched_offers_;
  std::deque<Open> unmatched_receives_;
  uint64_t sends_ = 0;
  std::vector<uint64_t> ended_;  // Of those watched.

  std::atomic<size_t> watched_{0};   // Those that `serve` has yet to give.
  std::atomic<uint64_t> visits_{0};  // Changes while callers keep coming.
  std::atomic<bool> server_sleeps_{false};
};

}  // namespace nbdist
