// The Python module nbdist._native. nbdist/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "bindings/posted.h"
#include "bindings/shortcuts.h"
#include "cuda/gpu_device.h"
#include "cuda/gpu_memory.h"

using namespace nb::literals;

namespace nbdist {
namespace {

// Tensors are read through Python, so that one build serves every version of torch.
struct TensorNames {
  nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  nb::handle nbytes = PyUnicode_InternFromString("nbytes");
  nb::handle is_contiguous = PyUnicode_InternFromString("is_contiguous");
  nb::handle get_device = PyUnicode_InternFromString("get_device");
};

const TensorNames& names() {
  static const TensorNames interned;
  return interned;
}

Span span_of(nb::handle tensor) {
  const auto address = nb::cast<uintptr_t>(tensor.attr(names().data_ptr)());
  const auto bytes = nb::cast<size_t>(tensor.attr(names().nbytes));
  if (bytes && !address) {
    throw std::invalid_argument(
        "This tensor has no memory of its own. Pass a plain tensor, such as a DTensor's "
        "to_local().");
  }
  return {reinterpret_cast<Byte*>(address), bytes};
}

Spans spans_of(nb::handle tensors) {
  Spans spans;
  for (nb::handle tensor : tensors) spans.push_back(span_of(tensor));
  return spans;
}

void run_signal_handlers() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// A thread that has released the GIL.
struct : Caller {
  void on_tick() override {
    const nb::gil_scoped_acquire gil;
    run_signal_handlers();
  }
} python_thread;

void run(const Operation& operation, nb::handle inputs, nb::handle outputs, Stream stream,
         bool resumed) {
  const Spans spans = spans_of(inputs);
  const Call call = operation.on(spans, inputs.is(outputs) ? spans : spans_of(outputs));
  const std::shared_ptr<Group> group = operation.group();
  const nb::gil_scoped_release released;
  group->run(call, stream, {operation.timeout, &python_thread},
             resumed ? Attempt::resumed : Attempt::whole);
}

std::vector<uint64_t> serve(Handle& handle) {
  const std::shared_ptr<Group> group = handle.held();
  const nb::gil_scoped_release released;
  return group->serve();
}

Runtime& runtime_of(int gpu) {
  static std::map<int, std::shared_ptr<Runtime>> runtimes;  // Guarded by the GIL.
  if (!runtimes[gpu]) runtimes[gpu] = cuda_runtime(gpu);
  return *runtimes[gpu];
}

void copy_bucket(nb::handle tensors, nb::handle bucket, bool to_bucket, Stream stream,
                 Runtime* emulated) {
  const int gpu = nb::cast<int>(bucket.attr(names().get_device)());
  const auto checked_span = [&](nb::handle tensor) {
    if (!nb::cast<bool>(tensor.attr(names().is_contiguous)()) ||
        nb::cast<int>(tensor.attr(names().get_device)()) != gpu) {
      throw std::invalid_argument("Packing needs contiguous tensors, all on the bucket's device.");
    }
    return span_of(tensor);
  };
  const Span flat = checked_span(bucket);
  Spans spans;
  size_t total = 0;
  for (nb::handle tensor : tensors) {
    spans.push_back(checked_span(tensor));
    total += spans.back().bytes;
  }
  if (total > flat.bytes) {
    throw std::invalid_argument("The tensors take " + std::to_string(total) +
                                " bytes, but the bucket has " + std::to_string(flat.bytes) + ".");
  }
  std::unique_ptr<Device> device = std::make_unique<CpuDevice>();
  if (emulated || gpu >= 0)
    device = std::make_unique<GpuDevice>(emulated ? *emulated : runtime_of(gpu), stream);
  const nb::gil_scoped_release released;
  to_bucket ? device->pack(spans, flat.data) : device->unpack(flat.data, spans);
  if (emulated) device->finish();
}

void translate(const std::exception_ptr& thrown, void*) {
  const nb::object error = python_error_for(thrown);
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

void bind_arithmetic(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("int8", Dtype::int8)
      .value("int16", Dtype::int16)
      .value("int32", Dtype::int32)
      .value("int64", Dtype::int64)
      .value("uint8", Dtype::uint8)
      .value("uint16", Dtype::uint16)
      .value("uint32", Dtype::uint32)
      .value("uint64", Dtype::uint64);
  nb::enum_<Op>(module, "Op")
      .value("sum", Op::sum)
      .value("product", Op::product)
      .value("min", Op::min)
      .value("max", Op::max)
      .value("avg", Op::avg)
      .value("band", Op::band)
      .value("bor", Op::bor)
      .value("bxor", Op::bxor);
  nb::class_<Reduction>(module, "Reduction").def(nb::init<Dtype, Op>());
}

void bind_group(nb::module_& module) {
  nb::class_<SegmentLayout>(module, "SegmentLayout")
      .def(nb::init<int, size_t, bool, bool>(), "ranks"_a, "slot_bytes"_a, "on_gpu"_a,
           "oversubscribed"_a)
      .def("segment_bytes", &SegmentLayout::segment_bytes);
  nb::class_<ControlBlock>(module, "ControlBlock")
      .def_static("create",
                  [](SegmentLayout layout) {
                    return ControlBlock(std::make_shared<Segment>(layout.segment_bytes()), layout,
                                        0);
                  })
      .def_static("join",
                  [](const std::string& address, SegmentLayout layout, int rank) {
                    return ControlBlock(std::make_shared<Segment>(address), layout, rank);
                  })
      .def("address", [](const ControlBlock& control) { return control.segment().address(); })
      .def("stop_offering", [](const ControlBlock& control) { control.segment().stop_offering(); });
  nb::class_<Handle>(module, "Group")
      .def("__init__", [](Handle* self,
                          const ControlBlock& control) { new (self) Handle(control, nullptr, 0); })
      .def(nb::init<const ControlBlock&, std::shared_ptr<GpuMemory>, Stream>())
      .def("serve", serve)
      .def("abort", &Handle::abort)
      .def("close", &Handle::close);
  nb::class_<Operation>(module, "Operation")
      .def(
          "__init__",
          [](Operation* self, Handle& group, std::string name, uint64_t digest, int root,
             int64_t tag, std::vector<Reduction> reductions, std::vector<size_t> sends,
             std::vector<size_t> receives, std::optional<double> timeout) {
            new (self) Operation{nb::find(group), name,  digest,   root,   tag,
                                 reductions,      sends, receives, timeout};
          },
          "group"_a, "name"_a, "digest"_a, "root"_a, "tag"_a, "reductions"_a, "sends"_a,
          "receives"_a, "timeout"_a.none())
      .def("run", run, "inputs"_a, "outputs"_a, "stream"_a, "resumed"_a);
  static PyType_Slot collected[] = {{Py_tp_traverse, reinterpret_cast<void*>(Posted::traverse)},
                                    {}};
  nb::class_<Posted>(module, "Posted", nb::type_slots(collected))
      .def("__init__",
           [](Posted* self, const Operation& operation, nb::handle tensor) {
             new (self) Posted(operation, tensor, span_of(tensor));
           })
      .def("poll", &Posted::poll)
      .def(
          "wait",
          [](const Posted& posted, std::optional<double> timeout) {
            posted.await({timeout, &python_thread});
          },
          "timeout"_a.none())
      .def("is_over", &Posted::is_over)
      .def("watch", &Posted::watch)
      .def("error", &Posted::error)
      .def("peer", [](const Posted& posted) { return posted.outcome().peer; })
      .def("finished_at", [](const Posted& posted) { return seconds_of(posted.outcome().time); });
  module.def("run_signal_handlers", run_signal_handlers);
}

void bind_cuda(nb::module_& module) {
  nb::class_<Runtime>(module, "Runtime");
  module.def("built_with_cuda", built_with_cuda);
  module.def("cuda_runtime", cuda_runtime);
  module.def("emulated_runtime", emulated_runtime);
  module.def("cuda_problem", [](int gpu) -> std::string {
    try {
      runtime_of(gpu);
      return "";
    } catch (const std::runtime_error& error) {
      return error.what();
    }
  });
  nb::class_<GpuMemory>(module, "GpuMemory")
      .def_static("allocate",
                  [](const ControlBlock& control, std::shared_ptr<Runtime> runtime) {
                    return std::make_shared<GpuMemory>(control, std::move(runtime));
                  })
      .def("handle",
           [](const GpuMemory& memory) {
             const std::string handle = memory.handle();
             return nb::bytes(handle.data(), handle.size());
           })
      .def("connect", [](GpuMemory& memory, const std::vector<nb::bytes>& handles) {
        std::vector<std::string> copies;
        for (const nb::bytes& handle : handles) copies.emplace_back(handle.c_str(), handle.size());
        memory.connect(copies);
      });
}

void bind_packing(nb::module_& module) {
  module.def(
      "pack",
      [](nb::handle tensors, nb::handle bucket, Stream stream, Runtime* emulated) {
        copy_bucket(tensors, bucket, true, stream, emulated);
      },
      "tensors"_a, "bucket"_a, "stream"_a, "emulated"_a = nb::none());
  module.def(
      "unpack",
      [](nb::handle bucket, nb::handle tensors, Stream stream, Runtime* emulated) {
        copy_bucket(tensors, bucket, false, stream, emulated);
      },
      "bucket"_a, "tensors"_a, "stream"_a, "emulated"_a = nb::none());
}

}  // namespace

nb::object python_error_for(const std::exception_ptr& thrown) {
  const auto ours = [](const char* name) -> nb::object {
    return nb::module_::import_("nbdist.group.transports.base").attr(name);
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const CallsDiffer& error) {
    return ours("CallsDiffer")(error.peer);
  } catch (const Aborted& error) {
    return ours("Aborted")(error.what());
  } catch (const TimedOut& error) {
    return nb::handle(PyExc_TimeoutError)(error.what());
  }
}

}  // namespace nbdist

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A group lasts as long as its process.
  nb::register_exception_translator(nbdist::translate);
  nbdist::bind_arithmetic(module);
  nbdist::bind_cuda(module);
  nbdist::bind_group(module);
  nbdist::bind_packing(module);
  nbdist::bind_shortcuts(module);
}
