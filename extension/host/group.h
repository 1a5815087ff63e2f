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

  // These are PointToPoint's. They abort if a transfer cannot go on, but not if a wait gives up.
  void post(const Transfer& transfer, Outcome& outcome);
  void poll();
  bool await_briefly(const Outcome& outcome, int peer);
  void await(const Outcome& outcome, int peer, WaitOptions options);
  void watch(Outcome& outcome, uint64_t number) { point_to_point_.watch(outcome, number); }
  std::vector<uint64_t> serve();
  // One from start to end. Any failure aborts, since only that takes its memory back.
  void transfer(const Transfer& transfer, Outcome& outcome, WaitOptions options);

  // Ends this member's waits, now and later, and gives back its transfers' memory. The others are
  // not told.
  void abort();
  // Throws Aborted if it has been, once the transfers' memory is given back.
  void throw_if_aborted();

  bool in_forked_child() const { return control_.in_forked_child(); }

 private:
  template <class Action>
  auto moving(WaitOptions options, Action action);

  const ControlBlock control_;
  const std::shared_ptr<Memory> memory_;
  PointToPoint point_to_point_;
  AbortFlag aborted_;
  uint64_t rounds_ = 0;
};

}  // namespace nbdist
