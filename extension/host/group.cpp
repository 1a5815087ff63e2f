#include "host/group.h"

namespace nbdist {

Group::Group(Board board, std::shared_ptr<Memory> memory, Stream mail_stream)
    : board_(std::move(board)),
      memory_(std::move(memory)),
      mailbox_(board_, *memory_, mail_stream) {}

void Group::run(const Call& call, Stream stream, Patience patience) {
  Wait wait(aborted_, patience);
  wait.throw_if_aborted();
  const std::unique_ptr<Device> device = memory_->device(stream);
  try {
    // The caller's kernels may take any time, so that wait can be aborted. Ours are short and
    // always finished, so that none can outlive the tensors it writes to.
    for (; !device->idle(); Wait::nap()) wait.check();
    Rounds rounds(board_, *memory_, *device, wait, call.digest);
    run_collective(rounds, call);
    device->finish();
  } catch (const CallsDiffer&) {
    throw;
  } catch (...) {
    abort();
    throw;
  }
}

void Group::post(const Letter& letter) {
  try {
    aborted_.throw_if_set();
  } catch (const Aborted&) {
    mailbox_.quiesce();  // Whoever hears of an abort may free the earlier letters.
    throw;
  }
  mailbox_.post(letter);
}

std::vector<Receipt> Group::collect(std::optional<uint64_t> awaited, Patience patience) {
  Wait wait(aborted_, patience);
  try {
    return mailbox_.collect(wait, awaited);
  } catch (const Aborted&) {
    abort();
    throw;
  }
}

void Group::abort() {
  aborted_.set();
  board_.round_bell().ring();
  board_.member(board_.rank()).mail.ring();
  mailbox_.quiesce();
}

}  // namespace nbdist
