// What the protocol asks of the memory that tensors live in.
#pragma once

#include <cstdint>
#include <vector>

#include "core/arithmetic.h"
#include "core/spans.h"

namespace nbdist {

using Sources = SmallVector<const Byte*, 8>;
using Stream = uintptr_t;

// Work is done in the order given, at some time before `finish` returns.
class Device {
 public:
  virtual ~Device() = default;

  // A hint: the call unpacks this much, into memory that it has not just read.
  virtual void expect_fresh_output(size_t) {}
  // How much to pack and then reduce at a time. Every member must give the same answer.
  virtual size_t reduction_step(size_t slot_bytes) const { return slot_bytes; }

  virtual void pack(const Spans& from, Byte* to) = 0;
  virtual void unpack(const Byte* from, const Spans& to) = 0;
  // Combines the sources in their order. `to` may be one of them.
  virtual void reduce(const Sources& from, Byte* to, size_t bytes, Reduction how) = 0;

  // Whether the work that the caller queued earlier is done. Never blocks.
  virtual bool idle() = 0;
  virtual void finish() = 0;
};

}  // namespace nbdist
