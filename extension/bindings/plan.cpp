#include "bindings/plan.h"

namespace nbdist {
namespace {

nb::handle launch_name() {
  static const nb::handle name = PyUnicode_InternFromString("launch");
  return name;
}

bool overlap(Span one, Span other) {
  return one.data < other.data + other.bytes && other.data < one.data + one.bytes;
}

}  // namespace

nb::list Tensors::list(const SmallVector<size_t, 4>& which) const {
  nb::list tensors;
  for (const size_t place : which) tensors.append(nb::handle(objects[place]));
  return tensors;
}

Spans Tensors::memory(const SmallVector<size_t, 4>& which) const {
  Spans memory;
  for (const size_t place : which) memory.push_back(spans[place]);
  return memory;
}

// One call through the extension. It keeps the GIL while its peers are in step, so no other thread
// can see it under way. Before it gives up the GIL, it enters the ledger as open and takes the
// transport's turn.
class Plan::Run final : public Caller {
 public:
  Run(const Plan& plan, LedgerWriter& ledger, nb::handle record)
      : plan_(plan), ledger_(ledger), record_(record), start_(Clock::now()) {}

  ~Run() {
    take_gil();
    if (!has_turn_) return;
    Py_XDECREF(PyObject_CallMethodObjArgs(plan_.turn_.ptr(), release_name(), nullptr));
  }

  void before_yielding() override {
    if (thread_) return;
    open();
    thread_ = PyEval_SaveThread();
  }

  void on_tick() override {
    take_gil();
    plan_.plan_.attr("run_signal_handlers")();
    before_yielding();
  }

  void open() {
    take_gil();
    if (std::exchange(is_open_, true)) return;
    ledger_.count(record_, start_, plan_.blocking_);
    ledger_.open(record_);
    if (plan_.turn_.is_none()) return;
    plan_.turn_.attr("acquire")();
    has_turn_ = true;
  }

  void close() {
    take_gil();
    if (!is_open_) ledger_.count(record_, start_, plan_.blocking_);
    ledger_.close(record_, Clock::now(), plan_.blocking_, is_open_);
  }

 private:
  static PyObject* release_name() {
    static PyObject* const name = PyUnicode_InternFromString("release");
    return name;
  }

  void take_gil() {
    if (thread_) PyEval_RestoreThread(std::exchange(thread_, nullptr));
  }

  const Plan& plan_;
  LedgerWriter& ledger_;
  const nb::handle record_;
  const Clock::time_point start_;
  PyThreadState* thread_ = nullptr;
  bool is_open_ = false, has_turn_ = false;
};

Plan::Plan(nb::handle plan)
    : plan_(nb::borrow(plan)),
      pattern_(plan.attr("pattern")),
      log_(pattern_.attr("log")),
      chains_(plan.attr("chains")),
      backlog_(plan.attr("route").attr("backlog")),
      is_busy_(plan.attr("route").attr("is_busy")),
      turn_(plan.attr("route").attr("turn")),
      operation_(plan.attr("route").attr("operation")),
      done_(plan.attr("done")),
      blocking_(nb::cast<bool>(plan.attr("blocking"))),
      is_large_(nb::cast<bool>(plan.attr("is_large"))) {
  if (!operation_.is_none() && !nb::isinstance<Operation>(operation_)) throw nb::cast_error();
}

nb::object Plan::run(LedgerWriter& ledger, const Tensors& tensors) const {
  const nb::object record = ledger.draft(pattern_);
  if (!is_busy_.is_none() && is_busy_().ptr() != Py_False) return {};
  // From here until the call is counted no other thread runs, so whoever adds a guard and then
  // reads the counts misses no call.
  const bool has_callbacks =
      PyDict_Size(chains_.ptr()) && PyDict_Contains(chains_.ptr(), log_.ptr());
  if (ledger.objects_to(log_) || has_callbacks || nb::len(backlog_)) return {};
  if (!operation_.is_none()) return run_here(ledger, record, tensors);
  ledger.count(record, Clock::now(), blocking_);
  ledger.open(record);
  return plan_.attr(launch_name())(record, tensors.list(tensors.places.inputs),
                                   tensors.list(tensors.places.outputs));
}

nb::object Plan::run_here(LedgerWriter& ledger, nb::handle record, const Tensors& tensors) const {
  const Operation& operation = *nb::inst_ptr<Operation>(operation_);
  const Places& places = tensors.places;
  const Spans inputs = tensors.memory(places.inputs), outputs = tensors.memory(places.outputs);
  if (!operation.sends.empty() && overlap(inputs[0], outputs[0])) return {};
  const auto call_back = [&](nb::handle name) {
    return plan_.attr(name)(record, tensors.list(places.inputs), tensors.list(places.outputs));
  };
  nb::object error;
  {
    Run run(*this, ledger, record);
    try {
      const std::shared_ptr<Group> group = operation.group();
      const WaitOptions options{operation.timeout, &run};
      if (is_large_) run.before_yielding();
      if (turn_.is_none()) {  // Transfers take no turns.
        const bool sends = outputs.empty();
        const Span span = sends ? inputs[0] : outputs[0];
        const Transfer transfer{0, sends, operation.root, operation.tag, operation.digest, span};
        if (group->transfer(transfer, options).refused) throw CallsDiffer(operation.root);
      } else {
        const Attempt attempt = blocking_ ? Attempt::whole : Attempt::unless_late;
        group->run(operation.on(inputs, outputs), 0, options, attempt);
      }
      run.close();
    } catch (const NotYet&) {
      run.open();
      return call_back(launch_name());
    } catch (const nb::python_error& raised) {
      run.open();
      error = nb::borrow(raised.value());
    } catch (const std::exception&) {
      run.open();
      error = python_error_for(std::current_exception());
    }
  }
  if (error) return plan_.attr("fail")(record, error, tensors.list(places.outputs));
  static const nb::handle completed = PyUnicode_InternFromString("completed");
  return blocking_ ? done_ : call_back(completed);
}

}  // namespace nbdist
