#include "host/control_block.h"

#include <sched.h>

namespace nbdist {
namespace {

constexpr size_t kPage = 4096;

static_assert(std::atomic<uint64_t>::is_always_lock_free, "Locks would be private to a process.");

size_t control_bytes(size_t ranks) {
  return round_up(sizeof(FutexEvent) + ranks * sizeof(MemberState) + ranks * ranks * sizeof(Pipe),
                  kPage);
}

}  // namespace

size_t SegmentLayout::segment_bytes() const {
  if (ranks < 1 || ranks > kMostRanks) {
    throw std::runtime_error("it takes 1 to " + std::to_string(kMostRanks) + " ranks, not " +
                             std::to_string(ranks));
  }
  if (slot_bytes % kLine || slot_bytes < ranks * Pipe::kChunks * kLine) {
    throw std::runtime_error("slots of " + std::to_string(slot_bytes) + " bytes do not suit " +
                             std::to_string(ranks) + " ranks");
  }
  return control_bytes(ranks) + (on_gpu ? 0 : ranks * buffer_bytes());
}

ControlBlock::ControlBlock(std::shared_ptr<Segment> segment, SegmentLayout layout, int rank)
    : segment_(std::move(segment)), layout_(layout), rank_(rank) {
  if (segment_->size() != layout.segment_bytes() || rank < 0 || rank >= layout.ranks) {
    throw std::runtime_error("the shared memory was made for another group");
  }
  members_ = reinterpret_cast<MemberState*>(segment_->data() + sizeof(FutexEvent));
  pipes_ = reinterpret_cast<Pipe*>(members_ + size());
  member(rank).process = Process::self();
}

std::vector<Byte*> ControlBlock::host_buffers() const {
  std::vector<Byte*> buffers;
  for (int rank = 0; rank < size(); ++rank) {
    buffers.push_back(segment_->data() + control_bytes(size()) + rank * layout_.buffer_bytes());
  }
  return buffers;
}

uint64_t ControlBlock::announce_core() const {
  const uint64_t core = sched_getcpu();
  if (member(rank_).core.read() != core) member(rank_).core.publish(core);
  return core;
}

Spin ControlBlock::spin_for(int peer, uint64_t core) const {
  if (layout_.oversubscribed) return Spin::yielding;
  // Spinning would keep a peer off the core we share, while a wake-up moves us to an idle one.
  return member(peer).core.read() == core ? Spin::none : Spin::busy;
}

}  // namespace nbdist
