#include "device.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <numeric>
#include <sstream>
#include <thread>

namespace simulator {
namespace {

constexpr size_t kAddresses = size_t{1} << 38;  // Never reused, so a stale pointer is caught.
constexpr size_t kGranule = 2 << 20;
constexpr long kLaunchQueue = 1024;

struct Allocation {
  size_t bytes;
  int device;
  bool imported;
};

struct Handle {
  int pid, file;
  size_t offset, bytes;
};

// Never destroyed, since streams still run while the process exits.
struct State {
  std::mutex mutex;
  std::multiset<std::string> blocked;
  std::map<const char*, Allocation> allocations;
  std::map<const char*, size_t> pinned;
  std::map<int, size_t> used;
  std::map<int, Stream*> default_streams;
  std::set<Stream*> streams;
  std::atomic<cudaError_t> failure{cudaSuccess};
  int file = -1;
  char *device_base = nullptr, *host_base = nullptr;
  size_t next = 0;
};

State& state() {
  static State* const state = new State;
  return *state;
}

char* map(void* at, size_t bytes, int protection, int flags, int file = -1, size_t offset = 0) {
  void* mapped = mmap(at, bytes, protection, flags | MAP_NORESERVE, file, offset);
  if (mapped == MAP_FAILED) fatal(std::string("mmap: ") + strerror(errno));
  return static_cast<char*>(mapped);
}

// Gives a new device address, whose twin is `file` at `offset`. The mutex is held.
char* place(const Allocation& allocation, int file, size_t offset) {
  State& s = state();
  if (!s.device_base) {
    s.device_base = map(nullptr, 2 * kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS);
    s.host_base = s.device_base + kAddresses;
  }
  map(s.host_base + s.next, allocation.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
      offset);
  char* address = s.device_base + s.next;
  s.allocations[address] = allocation;
  s.next += (allocation.bytes / kGranule + 1) * kGranule;
  return address;
}

template <class Map, class Size>
auto containing(Map& ranges, const void* address, Size size) {
  const char* wanted = static_cast<const char*>(address);
  auto range = ranges.upper_bound(wanted);
  if (range == ranges.begin()) return ranges.end();
  --range;
  return wanted < range->first + size(range->second) ? range : ranges.end();
}

auto allocation_at(const void* address) {
  return containing(state().allocations, address, [](const Allocation& a) { return a.bytes; });
}

}  // namespace

void fatal(const std::string& why) {
  dprintf(STDERR_FILENO, "simulator: %s\n", why.c_str());
  abort();
}

int setting(const char* variable, int otherwise) {
  const char* text = getenv(variable);
  return text ? atoi(text) : otherwise;
}

Blocked::Blocked(const char* place) {
  const std::lock_guard lock(state().mutex);
  entry_ = state().blocked.insert(place);
}

Blocked::~Blocked() {
  const std::lock_guard lock(state().mutex);
  state().blocked.erase(entry_);
}

extern "C" int simulator_blocked(const char* place) {
  const std::lock_guard lock(state().mutex);
  return state().blocked.count(place);
}

size_t total_memory() { return size_t(setting("SIMULATOR_MIB", 1024)) << 20; }

size_t free_memory(int device) {
  const std::lock_guard lock(state().mutex);
  return total_memory() - state().used[device];
}

void* allocate(int device, size_t bytes) {
  State& s = state();
  std::unique_lock lock(s.mutex);
  if (bytes > total_memory() - s.used[device]) return nullptr;
  if (s.file < 0) s.file = memfd_create("simulated-gpu", MFD_CLOEXEC);
  if (ftruncate(s.file, kAddresses)) fatal("no file for device memory");
  s.used[device] += bytes;
  char* address = place({bytes, device, false}, s.file, s.next);
  lock.unlock();
  memset(address + kAddresses, kGarbage, std::min(bytes, kGranule));  // All would be slow.
  return address;
}

cudaIpcMemHandle_t share(const void* address) {
  State& s = state();
  const std::lock_guard lock(s.mutex);
  const auto& [start, allocation] = *allocation_at(address);
  const Handle handle{getpid(), s.file, size_t(start - s.device_base), allocation.bytes};
  cudaIpcMemHandle_t opaque{};
  memcpy(&opaque, &handle, sizeof handle);
  return opaque;
}

void* open_shared(int device, const cudaIpcMemHandle_t& opaque) {
  Handle handle;
  memcpy(&handle, &opaque, sizeof handle);
  const auto path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.file);
  const int file = handle.pid == getpid() ? -1 : open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  const std::lock_guard lock(state().mutex);
  char* address = place({handle.bytes, device, true}, file, handle.offset);
  close(file);
  return address;
}

void release(void* address) {
  State& s = state();
  const std::lock_guard lock(s.mutex);
  const auto node = s.allocations.extract(static_cast<char*>(address));
  if (!node) fatal("a pointer was freed that no allocation starts at");
  const auto [bytes, device, imported] = node.mapped();
  const size_t offset = node.key() - s.device_base;
  map(s.host_base + offset, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
  if (imported) return;
  fallocate(s.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
  s.used[device] -= bytes;
}

int device_of(const void* address) {
  const std::lock_guard lock(state().mutex);
  const auto found = allocation_at(address);
  return found == state().allocations.end() ? -1 : found->second.device;
}

char* on_host(const void* address, size_t bytes, int device) {
  if (!bytes) return nullptr;
  const std::lock_guard lock(state().mutex);
  const auto found = allocation_at(address);
  char* start = static_cast<char*>(const_cast<void*>(address));
  if (found == state().allocations.end() || start + bytes > found->first + found->second.bytes)
    throw std::out_of_range("the pointer is not into device memory");
  if (found->second.device != device) throw std::out_of_range("the pointer is another device's");
  return start + kAddresses;
}

void pin(void* address, size_t bytes) {
  const std::lock_guard lock(state().mutex);
  state().pinned[static_cast<char*>(address)] = bytes;
}

void unpin(void* address) {
  const std::lock_guard lock(state().mutex);
  state().pinned.erase(static_cast<char*>(address));
}

bool is_pinned(const void* address) {
  const std::lock_guard lock(state().mutex);
  return containing(state().pinned, address, [](size_t n) { return n; }) != state().pinned.end();
}

const std::vector<int>& visible_gpus() {
  static const std::vector<int> gpus = [] {
    std::vector<int> all(setting("SIMULATOR_GPUS", 4)), listed;
    std::iota(all.begin(), all.end(), 0);
    const char* variable = getenv("CUDA_VISIBLE_DEVICES");
    if (!variable) return all;
    if (strstr(variable, "GPU-")) fatal("UUIDs in CUDA_VISIBLE_DEVICES are not written");
    std::istringstream text(variable);
    for (int gpu; text >> gpu && gpu >= 0 && gpu < int(all.size()); text.ignore()) {
      if (std::count(listed.begin(), listed.end(), gpu)) return std::vector<int>();
      listed.push_back(gpu);
    }
    return listed;
  }();
  return gpus;
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

std::recursive_mutex& launch_lock(int device) {
  static auto* const locks = new std::recursive_mutex[64];
  return locks[device];
}

cudaError_t kernel_failure() { return state().failure; }

bool Mark::reached() const {
  if (!stream) return true;
  const std::lock_guard lock(stream->mutex_);
  return stream->completed_ >= count;
}

void Mark::wait() const {
  if (!stream) return;
  std::unique_lock lock(stream->mutex_);
  stream->completed_one_.wait(lock, [&] { return stream->completed_ >= count; });
}

Stream& Stream::create(int device) {
  const std::lock_guard lock(state().mutex);
  return **state().streams.insert(new Stream(device)).first;
}

Stream& Stream::of(cudaStream_t handle) {
  State& s = state();
  const std::lock_guard lock(s.mutex);
  if (handle && handle != cudaStreamLegacy) {
    if (!s.streams.count(reinterpret_cast<Stream*>(handle))) fatal("that is no stream");
    return *reinterpret_cast<Stream*>(handle);
  }
  Stream*& stream = s.default_streams[current_device()];
  if (!stream) s.streams.insert(stream = new Stream(current_device()));
  return *stream;
}

void Stream::synchronize_all(int device) {
  std::vector<Mark> ends;
  {
    const std::lock_guard lock(state().mutex);
    for (Stream* stream : state().streams) {
      if (stream->device == device) ends.push_back(stream->end());
    }
  }
  for (const Mark& end : ends) end.wait();
}

void Stream::launch(Kernel kernel) {
  if (capture) {
    follows.insert(capture->kernels.size());
    return capture->kernels.push_back(std::move(kernel));
  }
  const std::lock_guard driver(launch_lock(device));
  if (const Mark room{this, end().count - kLaunchQueue + 1}; !room.reached()) {
    const Blocked blocked("the launch queue");
    room.wait();
  }
  const std::lock_guard lock(mutex_);
  if (launched_++ == 0) std::thread([this] { run(); }).detach();
  queue_.push_back(std::move(kernel));
  launched_one_.notify_one();
}

void Stream::follow(const Mark& mark) {
  if (!mark.capture) {
    if (mark.stream != this && !mark.reached()) launch([mark] { mark.wait(); });
    return;
  }
  if (!capture) (capture = mark.capture)->streams.push_back(this);
  follows.insert(mark.follows.begin(), mark.follows.end());
}

Mark Stream::end() {
  const std::lock_guard lock(mutex_);
  return {this, launched_, capture, follows};
}

void Stream::run() {
  pthread_setname_np(pthread_self(), "simulated-gpu");
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (std::unique_lock lock(mutex_);; ++completed_, completed_one_.notify_all()) {
    launched_one_.wait(lock, [&] { return !queue_.empty(); });
    Kernel kernel = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      if (!state().failure) kernel();
    } catch (const std::exception& error) {
      dprintf(STDERR_FILENO, "simulator: a kernel failed: %.300s\n", error.what());
      const bool bad_pointer = dynamic_cast<const std::out_of_range*>(&error);
      state().failure = bad_pointer ? cudaErrorIllegalAddress : cudaErrorAssert;
    }
    kernel = nullptr;
    lock.lock();
  }
}

}  // namespace simulator
