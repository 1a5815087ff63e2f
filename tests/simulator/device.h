// A simulated GPU's memory and streams, which the CUDA, NCCL and ATen stand-ins share.
// README.md gives the source of each behaviour.
#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace simulator {

using Kernel = std::function<void()>;
constexpr int kGarbage = 0x7b;  // As a byte of any dtype, a number too large to overlook.

// For what crashes or corrupts on hardware, and for what is not written.
[[noreturn]] void fatal(const std::string& why);
int setting(const char* variable, int otherwise);

// While it lives, `simulator_blocked` lists this place, so a test can see a hang without sleeping.
class Blocked {
 public:
  explicit Blocked(const char* place);
  ~Blocked();

 private:
  std::multiset<std::string>::iterator entry_;
};

// Device addresses fault on the host. Each has a twin that kernels use, which `on_host` gives.
size_t free_memory(int device);
size_t total_memory();
void* allocate(int device, size_t bytes);  // Null if there is no room.
void* open_shared(int device, const cudaIpcMemHandle_t& handle);
cudaIpcMemHandle_t share(const void* address);
void release(void* address);
int device_of(const void* address);  // -1 for the host's.
char* on_host(const void* address, size_t bytes, int device);

void pin(void* address, size_t bytes);
void unpin(void* address);
bool is_pinned(const void* address);

struct Stream;

// A graph being captured. Its kernels replay in the order in which they were captured.
struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::vector<Stream*> streams;  // The first began it.
  std::vector<Kernel> kernels;
  std::vector<std::shared_ptr<void>> objects;  // The user objects that its graph will own.
  bool invalidated = false;
};

// A place in a stream, or in a capture.
struct Mark {
  Stream* stream = nullptr;
  long count = 0;
  std::shared_ptr<Capture> capture;
  std::set<size_t> follows;  // Indices of the capture's kernels.

  bool reached() const;
  void wait() const;
};

// Runs kernels in order, on a thread of its own. It lives as long as the process.
struct Stream {
  static Stream& create(int device);
  static Stream& of(cudaStream_t handle);  // A null handle is the current device's default stream.
  static void synchronize_all(int device);

  void launch(Kernel kernel);
  void follow(const Mark& mark);
  Mark end();

  const int device;
  int priority = 0;  // It is only reported.
  std::shared_ptr<Capture> capture;
  std::set<size_t> follows;

 private:
  friend Mark;
  explicit Stream(int device) : device(device) {}
  void run();

  std::mutex mutex_;
  std::condition_variable launched_one_, completed_one_;
  std::deque<Kernel> queue_;
  long launched_ = 0, completed_ = 0;
};

// The GPUs that CUDA_VISIBLE_DEVICES left when the process first used CUDA, by their real numbers.
const std::vector<int>& visible_gpus();
int& current_device();
// The driver's. A thread keeps it while it waits for room in a queue, or for a pageable copy.
std::recursive_mutex& launch_lock(int device);
cudaError_t kernel_failure();  // Once a kernel has thrown, for the rest of the process.

}  // namespace simulator
