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

// Any thread may call any method. Transfers move only while some thread is in `collect`.
class PointToPoint {
 public:
  PointToPoint(const ControlBlock& control, const Memory& memory, Stream stream);

  void post(const Transfer& transfer);
  // Returns once there are completions, or another thread has collected the one for `awaited`.
  std::vector<Completion> collect(Wait& wait, std::optional<uint64_t> awaited);
  // After an abort: returns once no thread is touching a transfer's memory.
  void quiesce() { const std::lock_guard lock(mutex_); }

 private:
  struct Progress {
    Transfer transfer;
    size_t moved = 0;
  };
  struct Outgoing {
    Message message;
    std::optional<Transfer> receive;  // Which goes on only when its answer is in the pipe.
  };
  struct Peer {
    std::deque<Outgoing> outgoing;
    std::unordered_map<uint64_t, Transfer> offered;
    std::deque<Progress> sending, receiving;
  };
  struct Offer {
    int peer;
    Message message;
  };

  bool advance();
  bool take_posted();
  bool read_messages(int peer);
  bool write_messages(int peer);
  void match(const Offer& offer);
  void match(const Transfer& receive);
  void answer(Transfer receive, const Offer& offer);
  bool move_chunk(std::deque<Progress>& queue, int from, int to);
  std::optional<int> dead_peer();

  const ControlBlock& control_;
  const Memory& memory_;
  const std::unique_ptr<Device> device_;
  const size_t chunk_bytes_;

  std::mutex posted_mutex_;  // Apart from the other, so that posting never waits for a copy.
  std::vector<Transfer> posted_;

  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<Offer> unmatched_offers_;
  std::list<Transfer> unmatched_receives_;
  std::vector<Completion> completions_;
  std::unordered_set<uint64_t> uncollected_;
};

}  // namespace nbdist
