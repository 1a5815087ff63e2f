// Every CUDA call that the extension makes, so that all above it can run without a GPU.
#pragma once

#include <memory>
#include <string>

#include "core/device.h"
#include "cuda/kernels.h"

namespace nbdist {

// GPU memory, which is freed or unmapped with this object.
class GpuBuffer {
 public:
  virtual ~GpuBuffer() = default;
  virtual Byte* data() const = 0;
  virtual std::string handle() const = 0;  // Bytes that let another process open it.
};

// One GPU. Failures are std::runtime_error.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual std::unique_ptr<GpuBuffer> allocate(size_t bytes) = 0;
  virtual std::unique_ptr<GpuBuffer> open(const std::string& handle) = 0;

  virtual int most_pieces() const = 0;  // In one launch.
  virtual void launch(const CopyJob& job, const Piece* pieces, Stream stream) = 0;
  virtual void launch(const ReduceJob& job, Reduction how, Stream stream) = 0;

  virtual bool idle(Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;
};

bool built_with_cuda();
// Throws unless our kernels can run on this GPU.
std::shared_ptr<Runtime> cuda_runtime(int gpu);
// Host memory and loops in place of a GPU, for tests.
std::shared_ptr<Runtime> emulated_runtime();

}  // namespace nbdist
