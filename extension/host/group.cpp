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

void Group::post(const Transfer& transfer) {
  try {
    aborted_.throw_if_set();
  } catch (const Aborted&) {
    point_to_point_.quiesce();  // Whoever hears of an abort may free the earlier transfers.
    throw;
  }
  point_to_point_.post(transfer);
}

std::vector<Completion> Group::collect(std::optional<uint64_t> awaited, WaitOptions options) {
  Wait wait(aborted_, options);
  try {
    return point_to_point_.collect(wait, awaited);
  } catch (const Aborted&) {
    abort();
    throw;
  }
}

std::vector<Completion> Group::poll(uint64_t awaited) {
  Wait wait(aborted_, {});
  try {
    return point_to_point_.poll(wait, awaited);
  } catch (const Aborted&) {
    abort();
    throw;
  }
}

Completion Group::transfer(const Transfer& transfer, WaitOptions options) {
  Wait wait(aborted_, options);
  std::optional<Completion> result;
  try {
    point_to_point_.complete(wait, transfer, result);
  } catch (...) {
    abort();
    throw;
  }
  return *result;
}

void Group::abort() {
  aborted_.set();
  control_.round_event().notify();
  control_.member(control_.rank()).transfer_event.notify();
  point_to_point_.quiesce();
}

}  // namespace nbdist
