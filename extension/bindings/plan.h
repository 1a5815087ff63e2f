// Runs a call that Python has checked and planned: see nbdist/group/plans.py.
#pragma once

#include "bindings/arguments.h"
#include "bindings/handle.h"
#include "bindings/ledger.h"

namespace nbdist {

// The tensors of one run, as places among its arguments.
struct Places {
  SmallVector<size_t, 4> inputs, outputs;
};

struct Tensors {
  const Places& places;
  const Arguments& arguments;

  nb::list list(const SmallVector<size_t, 4>& which) const;
  Spans memory(const SmallVector<size_t, 4>& which) const;
  // Fills the strided ones' room. False if one of them cannot be written.
  bool stage() const;
  void write_back() const;

 private:
  bool is_output(const Staged& staged) const;
};

// Makes the Pending and the Work of a posted transfer: see `TransferWork` in works.py.
class TransferWorks {
 public:
  TransferWorks(nb::handle work_type, nb::handle pending_type);

  nb::object pending(nb::handle pattern, nb::handle posted) const;
  nb::object work(nb::handle issuer, nb::handle record, nb::handle call, nb::handle pending,
                  nb::handle results) const;
  // The whole of a wait, if that takes only a moment. Otherwise it leaves no trace.
  bool finish(LedgerWriter& ledger, nb::handle work) const;

 private:
  const nb::object type_;
  const Copier copy_pending_;
  const Slot posted_, issuer_, record_, call_, pending_, results_;
};

class Plan {
 public:
  explicit Plan(nb::handle plan);

  bool blocking() const { return blocking_; }

  // What the slow path would give. Or nothing, and no trace, if the call must take that path.
  nb::object run(LedgerWriter& ledger, const TransferWorks& works, const Tensors& tensors) const;

 private:
  class Run;

  nb::object run_here(LedgerWriter& ledger, nb::handle record, const Tensors& tensors) const;
  nb::object post(LedgerWriter& ledger, const TransferWorks& works, nb::handle record,
                  const Tensors& tensors) const;

  const nb::object plan_, pattern_, log_, chains_, backlog_, is_busy_, turn_, operation_, done_,
      dispatcher_, call_, pending_;
  const bool blocking_, is_large_, is_collective_;
};

}  // namespace nbdist
