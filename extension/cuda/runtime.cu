#include "cuda/runtime.h"

#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>

#include "host/process.h"

namespace nbdist {
namespace {

// The pieces travel as kernel arguments, which needs no allocation and no copy of its own.
// Arguments may take 32,764 bytes from CUDA 12.1 on, and 4,096 before.
constexpr int kFewPieces = 16;
constexpr int kManyPieces = CUDART_VERSION >= 12010 ? 2040 : 250;

template <int capacity>
struct Table {
  CopyJob job;
  Piece pieces[capacity];
};

__device__ size_t thread_index() { return size_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <int capacity>
__global__ void copy_kernel(const __grid_constant__ Table<capacity> table) {
  copy_body(table.job, table.pieces, thread_index());
}

template <class R>
__global__ void reduce_kernel(const __grid_constant__ ReduceJob job) {
  reduce_body<R>(job, thread_index());
}

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(status));
}

cudaStream_t native(Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }

unsigned blocks(size_t threads) { return static_cast<unsigned>(divide_up(threads, kBlockThreads)); }

// Makes a GPU current in this thread for a while. A new thread reports GPU 0 without having used
// it, and going back to that would create a context there, so only threads with a context go back.
class OnGpu {
 public:
  explicit OnGpu(int gpu) {
    if (cudaGetDevice(&previous_) != cudaSuccess || previous_ == gpu || !has_context())
      previous_ = -1;
    status_ = cudaSetDevice(gpu);
  }
  OnGpu(const OnGpu&) = delete;
  ~OnGpu() {
    if (previous_ >= 0) cudaSetDevice(previous_);
  }

  void operator()(cudaError_t status, const char* call) const {
    check(status_, "cudaSetDevice");
    check(status, call);
  }

 private:
  static bool has_context() {
    using GetContext = int (*)(void**);
    static const auto get_context = [] {
      void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
      return reinterpret_cast<GetContext>(driver ? dlsym(driver, "cuCtxGetCurrent") : nullptr);
    }();
    void* context = nullptr;
    return get_context && get_context(&context) == 0 && context;
  }

  int previous_ = -1;
  cudaError_t status_;
};

class CudaBuffer final : public GpuBuffer {
 public:
  using Release = cudaError_t (*)(void*);

  CudaBuffer(int gpu, void* data, Release release) : gpu_(gpu), data_(data), release_(release) {}
  ~CudaBuffer() override {
    if (fork_.in_child()) return;
    const OnGpu on_gpu(gpu_);
    if (release_(data_) != cudaSuccess) cudaGetLastError();
  }

  Byte* data() const override { return static_cast<Byte*>(data_); }

  std::string handle() const override {
    const OnGpu checked(gpu_);
    cudaIpcMemHandle_t handle;
    checked(cudaIpcGetMemHandle(&handle, data_), "cudaIpcGetMemHandle");
    return std::string(reinterpret_cast<const char*>(&handle), sizeof handle);
  }

 private:
  int gpu_;
  void* data_;
  Release release_;
  ForkGuard fork_;
};

template <int capacity>
void launch_copy(const CopyJob& job, const Piece* pieces, Stream stream) {
  Table<capacity> table{job, {}};
  std::copy_n(pieces, job.pieces, table.pieces);
  copy_kernel<capacity><<<blocks(job.threads()), kBlockThreads, 0, native(stream)>>>(table);
}

struct LaunchReduce {
  const ReduceJob& job;
  Stream stream;

  template <class R>
  void operator()(R) const {
    reduce_kernel<R><<<blocks(job.threads()), kBlockThreads, 0, native(stream)>>>(job);
  }
};

class CudaRuntime final : public Runtime {
 public:
  explicit CudaRuntime(int gpu) : gpu_(gpu) {
    // This fails if the driver is too old for the build, or the build has no code for the GPU.
    const OnGpu checked(gpu_);
    cudaFuncAttributes attributes;
    checked(cudaFuncGetAttributes(&attributes, copy_kernel<kManyPieces>), "Loading the kernels");
  }

  std::unique_ptr<GpuBuffer> allocate(size_t bytes) override {
    const OnGpu checked(gpu_);
    void* data = nullptr;
    // A handle shares whole 2 MiB blocks, which must hold nothing else.
    checked(cudaMalloc(&data, round_up(bytes, 2 << 20)), "cudaMalloc");
    return std::make_unique<CudaBuffer>(gpu_, data, cudaFree);
  }

  std::unique_ptr<GpuBuffer> open(const std::string& bytes) override {
    cudaIpcMemHandle_t handle;
    if (bytes.size() != sizeof handle) throw std::runtime_error("a CUDA IPC handle is malformed");
    memcpy(&handle, bytes.data(), sizeof handle);
    const OnGpu checked(gpu_);
    void* data = nullptr;
    checked(cudaIpcOpenMemHandle(&data, handle, cudaIpcMemLazyEnablePeerAccess),
            "cudaIpcOpenMemHandle");
    return std::make_unique<CudaBuffer>(gpu_, data, cudaIpcCloseMemHandle);
  }

  int most_pieces() const override { return kManyPieces; }

  void launch(const CopyJob& job, const Piece* pieces, Stream stream) override {
    const OnGpu checked(gpu_);
    if (job.pieces <= kFewPieces) {
      launch_copy<kFewPieces>(job, pieces, stream);
    } else {
      launch_copy<kManyPieces>(job, pieces, stream);
    }
    checked(cudaGetLastError(), "The copy kernel");
  }

  void launch(const ReduceJob& job, Reduction how, Stream stream) override {
    const OnGpu checked(gpu_);
    visit(how, LaunchReduce{job, stream});
    checked(cudaGetLastError(), "The reduction kernel");
  }

  bool idle(Stream stream) override {
    const OnGpu checked(gpu_);
    const cudaError_t status = cudaStreamQuery(native(stream));
    if (status == cudaErrorNotReady) {
      cudaGetLastError();
      return false;
    }
    checked(status, "cudaStreamQuery");
    return true;
  }

  void synchronize(Stream stream) override {
    const OnGpu checked(gpu_);
    checked(cudaStreamSynchronize(native(stream)), "cudaStreamSynchronize");
  }

 private:
  int gpu_;
};

}  // namespace

bool built_with_cuda() { return true; }

std::shared_ptr<Runtime> cuda_runtime(int gpu) { return std::make_shared<CudaRuntime>(gpu); }

}  // namespace nbdist
