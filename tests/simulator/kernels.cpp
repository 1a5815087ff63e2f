// Kernel launches. nbdist's run their own bodies on the CPU, and torch's `_sleep` sleeps.
// operators.cpp keeps torch from launching any other.
#include "cuda/kernels.h"

#include <cuda.h>
#include <cxxabi.h>

#include <thread>
#include <unordered_map>

#include "device.h"

using namespace simulator;
using namespace nbdist;

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};

thread_local Configuration pushed;

std::unordered_map<const void*, const char*>& names() {
  static auto* const names = new std::unordered_map<const void*, const char*>;
  return *names;
}

std::string demangled(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(name, 0, 0, 0), free);
  return text ? text.get() : name;
}

template <class Pointer>
void to_host(Pointer*& address, size_t bytes, int device) {
  address = reinterpret_cast<Pointer*>(on_host(address, bytes, device));
}

// Backwards, since a GPU promises no order.
template <class Body>
void for_each_thread(size_t threads, Body body) {
  while (threads-- > 0) body(threads);
}

Kernel copy_kernel(const CopyJob& given, size_t threads, int device) {
  const Piece* first = reinterpret_cast<const Piece*>(&given + 1);
  return [=, given = given, table = std::vector(first, first + given.pieces)] {
    CopyJob job = given;
    std::vector<Piece> pieces = table;
    to_host(job.bucket, job.bytes, device);
    size_t start = 0;
    for (Piece& piece : pieces) to_host(piece.data, piece.end - start, device), start = piece.end;
    for_each_thread(threads, [&](size_t thread) { copy_body(job, pieces.data(), thread); });
  };
}

Kernel reduce_kernel(const std::string& name, const ReduceJob& given, size_t threads, int device) {
  using Body = void (*)(const ReduceJob&, size_t);
  static const auto bodies = [] {
    std::unordered_map<std::string, Body> found;
    for (int dtype = 0; dtype < 16; ++dtype) {
      for (int op = 0; op < 8; ++op) try {
          visit({Dtype(dtype), Op(op)}, [&](auto reducer) {
            found[demangled(typeid(reducer).name())] = reduce_body<decltype(reducer)>;
          });
        } catch (const std::invalid_argument&) {  // Not every pair has a kernel.
        }
    }
    return found;
  }();
  const size_t start = name.find("nbdist::Reducer<");
  const Body body = bodies.at(name.substr(start, name.find('>', start) + 1 - start));
  return [=, given = given] {
    ReduceJob job = given;
    to_host(job.to, job.bytes, device);
    for (int rank = 0; rank < job.ranks; ++rank) to_host(job.from[rank], job.bytes, device);
    for_each_thread(threads, [&](size_t thread) { body(job, thread); });
  };
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
  names()[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  return *kernel = stub, cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  *attributes = {};
  return names().count(stub) ? cudaSuccess : cudaErrorInvalidDeviceFunction;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t handle) {
  const std::string name = demangled(names().at(stub));
  const auto is = [&](const char* part) { return name.find(part) != std::string::npos; };
  auto& stream = simulator::Stream::of(handle);
  const size_t threads = size_t{grid.x} * block.x;
  if (stream.device != current_device()) fatal(name + " was launched on another device's stream");
  if (!threads) fatal(name + " was launched with no threads");
  if (is("nbdist::") && is("copy_kernel")) {
    stream.launch(copy_kernel(*static_cast<CopyJob*>(arguments[0]), threads, stream.device));
  } else if (is("nbdist::") && is("reduce_kernel")) {
    const auto& job = *static_cast<ReduceJob*>(arguments[0]);
    stream.launch(reduce_kernel(name, job, threads, stream.device));
  } else if (is("spin_kernel")) {
    const std::chrono::nanoseconds cycles(*static_cast<int64_t*>(arguments[0]));
    stream.launch([cycles] { std::this_thread::sleep_for(cycles / 2); });  // At 2 GHz.
  } else {
    fatal("the kernel " + name + " is not written");
  }
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

// For Inductor's own launcher. No compiled kernel can run here, so this is the only function.
CUfunction simulator_empty_kernel() { return reinterpret_cast<CUfunction>(&names()); }

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  if (function != simulator_empty_kernel()) fatal("compiled kernels are not written");
  simulator::Stream::of(stream).launch([] {});
  return CUDA_SUCCESS;
}

}  // extern "C"
