#include "bindings/plan.h"

#include "bindings/posted.h"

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
  for (const size_t place : which) tensors.append(nb::handle(arguments.tensors[place]));
  return tensors;
}

Spans Tensors::memory(const SmallVector<size_t, 4>& which) const {
  Spans memory;
  for (const size_t place : which) memory.push_back(arguments.spans[place]);
  return memory;
}

bool Tensors::is_output(const Staged& staged) const {
  return std::count(places.outputs.begin(), places.outputs.end(), staged.place);
}

bool Tensors::stage() const {
  for (const Staged& each : arguments.staged) {
    if (is_output(each) && each.tensor.is_expanded()) return false;
    each.tensor.copy_to(each.room.get());  // An output too, which this rank may leave as it is.
  }
  return true;
}

void Tensors::write_back() const {
  for (const Staged& each : arguments.staged) {
    if (is_output(each)) each.tensor.copy_from(each.room.get());
  }
}

TransferWorks::TransferWorks(nb::handle work_type, nb::handle pending_type)
    : type_(nb::borrow(work_type)),
      copy_pending_(pending_type),
      posted_(pending_type, "posted"),
      issuer_(work_type, "_issuer"),
      record_(work_type, "record"),
      call_(work_type, "call"),
      pending_(work_type, "pending"),
      results_(work_type, "_results") {}

nb::object TransferWorks::pending(nb::handle pattern, nb::handle posted) const {
  nb::object made = copy_pending_(pattern);
  posted_.set(made, posted);
  return made;
}

nb::object TransferWorks::work(nb::handle issuer, nb::handle record, nb::handle call,
                               nb::handle pending, nb::handle results) const {
  nb::object made = type_();
  issuer_.set(made, issuer);
  record_.set(made, record);
  call_.set(made, call);
  pending_.set(made, pending);
  results_.set(made, results);
  return made;
}

bool TransferWorks::finish(LedgerWriter& ledger, nb::handle work) const {
  if (!work.type().is(type_) || !pending_(work)) return false;
  const Posted& posted = *nb::inst_ptr<Posted>(posted_(pending_(work)));
  const Clock::time_point began = Clock::now();
  return posted.succeeds_in_a_moment() &&
         ledger.close_awaited(record_(work), began, posted.outcome().time);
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
    ledger_.count(record_, start_, plan_.blocking_, plan_.is_collective_);
    ledger_.open(record_);
    if (plan_.turn_.is_none()) return;
    plan_.turn_.attr("acquire")();
    has_turn_ = true;
  }

  void close() {
    take_gil();
    if (!is_open_) ledger_.count(record_, start_, plan_.blocking_, plan_.is_collective_);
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
      dispatcher_(plan.attr("dispatcher")),
      call_(plan.attr("call")),
      pending_(plan.attr("route").attr("pending")),
      blocking_(nb::cast<bool>(plan.attr("blocking"))),
      is_large_(nb::cast<bool>(plan.attr("is_large"))),
      is_collective_(nb::cast<bool>(plan.attr("is_collective"))) {
  if (!operation_.is_none() && !nb::isinstance<Operation>(operation_)) throw nb::cast_error();
}

nb::object Plan::run(LedgerWriter& ledger, const TransferWorks& works,
                     const Tensors& tensors) const {
  const bool ends_here = blocking_ && !operation_.is_none();
  if (!tensors.arguments.staged.empty() && !(ends_here && tensors.stage())) return {};
  const nb::object record = ledger.draft(pattern_);
  if (!is_busy_.is_none() && is_busy_().ptr() != Py_False) return {};
  // From here until the call is counted no other thread runs, so whoever adds a guard and then
  // reads the counts misses no call.
  const bool has_callbacks =
      PyDict_Size(chains_.ptr()) && PyDict_Contains(chains_.ptr(), log_.ptr());
  if (ledger.objects_to(log_) || has_callbacks || nb::len(backlog_)) return {};
  if (!pending_.is_none()) return post(ledger, works, record, tensors);
  if (!operation_.is_none()) return run_here(ledger, record, tensors);
  ledger.count(record, Clock::now(), blocking_, is_collective_);
  ledger.open(record);
  return plan_.attr(launch_name())(record, tensors.list(tensors.places.inputs),
                                   tensors.list(tensors.places.outputs));
}

nb::object Plan::post(LedgerWriter& ledger, const TransferWorks& works, nb::handle record,
                      const Tensors& tensors) const {
  const Places& places = tensors.places;
  const auto& only = places.outputs.empty() ? places.inputs : places.outputs;
  ledger.count(record, Clock::now(), false, false);
  ledger.open(record);
  const nb::object held = nb::inst_alloc(nb::type<Posted>());
  try {
    const Posted* posted = new (nb::inst_ptr<Posted>(held))
        Posted(*nb::inst_ptr<Operation>(operation_), tensors.arguments.tensors[only[0]],
               tensors.arguments.spans[only[0]]);
    nb::inst_mark_ready(held);
    posted->poll();
  } catch (const Aborted&) {
    return plan_.attr("fail")(record, python_error_for(std::current_exception()), nb::list());
  }
  const nb::object pending = works.pending(pending_, held);
  ledger.hand_over(record, pending);
  return works.work(dispatcher_, record, call_, pending, tensors.list(only));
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
      if (!is_collective_) {
        Outcome outcome;
        group->transfer(operation.on(outputs.empty() ? inputs[0] : outputs[0]), outcome, options);
        if (outcome.refused) throw CallsDiffer(operation.root);
      } else {
        const Attempt attempt = blocking_ ? Attempt::whole : Attempt::unless_late;
        group->run(operation.on(inputs, outputs), 0, options, attempt);
      }
      tensors.write_back();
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
