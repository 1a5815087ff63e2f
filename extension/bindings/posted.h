// A send or receive that has been posted, as Python holds it.
#pragma once

#include "bindings/handle.h"

namespace nbdist {

// Its tensor lives until it has ended, even if this does not. Use it only with the GIL.
class Posted {
 public:
  Posted(const Operation& operation, nb::handle tensor, Span span)
      : handle_(operation.handle), peer_(operation.root), loan_(new Loan{nb::borrow(tensor)}) {
    group()->post(operation.on(span), loan_->outcome);
  }
  Posted(const Posted&) = delete;
  ~Posted() {
    if (!outcome().has_ended()) handle().keep(std::move(loan_));
  }

  const Outcome& outcome() const { return loan_->outcome; }

  // Moves it a step. Whether it has ended, or been aborted.
  bool poll() const {
    try {
      if (!outcome().has_ended()) group()->poll();
    } catch (const std::runtime_error&) {
      return true;
    }
    return outcome().has_ended();
  }

  bool succeeds_in_a_moment() const {
    try {
      return group()->await_briefly(outcome(), peer_) && !outcome().refused;
    } catch (const std::runtime_error&) {
      return false;
    }
  }

  // Returns once it has ended or been aborted. It gives up the GIL.
  void await(WaitOptions options) const {
    try {
      const std::shared_ptr<Group> held = group();
      const nb::gil_scoped_release released;
      held->await(outcome(), peer_, options);
    } catch (const Aborted&) {
    }
  }

  bool is_over() const { return outcome().has_ended() || !error().is_none(); }
  void watch(uint64_t number) {
    try {
      group()->watch(loan_->outcome, number);
    } catch (const Aborted&) {  // Whoever closed the group concludes its transfers.
    }
  }

  // Its Python exception so far, or None.
  nb::object error() const {
    try {
      if (!outcome().has_ended()) group()->throw_if_aborted();
    } catch (const Aborted&) {
      if (!outcome().has_ended()) return python_error_for(std::current_exception());
    }
    if (!outcome().has_ended() || !outcome().refused) return nb::none();
    return python_error_for(std::make_exception_ptr(CallsDiffer(outcome().peer)));
  }

  // Shows the collector its tensor, but only once that may be freed.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    const Posted& posted = *nb::inst_ptr<Posted>(self);
    if (posted.outcome().has_ended() || posted.handle().is_closed()) {
      Py_VISIT(posted.loan_->tensor.ptr());
    }
    return 0;
  }

 private:
  Handle& handle() const { return *nb::inst_ptr<Handle>(handle_); }
  std::shared_ptr<Group> group() const { return handle().held(); }

  const nb::object handle_;
  const int peer_;
  std::unique_ptr<Loan> loan_;
};

}  // namespace nbdist
