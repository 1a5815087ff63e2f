#pragma once

#include <cstdint>

namespace nbdist {

// The start time tells a process from a later one that was given its id.
struct Process {
  int64_t id;
  uint64_t started;

  static Process self();
  bool has_ended() const;
};

// Notices when the object that holds it has been inherited by a forked child.
class ForkGuard {
 public:
  ForkGuard();
  bool in_child() const;

 private:
  unsigned forks_;
};

}  // namespace nbdist
