// Everything that a group's members tell each other, and where in their segment it lies.
#pragma once

#include <atomic>
#include <memory>

#include "host/segment.h"
#include "host/waiting.h"

namespace nbdist {

constexpr int kMostRanks = 256;
constexpr size_t kLine = 64;

// The same on every member.
struct SegmentLayout {
  int ranks;
  size_t slot_bytes;    // A member's buffer is two slots for collectives and one for sends.
  bool on_gpu;          // If so, the buffers are not in the segment.
  bool oversubscribed;  // More ranks than cores.

  size_t buffer_bytes() const { return 3 * slot_bytes; }
  size_t segment_bytes() const;
};

// Each has one writer, and a pair of cache lines to itself, since CPUs fetch them in pairs.
struct alignas(2 * kLine) Counter {
  uint64_t read() const { return value.load(std::memory_order_seq_cst); }
  void publish(uint64_t next) { value.store(next, std::memory_order_seq_cst); }

  std::atomic<uint64_t> value;
};

// What a member says in a round. The others need only its first cache line for the smallest calls.
struct alignas(2 * kLine) Header {
  std::atomic<uint64_t> rounds;  // How many it has entered. Written last.
  // The rest counts only in a call's first round.
  uint64_t digest;
  uint64_t longest;  // The most bytes that it sends to anyone.
  Byte data[104];    // In place of its slot, if all that it sends fits.
  struct {
    uint64_t sends, expects;
  } with[kMostRanks];  // All-to-all only.
};

struct MemberState {
  Process process;
  std::atomic<bool> reading;  // It may have the others' GPU buffers open.
  Counter core;               // Where it ran last.
  FutexEvent transfer_event;
  struct alignas(2 * kLine) {
    std::atomic<uint32_t> open, waiters;  // Its transfers, and its threads that wait for one.
    std::atomic<bool> rung;               // Any member may ask its server to move them.
  } transfers;
  FutexEvent bell;  // Where that server rests.
  Header headers[2];
};

struct Message {
  enum Kind : uint64_t { offer, accept, refuse } kind;
  uint64_t send;  // The sender's number for it.
  int64_t tag;
  uint64_t digest;
  uint64_t bytes;
  Byte data[80];  // An offer's, if it fits.
};

// One direction between two members: a ring of messages, and the counters of a ring of data chunks.
struct Pipe {
  static constexpr uint64_t kMessages = 16, kChunks = 2;

  Counter messages_read, chunks_written, chunks_read;
  struct alignas(2 * kLine) {
    std::atomic<uint64_t> written;  // How many messages, with this one. Written last.
    Message message;
  } slots[kMessages];
};

// One member's view of the shared state. Any thread may use it.
class ControlBlock {
 public:
  // Registers this process as `rank`. Nobody may wait on the block until every member has done so.
  ControlBlock(std::shared_ptr<Segment> segment, SegmentLayout layout, int rank);

  const SegmentLayout& layout() const { return layout_; }
  int rank() const { return rank_; }
  int size() const { return layout_.ranks; }
  Segment& segment() const { return *segment_; }
  bool in_forked_child() const { return segment_->in_forked_child(); }

  FutexEvent& round_event() const { return *reinterpret_cast<FutexEvent*>(segment_->data()); }
  MemberState& member(int rank) const { return members_[rank]; }
  Pipe& pipe(int from, int to) const { return pipes_[from * size() + to]; }
  std::vector<Byte*> host_buffers() const;

  // Tells the others where this member runs, and gives that core.
  uint64_t announce_core() const;
  // How to wait for `peer` from that core.
  Spin spin_for(int peer, uint64_t core) const;

 private:
  std::shared_ptr<Segment> segment_;
  SegmentLayout layout_;
  int rank_;
  MemberState* members_;
  Pipe* pipes_;
};

}  // namespace nbdist
