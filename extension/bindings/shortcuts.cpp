// nbdist/group/shortcuts.py says what these are for. The GIL guards everything here.
#include "bindings/shortcuts.h"

#include <nanobind/stl/string.h>

#include <unordered_map>

#include "bindings/arguments.h"
#include "bindings/plan.h"

using namespace nb::literals;

namespace nbdist {
namespace {

constexpr size_t kMostEntries = 2048;

// What one function does with one key.
struct Entry {
  std::shared_ptr<const Plan> plan;  // None if such calls take the slow path.
  Places places;
  // The function's value: this constant, or that tensor, or else the plan's own.
  nb::object constant;
  std::optional<size_t> tensor;
  std::vector<nb::object> identities;
};

// What ran inside a wrapper that has yet to be learnt.
struct Observation {
  std::shared_ptr<const Plan> plan;
  nb::object inputs, outputs, result;
};

thread_local Observation* observation = nullptr;

bool says_yes(nb::handle question) {
  const nb::object answer = nb::steal(PyObject_CallNoArgs(question.ptr()));
  if (!answer) throw nb::python_error();
  return answer.ptr() != Py_False && PyObject_IsTrue(answer.ptr());
}

// The plans of one world. `start` in shortcuts.py describes the context.
struct Cache {
  explicit Cache(const nb::kwargs& context)
      : owner(context["owner"]),
        coalescing(context["coalescing"]),
        registry(context["registry"]),
        get_label(context["label"].attr("get")),
        is_autograds(context["is_autograds"]),
        vetoes(nb::cast<nb::tuple>(context["vetoes"])),
        types(context["tensor"], context["parameter"], nb::cast<nb::tuple>(context["constants"])),
        ledger(owner.attr("ledger"), context["log"], context["record"], context["is_users"],
               context["find_backward_call"]),
        works(context["transfer_work"], context["transfer"]),
        thread(nb::cast<unsigned long>(context["thread"])) {}

  bool is_open() const {
    if (PyDict_Size(coalescing.ptr())) return false;
    if (PyThread_get_thread_ident() != thread && !says_yes(is_autograds)) return false;
    for (const nb::handle veto : vetoes) {
      if (says_yes(veto)) return false;
    }
    return nb::getattr(owner, tracer).is_none();
  }

  void clear() {
    ++clearings;
    std::exchange(entries, {});  // Freeing an entry may run any code.
  }

  const nb::object owner, coalescing, registry, get_label, is_autograds;
  const nb::handle tracer = PyUnicode_InternFromString("tracer");
  const nb::handle default_group = PyUnicode_InternFromString("_default_pg");
  const nb::tuple vetoes;
  const Types types;
  LedgerWriter ledger;
  const TransferWorks works;
  const unsigned long thread;
  std::unordered_map<Key, std::shared_ptr<const Entry>, KeyHash> entries;
  uint64_t clearings = 0, hits = 0;
};

// Never freed, since Python may have ended by then.
std::shared_ptr<Cache>& current = *new std::shared_ptr<Cache>;

struct Shortcut {
  nb::object function, planner;
  std::string name;
  PyMethodDef definition;
};

// One call of a shortcut.
class Invocation {
 public:
  Invocation(Cache& cache, const Shortcut& shortcut, PyObject* const* values, size_t count,
             PyObject* names)
      : cache_(cache), shortcut_(shortcut), values_(values), count_(count), names_(names) {}

  nb::object run() {
    if (!cache_.is_open() || !read_arguments()) return call(shortcut_.function);
    const auto found = cache_.entries.find(arguments_.key);
    const bool known = found != cache_.entries.end();
    if (!known && shortcut_.planner.is_none()) return learn();
    const std::shared_ptr<const Entry> entry = known ? found->second : plan();
    if (!entry->plan) return call(shortcut_.function);
    // torch's `send` calls its `isend`, and must be seen to run the blocking plan beneath that.
    if (observation && shortcut_.planner.is_none() && !entry->plan->blocking()) {
      return call(shortcut_.function);
    }
    const Tensors tensors{entry->places, arguments_};
    nb::object result = entry->plan->run(cache_.ledger, cache_.works, tensors);
    if (!result) return call(shortcut_.function);
    ++cache_.hits;
    if (observation) {
      *observation = {entry->plan, tensors.list(entry->places.inputs),
                      tensors.list(entry->places.outputs), result};
    }
    if (entry->tensor) return nb::borrow(arguments_.tensors[*entry->tensor]);
    return entry->constant ? entry->constant : result;
  }

 private:
  nb::object call(nb::handle function) const {
    PyObject* result = PyObject_Vectorcall(function.ptr(), values_, count_, names_);
    if (!result) throw nb::python_error();
    return nb::steal(result);
  }

  bool read_arguments() {
    arguments_.add_identity(cache_.get_label().ptr());
    arguments_.add_identity(nb::getattr(cache_.registry, cache_.default_group).ptr());
    arguments_.key.push_back(reinterpret_cast<uintptr_t>(&shortcut_));
    const size_t named = names_ ? PyTuple_Size(names_) : 0;
    arguments_.key.push_back(named);
    for (size_t i = 0; i < named; ++i) arguments_.add_identity(PyTuple_GetItem(names_, i));
    return std::all_of(values_, values_ + count_ + named,
                       [&](PyObject* value) { return arguments_.add(value); });
  }

  std::shared_ptr<const Entry> plan() {
    const uint64_t clearings = cache_.clearings;
    Entry entry;
    if (const nb::object made = call(shortcut_.planner); !made.is_none()) {
      if (locate(made[1], made[2], entry.places)) entry.plan = std::make_shared<Plan>(made[0]);
    }
    return remember(std::move(entry), clearings);
  }

  // A wrapper has a plan if all that it did was to run one on its own tensors.
  nb::object learn() {
    const uint64_t clearings = cache_.clearings, calls = cache_.ledger.calls();
    Observation seen;
    Observation* const outer = std::exchange(observation, &seen);
    const nb::object result =
        nb::steal(PyObject_Vectorcall(shortcut_.function.ptr(), values_, count_, names_));
    observation = outer;
    if (!result) throw nb::python_error();
    if (outer) *outer = seen;
    Entry entry{seen.plan, {}, {}, place_of(result), {}};
    const bool alone = seen.plan && cache_.ledger.calls() == calls + 1;
    if (!alone || !locate(seen.inputs, seen.outputs, entry.places)) return result;
    if (result.is_none() || PyLong_CheckExact(result.ptr())) entry.constant = result;
    if (seen.plan->blocking() ? entry.constant || entry.tensor : result.is(seen.result)) {
      remember(std::move(entry), clearings);
    }
    return result;
  }

  std::optional<size_t> place_of(nb::handle tensor) const {
    for (size_t place = 0; place < arguments_.tensors.size(); ++place) {
      if (tensor.is(arguments_.tensors[place])) return place;
    }
    return std::nullopt;
  }

  bool locate(nb::handle inputs, nb::handle outputs, Places& places) const {
    for (auto [tensors, found] : {std::pair{inputs, &places.inputs}, {outputs, &places.outputs}}) {
      for (const nb::handle tensor : tensors) {
        const std::optional<size_t> place = place_of(tensor);
        if (!place) return false;
        found->push_back(*place);
      }
    }
    return true;
  }

  std::shared_ptr<const Entry> remember(Entry entry, uint64_t clearings) {
    for (PyObject* object : arguments_.identities) entry.identities.push_back(nb::borrow(object));
    const auto shared = std::make_shared<const Entry>(std::move(entry));
    if (clearings != cache_.clearings) return shared;  // It was made for what has since changed.
    if (cache_.entries.size() >= kMostEntries) std::exchange(cache_.entries, {});
    cache_.entries.emplace(arguments_.key, shared);
    return shared;
  }

  Cache& cache_;
  const Shortcut& shortcut_;
  PyObject* const* const values_;
  const size_t count_;
  PyObject* const names_;
  Arguments arguments_{cache_.types};
};

// Not bound through nanobind, which would make a tuple and a dict of the arguments.
PyObject* invoke(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  const Shortcut& shortcut = *nb::inst_ptr<Shortcut>(self);
  const std::shared_ptr<Cache> cache = current;
  if (!cache) return PyObject_Vectorcall(shortcut.function.ptr(), values, count, names);
  try {
    return Invocation(*cache, shortcut, values, count, names).run().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

nb::object make_shortcut(nb::object function, nb::object planner) {
  // Never freed: its address is in keys, and Python reads its definition to the very end.
  auto* shortcut =
      new Shortcut{function, planner, nb::cast<std::string>(function.attr("__name__"))};
  shortcut->definition = {shortcut->name.c_str(), reinterpret_cast<PyCFunction>(invoke),
                          METH_FASTCALL | METH_KEYWORDS, nullptr};
  const nb::object self = nb::cast(shortcut, nb::rv_policy::reference);
  return nb::steal(PyCFunction_New(&shortcut->definition, self.ptr()));
}

}  // namespace

void bind_shortcuts(nb::module_& module) {
  nb::class_<Shortcut>(module, "Shortcut");
  module.def("shortcut", make_shortcut, "function"_a, "planner"_a = nb::none());
  module.def("start_plans", [](nb::kwargs context) { current = std::make_shared<Cache>(context); });
  module.def("finish_transfer", [](nb::handle work) {
    const std::shared_ptr<Cache> cache = current;
    return cache && PyThread_get_thread_ident() == cache->thread &&
           cache->works.finish(cache->ledger, work);
  });
  module.def("forget_plans", [] {
    if (const std::shared_ptr<Cache> cache = current) cache->clear();
  });
  module.def("count_plans", [] {
    return nb::make_tuple(current ? current->entries.size() : 0, current ? current->hits : 0);
  });
}

}  // namespace nbdist
