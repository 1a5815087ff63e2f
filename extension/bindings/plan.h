// Runs a call that Python has checked and planned: see nbdist/group/plans.py.
#pragma once

#include "bindings/handle.h"
#include "bindings/ledger.h"

namespace nbdist {

// The tensors of one run, as places among its arguments.
struct Places {
  SmallVector<size_t, 4> inputs, outputs;
};

struct Tensors {
  const Places& places;
  PyObject* const* objects;
  const Span* spans;

  nb::list list(const SmallVector<size_t, 4>& which) const;
  Spans memory(const SmallVector<size_t, 4>& which) const;
};

class Plan {
 public:
  explicit Plan(nb::handle plan);

  bool blocking() const { return blocking_; }

  // What the slow path would give. Or nothing, and no trace, if the call must take that path.
  nb::object run(LedgerWriter& ledger, const Tensors& tensors) const;

 private:
  class Run;

  nb::object run_here(LedgerWriter& ledger, nb::handle record, const Tensors& tensors) const;

  const nb::object plan_, pattern_, log_, chains_, backlog_, is_busy_, turn_, operation_, done_;
  const bool blocking_, is_large_;
};

}  // namespace nbdist
