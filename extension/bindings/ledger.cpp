#include "bindings/ledger.h"

#include <structmember.h>

#include <cstring>

namespace nbdist {
namespace {

// As in ledger.py.
constexpr uint64_t kMask = UINT64_MAX >> 1, kMultiplier = 1'000'003;

nb::object checked(PyObject* made) {
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

uint64_t number(nb::handle integer) { return PyLong_AsUnsignedLongMask(integer.ptr()); }
nb::object integer(uint64_t number) { return checked(PyLong_FromLongLong(number)); }

nb::object seconds(Clock::time_point time) { return checked(PyFloat_FromDouble(seconds_of(time))); }

}  // namespace

Slot::Slot(nb::handle type, nb::handle name) {
  const nb::object member = type.attr(name);
  if (!Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type)) throw nb::type_error("That is not a slot.");
  const nb::object owner = member.attr("__objclass__");
  const nb::str own_name(member.attr("__name__"));
  const auto* each = static_cast<const PyMemberDef*>(
      PyType_GetSlot(reinterpret_cast<PyTypeObject*>(owner.ptr()), Py_tp_members));
  while (std::strcmp(each->name, own_name.c_str()) != 0) ++each;  // The descriptor came from one.
  offset_ = each->offset;
}

Copier::Copier(nb::handle type) {
  for (const nb::handle name : type.attr("__slots__")) slots_.emplace_back(type, name);
}

nb::object Copier::operator()(nb::handle pattern) const {
  nb::object copy = checked(PyType_GenericAlloc(Py_TYPE(pattern.ptr()), 0));
  for (const Slot& slot : slots_) slot.set(copy, slot(pattern));
  return copy;
}

LedgerWriter::LedgerWriter(nb::handle ledger, nb::handle log, nb::handle record,
                           nb::handle is_users, nb::handle find_backward_call)
    : ledger_(nb::borrow(ledger)),
      is_users_(nb::borrow(is_users)),
      find_backward_call_(nb::borrow(find_backward_call)),
      append_(nb::module_::import_("collections").attr("deque").attr("append")),
      calls_(ledger.type(), "calls"),
      progress_(ledger.type(), "progress"),
      bytes_moved_(ledger.type(), "bytes_moved"),
      open_(ledger.type(), "open"),
      history_(ledger.type(), "history"),
      guards_(ledger.type(), "guards"),
      polls_(ledger.type(), "polls"),
      sweep_at_(ledger.type(), "sweep_at"),
      issued_(log, "issued"),
      awaited_(log, "awaited"),
      log_digest_(log, "digest"),
      down_(log, "down"),
      batching_(log, "batching"),
      tail_(log, "tail"),
      sent_(log, "sent"),
      received_(log, "received"),
      log_(record, "log"),
      ticket_(record, "ticket"),
      seq_(record, "seq"),
      digest_(record, "digest"),
      nbytes_(record, "nbytes"),
      peer_(record, "peer"),
      writes_(record, "writes"),
      code_(record, "code"),
      line_(record, "line"),
      via_(record, "via"),
      start_(record, "start"),
      end_(record, "end"),
      waited_from_(record, "waited_from"),
      waited_until_(record, "waited_until"),
      awaited_ticket_(record, "awaited_ticket"),
      pending_(record, "pending"),
      copy_(record) {}

nb::object LedgerWriter::draft(nb::handle pattern) {
  nb::object record = copy_(pattern);
  nb::object via = nb::none(), held = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held && !held.is_none()) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (const Line& line = line_of(held, code); line.number) {
      code_.set(record, code);
      line_.set(record, line.number);
      via_.set(record, via);
      return record;
    }
    via = std::move(code);
    held = nb::getattr(held, f_back_);
  }
  find_backward_call_(record);
  return record;
}

const LedgerWriter::Line& LedgerWriter::line_of(nb::handle frame, nb::handle code) {
  const int instruction = static_cast<int>(number(nb::getattr(frame, f_lasti_)));
  Line& line = lines_[(reinterpret_cast<uintptr_t>(code.ptr()) + instruction) % lines_.size()];
  if (!line.code.is(code) || line.instruction != instruction) {
    const bool users = nb::cast<bool>(is_users_(code.attr("co_filename")));
    const int line_number = PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.ptr()));
    line = {nb::borrow(code), users ? nb::int_(line_number) : nb::object(), instruction};
  }
  return line;
}

void LedgerWriter::add(const Slot& slot, nb::handle object, uint64_t amount) const {
  slot.set(object, integer(number(slot(object)) + amount));
}

void LedgerWriter::count(nb::handle record, Clock::time_point start, bool blocking,
                         bool collective) {
  const nb::handle log = log_(record);
  add(calls_, ledger_, 1);
  add(bytes_moved_, ledger_, number(nbytes_(record)));
  add(progress_, ledger_, 1);
  ticket_.set(record, calls_(ledger_));
  start_.set(record, seconds(start));
  if (collective) {
    const uint64_t digest = number(log_digest_(log)) * kMultiplier + number(digest_(record));
    log_digest_.set(log, integer(digest & kMask));
    digest_.set(record, log_digest_(log));
    add(issued_, log, 1);
    seq_.set(record, issued_(log));
  }
  if (blocking) {
    awaited_ticket_.set(record, ticket_(record));
    waited_from_.set(record, start_(record));
    if (collective) awaited_.set(log, seq_(record));
  }
  // Last: an old record that these drop may free a tensor, which lets other threads run.
  const auto append = [&](nb::handle deque) {
    PyObject* arguments[] = {deque.ptr(), record.ptr()};
    checked(PyObject_Vectorcall(append_.ptr(), arguments, 2, nullptr));
  };
  if (collective) append(tail_(log));
  append(history_(ledger_));
}

void LedgerWriter::open(nb::handle record) {
  open_(ledger_)[ticket_(record)] = record;
  add(progress_, ledger_, 1);
}

void LedgerWriter::close(nb::handle record, Clock::time_point end, bool waited, bool was_open) {
  end_.set(record, seconds(end));
  if (waited) waited_until_.set(record, end_(record));
  if (!peer_(record).is_none()) tally(record);
  if (!was_open) return;
  if (PyDict_DelItem(open_(ledger_).ptr(), ticket_(record).ptr())) PyErr_Clear();
  add(progress_, ledger_, 1);
}

void LedgerWriter::hand_over(nb::handle record, nb::handle pending) {
  if (static_cast<uint64_t>(PyDict_Size(open_(ledger_).ptr())) > number(sweep_at_(ledger_))) {
    ledger_.attr("hand_over")(record, pending);
  } else {
    pending_.set(record, pending);
  }
}

bool LedgerWriter::close_awaited(nb::handle record, Clock::time_point waited_from,
                                 Clock::time_point end) {
  if (number(polls_(ledger_))) return false;
  const bool is_open = PyDict_GetItem(open_(ledger_).ptr(), ticket_(record).ptr()) == record.ptr();
  if (!is_open || peer_(record).is_none() || number(awaited_ticket_(record))) return false;
  awaited_ticket_.set(record, calls_(ledger_));
  waited_from_.set(record, seconds(waited_from));
  waited_until_.set(record, waited_from_(record));
  pending_.set(record, nb::none());
  close(record, end, end > waited_from, true);
  return true;
}

void LedgerWriter::tally(nb::handle record) {
  const nb::handle tallies = (writes_(record).ptr() == Py_True ? received_ : sent_)(log_(record));
  PyObject* before = PyDict_GetItem(tallies.ptr(), peer_(record).ptr());
  const auto earlier = [&](int index) {
    return before ? number(PyTuple_GetItem(before, index)) : 0;
  };
  const nb::object count = integer(earlier(0) + 1);
  const nb::object digest = integer((earlier(1) + number(digest_(record))) & kMask);
  const nb::object after =
      checked(PyTuple_Pack(4, count.ptr(), digest.ptr(), record.ptr(), count.ptr()));
  if (PyDict_SetItem(tallies.ptr(), peer_(record).ptr(), after.ptr())) throw nb::python_error();
}

}  // namespace nbdist
