// One member's end of a group.
#pragma once

#include "host/collectives.h"
#include "host/mailbox.h"

namespace nbdist {

class Group {
 public:
  // `mail_stream` is where sends and receives are copied, if the memory is a GPU's.
  Group(Board board, std::shared_ptr<Memory> memory, Stream mail_stream);

  // One thread at a time. Any failure but CallsDiffer leaves the members out of step, and aborts.
  void run(const Call& call, Stream stream, Patience patience);

  void post(const Letter& letter);
  std::vector<Receipt> collect(std::optional<uint64_t> awaited, Patience patience);

  // Ends this member's waits, now and later, and gives back its letters' memory. The others are not
  // told.
  void abort();

  bool in_forked_child() const { return board_.in_forked_child(); }

 private:
  const Board board_;
  const std::shared_ptr<Memory> memory_;
  Mailbox mailbox_;
  AbortFlag aborted_;
};

}  // namespace nbdist
