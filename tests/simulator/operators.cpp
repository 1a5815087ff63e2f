// Right numbers: each of torch's CUDA operators becomes its CPU kernel, launched on the stream.
// Allocation, views, and copies to and from the host stay torch's own.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <cstring>
#include <map>

#include "device.h"

namespace {

using at::Tensor;
using c10::IValue;
using Values = std::vector<IValue>;
using Convert = std::function<Tensor(const Tensor&)>;

const std::set<std::string> kLaunchNothing = {
    "aten::empty",     "aten::empty_strided", "aten::resize_",
    "aten::set_",      "aten::record_stream", "aten::_local_scalar_dense",
    "aten::is_set_to", "aten::is_pinned",     "aten::_efficientzerotensor"};
const std::set<std::string> kSparse = {"aten::_coalesce", "aten::add", "aten::index_select"};

IValue converted(const IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(converted(item, convert));
  return list;
}

Values converted(Values values, const Convert& convert) {
  for (IValue& value : values) value = converted(value, convert);
  return values;
}

std::vector<Tensor> tensors_in(const Values& values) {
  std::vector<Tensor> found;
  converted(values, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

size_t span(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

Tensor with_bits_of(const Tensor& original, Tensor tensor) {
  tensor._set_conj(original.is_conj());
  tensor._set_neg(original.is_neg());
  if (original.unsafeGetTensorImpl()->is_wrapped_number())
    tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

Tensor zeros_like(const Tensor& tensor) {
  Tensor zeros = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (zeros.numel()) memset(zeros.data_ptr(), 0, span(zeros));
  return with_bits_of(tensor, zeros);
}

// What a kernel sees. It owns nothing of the caller's, so freeing a tensor too soon shows.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return with_bits_of(tensor, zeros_like(tensor).copy_(tensor));
  if (!tensor.numel()) return zeros_like(tensor);
  char* data = simulator::on_host(tensor.data_ptr(), span(tensor), tensor.get_device());
  return with_bits_of(tensor,
                      at::from_blob(data, tensor.sizes(), tensor.strides(), tensor.scalar_type()));
}

// One call of an operator, with its devices and generators exchanged for the CPU's.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Values arguments) : op_(op), arguments_(arguments) {
    for (IValue& argument : arguments_) {
      if (argument.isDevice()) device_ = argument.toDevice(), argument = c10::Device(c10::kCPU);
    }
    const auto tensors = tensors_in(arguments_);
    for (const Tensor& tensor : tensors) device_ = tensor.is_cuda() ? tensor.device() : device_;
    for (const Tensor& tensor : tensors) {
      const bool may_stay = tensor.is_cpu() && (!tensor.dim() || is("index") || is("_foreach"));
      TORCH_CHECK(may_stay || tensor.device() == device_, op.schema().name(),
                  ": Expected all tensors to be on the same device, but found ", tensor.device(),
                  " and ", device_);
    }
    if (const auto index = op.schema().argumentIndexWithName("generator")) {
      const IValue& given = arguments_[*index];
      at::Generator generator =
          given.isNone() ? at::globalContext().defaultGenerator(device_) : given.toGenerator();
      const std::lock_guard lock(generator.mutex());
      generator.set_offset(generator.get_offset() + 4);
      seed_ = {*index, generator.current_seed() * 1000003 + generator.get_offset()};
    }
  }

  Values run() {
    const c10::cuda::CUDAGuard guard(device_);
    if (needs_values()) return through_host();
    Values stand_ins = converted(arguments_, [](const Tensor& tensor) {
      return tensor.is_cuda() ? zeros_like(tensor) : tensor;
    });
    Values results;
    try {
      results = on_cpu(op_, stand_ins, seed_);  // For the shapes, and for errors in the arguments.
    } catch (const c10::Error&) {
      return through_host();  // It may only have disliked the zeros.
    }
    results = adopt(stand_ins, results, false);
    simulator::Stream::of(c10::cuda::getCurrentCUDAStream())
        .launch([op = op_, seed = seed_, arguments = converted(arguments_, on_host),
                 outputs = tensors_in(converted(results, on_host))] {
          const c10::InferenceMode guard;
          at::internal::lazy_init_num_threads();  // Or MKL spins on every core, for this thread.
          const auto computed = tensors_in(on_cpu(op, arguments, seed));
          for (size_t i = 0; i < outputs.size(); ++i) {
            if (outputs[i].data_ptr() != computed[i].data_ptr()) outputs[i].copy_(computed[i]);
          }
        });
    return results;
  }

 private:
  using Seed = std::optional<std::pair<int, uint64_t>>;

  static Values on_cpu(const c10::OperatorHandle& op, Values stack, const Seed& seed) {
    if (seed) stack[seed->first] = at::detail::createCPUGenerator(seed->second);
    op.callBoxed(stack);
    return stack;
  }

  bool is(const char* part) const { return op_.schema().name().find(part) != std::string::npos; }

  // On hardware these wait for the stream too.
  bool needs_values() const {
    for (const Tensor& tensor : tensors_in(arguments_)) {
      if (tensor.is_sparse() || (is("::index") && tensor.scalar_type() == at::kBool)) return true;
    }
    return op_.hasTag(at::Tag::data_dependent_output) || is("_to_sparse") ||
           (op_.hasTag(at::Tag::dynamic_output_shape) && !is("::index"));
  }

  Values through_host() {
    const Values copies = converted(arguments_, [](const Tensor& tensor) { return tensor.cpu(); });
    return adopt(copies, on_cpu(op_, copies, seed_), true);
  }

  // Gives the results on the device, and resizes the arguments that the operator resized.
  Values adopt(const Values& stand_ins, const Values& results, bool with_values) {
    std::map<const void*, Tensor> written;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const auto* alias = op_.schema().arguments()[i].alias_info();
      if (!alias || !alias->isWrite()) continue;
      const auto real = tensors_in({arguments_[i]}), used = tensors_in({stand_ins[i]});
      for (size_t n = 0; n < real.size(); ++n) {
        if (!real[n].is_sparse() && real[n].sizes() != used[n].sizes())
          real[n].resize_(used[n].sizes());
        if (with_values) real[n].copy_(used[n]);
        written[used[n].unsafeGetTensorImpl()] = real[n];
      }
    }
    return converted(results, [&](const Tensor& result) {
      if (written.count(result.unsafeGetTensorImpl())) return written[result.unsafeGetTensorImpl()];
      if (with_values) return result.to(device_);
      return at::empty_strided(result.sizes(), result.strides(), result.options().device(device_));
    });
  }

  const c10::OperatorHandle op_;
  Values arguments_;
  c10::Device device_{c10::kCUDA, c10::cuda::current_device()};
  Seed seed_;
};

void launch_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto first = stack->end() - op.schema().arguments().size();
  if (op.schema().name() == "aten::copy_" &&
      first[0].toTensor().device() != first[1].toTensor().device()) {
    at::native::copy_(first[0].toTensor(), first[1].toTensor(), first[2].toBool());
    stack->erase(first + 1, stack->end());
  } else if (op.schema().name() ==
             "aten::native_dropout") {  // On the CPU it calls other operators.
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } else {
    const Values results = Call(op, Values(first, stack->end())).run();
    stack->insert(stack->erase(first, stack->end()), results.begin(), results.end());
  }
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

[[maybe_unused]] const bool replaced = [] {
  Silence silence;  // torch warns of kernels that are replaced.
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, 0);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten" || kLaunchNothing.count(name.name)) continue;
    const auto replace = [&](c10::DispatchKey key) {
      library.impl(
          c10::toString(name).c_str(),
          torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<launch_cpu_kernel>()));
    };
    const auto& returns = op->schema().returns();
    const bool is_view = !returns.empty() && returns[0].alias_info() && !op->schema().is_mutable();
    using Key = c10::DispatchKey;
    if (!is_view && op->hasComputedKernelForDispatchKey(Key::CPU) &&
        (op->hasKernelForDispatchKey(Key::CUDA) || name.name == "aten::copy_"))
      replace(Key::CUDA);
    if (kSparse.count(name.name) && op->hasKernelForDispatchKey(Key::SparseCUDA))
      replace(Key::SparseCUDA);
  }
  return true;
}();

}  // namespace
