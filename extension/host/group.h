// One member's end of a group.
#pragma once

#include "host/collectives.h"
#include "host/point_to_point.h"

namespace nbdist {

class Group {
 public:
  // `transfer_stream` is where sends and receives are copied, if the memory is a GPU's.
  Group(ControlBlock control, std::shared_ptr<Memory> memory, Stream transfer_stream);

  // One thread at a time. Any failure but CallsDiffer and NotYet leaves the members out of step,
  // and aborts.
  void run(const Call& call, Stream stream, WaitOptions options, Attempt attempt = Attempt::whole);

  void post(const Transfer& transfer);
  std::vector<Completion> collect(std::optional<uint64_t> awaited, WaitOptions options);
  std::vector<Completion> poll(uint64_t awaited);
  // One from start to end. Any failure aborts, since only that takes its memory back.
  Completion transfer(const Transfer& transfer, WaitOptions options);

  // Ends this member's waits, now and later, and gives back its transfers' memory. The others are
  // not told.
  void abort();

  bool in_forked_child() const { return control_.in_forked_child(); }

 private:
  const ControlBlock control_;
  const std::shared_ptr<Memory> memory_;
  PointToPoint point_to_point_;
  AbortFlag aborted_;
  uint64_t rounds_ = 0;
};

}  // namespace nbdist
