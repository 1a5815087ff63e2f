// The entry points of the CUDA runtime and driver that torch and nbdist use.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <shared_mutex>
#include <thread>
#include <utility>

#include "device.h"

using namespace simulator;

namespace {

using Clock = std::chrono::steady_clock;
using Graph = std::vector<Kernel>;

struct Event {
  int device;
  bool timed;
  Mark mark;
  std::shared_ptr<Clock::time_point> time;
  std::mutex mutex;

  Mark recorded() {
    const std::lock_guard lock(mutex);
    return mark;
  }
};

struct Exec {
  std::shared_ptr<const Graph> graph;
};

thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local bool has_context = false, began_capture = false;
std::atomic<uint64_t> contexts{0};    // A bit for each device that this process has used.
std::atomic<Capture*> open_capture;   // torch allows one at a time.
std::shared_mutex context_locks[64];  // By device. cudaFree holds one while it waits.

cudaError_t failed(cudaError_t error) { return error ? last_error = error : error; }

int device_count() { return visible_gpus().size(); }

// The first use of CUDA is also the last moment at which torch's kernels can be replaced.
cudaError_t initialise() {
  static const pid_t first = [] {
    if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) &&
        !dlopen(getenv("SIMULATOR_OPERATORS"), RTLD_NOW))
      fatal(dlerror());
    return getpid();
  }();
  return failed(first == getpid() ? cudaSuccess : cudaErrorInitializationError);
}

cudaError_t use_device() {
  if (const cudaError_t error = initialise()) return error;
  has_context = true;
  contexts |= uint64_t{1} << current_device();
  return failed(kernel_failure());
}

// For the calls that spoil a capture, as far as the modes of the capture and this thread say.
cudaError_t use_device_outside_capture() {
  Capture* capture = open_capture;
  if (capture && capture->mode != cudaStreamCaptureModeRelaxed &&
      capture_mode != cudaStreamCaptureModeRelaxed &&
      (began_capture || (capture_mode == cudaStreamCaptureModeGlobal &&
                         capture->mode == cudaStreamCaptureModeGlobal))) {
    capture->invalidated = true;
    return failed(cudaErrorStreamCaptureUnsupported);
  }
  return use_device();
}

cudaError_t wait_for(const Mark& mark, const char* place) {
  if (const cudaError_t error = use_device_outside_capture()) return error;
  if (mark.capture) return failed(cudaErrorStreamCaptureUnsupported);
  const Blocked blocked(place);
  mark.wait();
  return failed(kernel_failure());
}

cudaError_t query(const Mark& mark, const char* place) {
  if (const cudaError_t error = use_device_outside_capture()) return error;
  if (mark.capture) return failed(cudaErrorCapturedEvent);
  const Blocked blocked(place);
  const std::shared_lock lock(context_locks[mark.stream ? mark.stream->device : current_device()]);
  return failed(mark.reached() ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t release_when_idle(void* address, const char* place) {
  if (const cudaError_t error = use_device_outside_capture(); error || !address) return error;
  const Blocked blocked(place);
  const std::lock_guard lock(context_locks[std::max(0, device_of(address))]);
  Stream::synchronize_all(device_of(address));
  release(address);
  return cudaSuccess;
}

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

}  // namespace

#define CHECK(call) \
  if (const cudaError_t error = (call)) return error

extern "C" {

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return *count ? initialise() : failed(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return initialise();
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return failed(cudaErrorInvalidDevice);
  current_device() = device;
  const cudaError_t error = use_device();
  return error == kernel_failure() ? cudaSuccess : error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->uuid.bytes[15] = char(visible_gpus().at(device) + 1);
  properties->major = 9;
  properties->totalGlobalMem = total_memory();
  properties->multiProcessorCount = 132;
  properties->maxThreadsPerBlock = 1024;
  properties->warpSize = 32;
  return initialise();
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNotSupported:
      return "operation not supported";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    default:
      thread_local std::string text;
      return (text = "cudaError_t " + std::to_string(error)).c_str();
  }
}

cudaError_t cudaDeviceSynchronize() {
  CHECK(use_device_outside_capture());
  const Blocked blocked("cudaDeviceSynchronize");
  Stream::synchronize_all(current_device());
  return failed(kernel_failure());
}

// Memory.

cudaError_t cudaMalloc(void** address, size_t bytes) {
  CHECK(use_device_outside_capture());
  const std::shared_lock lock(context_locks[current_device()]);
  *address = allocate(current_device(), bytes);
  return failed(*address ? cudaSuccess : cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* address) { return release_when_idle(address, "cudaFree"); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_memory(current_device()), *total = total_memory();
  return use_device();
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  CHECK(use_device_outside_capture());
  pin(*address = aligned_alloc(4096, bytes / 4096 * 4096 + 4096), bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  CHECK(cudaDeviceSynchronize());
  unpin(address);
  free(address);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  CHECK(use_device_outside_capture());
  if (is_pinned(address)) return failed(cudaErrorHostMemoryAlreadyRegistered);
  pin(address, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  CHECK(use_device_outside_capture());
  if (!is_pinned(address)) return failed(cudaErrorHostMemoryNotRegistered);
  unpin(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->device = device_of(address);
  attributes->type = attributes->device >= 0 ? cudaMemoryTypeDevice
                     : is_pinned(address)    ? cudaMemoryTypeHost
                                             : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  CHECK(use_device());
  if (!bytes) return cudaSuccess;
  Stream& stream = Stream::of(handle);
  const int to_device = device_of(to), from_device = device_of(from);
  void* target = to_device < 0 ? to : on_host(to, bytes, to_device);
  const void* source = from_device < 0 ? from : on_host(from, bytes, from_device);
  if (from_device < 0 && !is_pinned(from)) {  // Pageable memory is staged at once.
    stream.launch([target, staged = std::string(static_cast<const char*>(from), bytes)] {
      memcpy(target, staged.data(), staged.size());
    });
    return cudaSuccess;
  }
  const std::lock_guard lock(launch_lock(stream.device));
  stream.launch([=] { memmove(target, source, bytes); });
  return to_device < 0 && !is_pinned(to) ? cudaStreamSynchronize(handle) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  CHECK(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  if (!setting("SIMULATOR_IPC", 1)) return failed(cudaErrorNotSupported);
  *handle = share(address);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned) {
  CHECK(use_device());
  *address = open_shared(current_device(), handle);
  return failed(*address ? cudaSuccess : cudaErrorInvalidResourceHandle);
}

cudaError_t cudaIpcCloseMemHandle(void* address) {
  return release_when_idle(address, "cudaIpcCloseMemHandle");
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int priority) {
  if (flags != cudaStreamNonBlocking) fatal("streams that wait for stream 0 are not written");
  *handle = reinterpret_cast<cudaStream_t>(&Stream::create(current_device()));
  Stream::of(*handle).priority = priority;
  return use_device();
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = Stream::of(stream).priority;
  return use_device();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_for(Stream::of(stream).end(), "cudaStreamSynchronize");
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return query(Stream::of(stream).end(), "cudaStreamQuery");
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  CHECK(use_device());
  Stream& stream = Stream::of(handle);
  const Mark mark = event_of(event).recorded();
  if (stream.capture && mark.stream && mark.capture != stream.capture) {
    stream.capture->invalidated = true;
    return failed(cudaErrorStreamCaptureIsolation);
  }
  if (mark.capture && mark.capture.get() != open_capture) return failed(cudaErrorInvalidValue);
  stream.follow(mark);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  CHECK(use_device());
  *handle =
      reinterpret_cast<cudaEvent_t>(new Event{current_device(), !(flags & cudaEventDisableTiming)});
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete &event_of(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  CHECK(use_device());
  Event& event = event_of(handle);
  Stream& stream = Stream::of(on);
  if (event.device != stream.device) return failed(cudaErrorInvalidResourceHandle);
  if (event.timed) {
    event.time = std::make_shared<Clock::time_point>();
    stream.launch([time = event.time] { *time = Clock::now(); });
  }
  const std::lock_guard lock(event.mutex);
  event.mark = stream.end();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags) fatal("external events are not written");
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return query(event_of(event).recorded(), "cudaEventQuery");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait_for(event_of(event).recorded(), "cudaEventSynchronize");
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  CHECK(cudaEventQuery(start));
  CHECK(cudaEventQuery(end));
  const auto elapsed = *event_of(end).time - *event_of(start).time;
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return cudaSuccess;
}

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long captures = 0;
  Stream& stream = Stream::of(handle);
  if (open_capture) fatal("two captures at once are not written");
  stream.capture = std::make_shared<Capture>(Capture{++captures, mode, {&stream}});
  open_capture = stream.capture.get(), began_capture = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const Mark end = Stream::of(handle).end();
  if (!end.capture) return failed(cudaErrorIllegalState);
  Graph kernels = std::move(end.capture->kernels);
  for (Stream* stream : end.capture->streams) stream->capture.reset(), stream->follows.clear();
  open_capture = nullptr, began_capture = false, *graph = nullptr;
  if (end.capture->invalidated) return failed(cudaErrorStreamCaptureInvalidated);
  if (end.follows.size() < kernels.size()) return failed(cudaErrorStreamCaptureUnjoined);
  if (!end.capture->objects.empty()) kernels.push_back([held = std::move(end.capture->objects)] {});
  *graph = reinterpret_cast<cudaGraph_t>(new Graph(std::move(kernels)));
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* nodes) {
  const auto capture = Stream::of(stream).end().capture;
  if (nodes) *nodes = 0;  // A graph here has none to show.
  *status = !capture               ? cudaStreamCaptureStatusNone
            : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = reinterpret_cast<cudaGraph_t>(&capture->kernels);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* handle, void* data, cudaHostFn_t destroy,
                                 unsigned references, unsigned) {
  if (references != 1) fatal("a user object with several references is not written");
  const auto later = [destroy](void* data) { std::thread(destroy, data).detach(); };
  *handle = reinterpret_cast<cudaUserObject_t>(new std::shared_ptr<void>(data, later));
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t handle, unsigned,
                                      unsigned flags) {
  Capture* capture = open_capture;
  if (!capture || graph != reinterpret_cast<cudaGraph_t>(&capture->kernels) || !flags)
    fatal("only moving a user object into a capture is written");
  const std::unique_ptr<std::shared_ptr<void>> object(
      reinterpret_cast<std::shared_ptr<void>*>(handle));
  capture->objects.push_back(*object);
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) fatal("a graph's nodes are not written");
  *count = reinterpret_cast<Graph*>(graph)->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph,
                                          unsigned long long) {
  *exec = reinterpret_cast<cudaGraphExec_t>(
      new Exec{std::make_shared<Graph>(*reinterpret_cast<Graph*>(graph))});
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t stream) {
  CHECK(use_device());
  Stream::of(stream).launch([graph = reinterpret_cast<Exec*>(exec)->graph] {
    for (const Kernel& kernel : *graph) kernel();
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) {
  return delete reinterpret_cast<Exec*>(exec), cudaSuccess;
}

// The driver. This library's soname is the driver's, so loading that by name finds these.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  if (!*function) fatal(std::string(name) + " is not written");
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUresult(initialise()); }

#if CUDA_VERSION >= 13000
// This driver logs nothing.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) {
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }
#endif

// The driver's private tables, for which CUPTI asks. The profiler then goes on without it.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(has_context ? intptr_t{1} + current_device() : 0);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = reinterpret_cast<CUcontext>(intptr_t{1} + device), CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return CUresult(cudaSetDevice(reinterpret_cast<intptr_t>(context) - 1));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0, *active = contexts >> device & 1;
  return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned) {
  auto* word = reinterpret_cast<std::atomic<uint32_t>*>(address);
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (!is_pinned(word)) return CUDA_ERROR_INVALID_VALUE;
  Stream::of(handle).launch([=] { *word = value; });
  return CUDA_SUCCESS;
}

}  // extern "C"
