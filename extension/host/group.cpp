#include "host/group.h"

namespace nbdist {

Group::Group(ControlBlock control, std::shared_ptr<Memory> memory, Stream transfer_stream)
    : control_(std::move(control)),
      memory_(std::move(memory)),
      point_to_point_(control_, *memory_, transfer_stream) {}

void Group::run(const Call& call, Stream stream, WaitOptions options, Attempt attempt) {
  Wait wait(aborted_, options);
  wait.throw_if_aborted();
  const std::unique_ptr<Device> device = memory_->device(stream);
  try {
    // The caller's kernels may take any time, so that wait can be aborted. Ours are short and
    // always finished, so that none can outlive the tensors it writes to.
    for (; !device->idle(); Wait::sleep_briefly()) wait.check();
    Rounds rounds(control_, *memory_, *device, wait, rounds_, call.digest, attempt);
    run_collective(rounds, call);
    device->finish();
  } catch (const CallsDiffer&) {
    throw;
  } catch (const NotYet&) {
    throw;
  } catch (...) {
    abort();
    throw;
  }
}

template <class Action>
auto Group::moving(WaitOptions options, Action action) {
  Wait wait(aborted_, options);
  try {
    return action(wait);
  } catch (const TimedOut&) {
    throw;
  } catch (const std::runtime_error&) {
    abort();  // Whoever hears of an abort may free every transfer.
    throw;
  }
}

void Group::throw_if_aborted() {
  moving({}, [](Wait& wait) { wait.throw_if_aborted(); });
}

void Group::post(const Transfer& transfer, Outcome& outcome) {
  throw_if_aborted();
  point_to_point_.post(transfer, outcome, false);
}

void Group::poll() {
  moving({}, [&](Wait& wait) { point_to_point_.poll(wait); });
}

bool Group::await_briefly(const Outcome& outcome, int peer) {
  return moving({}, [&](Wait& wait) { return point_to_point_.await_briefly(wait, outcome, peer); });
}

void Group::await(const Outcome& outcome, int peer, WaitOptions options) {
  moving(options, [&](Wait& wait) { point_to_point_.await(wait, outcome, peer); });
}

std::vector<uint64_t> Group::serve() {
  return moving({}, [&](Wait& wait) { return point_to_point_.serve(wait); });
}

void Group::transfer(const Transfer& transfer, Outcome& outcome, WaitOptions options) {
  try {
    throw_if_aborted();
    point_to_point_.post(transfer, outcome, true);
    await(outcome, transfer.peer, options);
  } catch (...) {
    abort();
    throw;
  }
}

void Group::abort() {
  aborted_.set();
  control_.round_event().notify();
  control_.member(control_.rank()).transfer_event.notify();
  control_.member(control_.rank()).bell.notify();
  point_to_point_.quiesce();
}

}  // namespace nbdist
