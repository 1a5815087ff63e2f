// Writes the ledger of nbdist/group/ledger.py, field for field as its own methods would.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <vector>

#include "host/waiting.h"

namespace nb = nanobind;

namespace nbdist {

// One of a class's `__slots__`, reached without looking up its name.
class Slot {
 public:
  Slot(nb::handle type, nb::handle name);
  Slot(nb::handle type, const char* name) : Slot(type, nb::str(name)) {}

  nb::handle operator()(nb::handle object) const { return place(object); }
  void set(nb::handle object, nb::handle value) const {
    Py_XDECREF(std::exchange(place(object), value.inc_ref().ptr()));
  }

 private:
  PyObject*& place(nb::handle object) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }

  Py_ssize_t offset_;
};

// Makes objects of a class that has nothing but `__slots__`, without running its Python.
class Copier {
 public:
  explicit Copier(nb::handle type);

  nb::object operator()(nb::handle pattern) const;

 private:
  std::vector<Slot> slots_;
};

// For the cell's own calls, with the GIL.
class LedgerWriter {
 public:
  LedgerWriter(nb::handle ledger, nb::handle log_type, nb::handle record_type, nb::handle is_users,
               nb::handle find_backward_call);

  // Whether a call must be shown to a guard, refused or held for a batch.
  bool objects_to(nb::handle log) const {
    return PyList_Size(guards_(ledger_).ptr()) || down_(log).ptr() != Py_False ||
           batching_(log).ptr() != Py_False;
  }
  uint64_t calls() const { return PyLong_AsUnsignedLongLong(calls_(ledger_).ptr()); }

  // A copy of `pattern`, with the user's line. It is not in the ledger yet. Other threads may run.
  nb::object draft(nb::handle pattern);
  // These three are Ledger.begin and Ledger.end. No other thread runs before the call is counted.
  void count(nb::handle record, Clock::time_point start, bool blocking, bool collective);
  void open(nb::handle record);
  void close(nb::handle record, Clock::time_point end, bool waited, bool was_open);
  // Ledger.hand_over, for a Pending with no queue.
  void hand_over(nb::handle record, nb::handle pending);
  // Ledger.awaits and Ledger.poll, for a transfer that has succeeded. False if it is left to them.
  bool close_awaited(nb::handle record, Clock::time_point waited_from, Clock::time_point end);

 private:
  struct Line {
    nb::object code, number;  // No number in a library.
    int instruction;
  };

  const Line& line_of(nb::handle frame, nb::handle code);
  void tally(nb::handle record);
  void add(const Slot& slot, nb::handle object, uint64_t amount) const;

  const nb::object ledger_, is_users_, find_backward_call_, append_;
  const nb::handle f_back_ = PyUnicode_InternFromString("f_back");
  const nb::handle f_lasti_ = PyUnicode_InternFromString("f_lasti");
  const Slot calls_, progress_, bytes_moved_, open_, history_, guards_, polls_, sweep_at_;
  const Slot issued_, awaited_, log_digest_, down_, batching_, tail_, sent_, received_;
  const Slot log_, ticket_, seq_, digest_, nbytes_, peer_, writes_, code_, line_, via_, start_,
      end_, waited_from_, waited_until_, awaited_ticket_, pending_;
  const Copier copy_;
  std::array<Line, 509> lines_;
};

}  // namespace nbdist
