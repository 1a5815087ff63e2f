// A group's buffers on a GPU: each member allocates its own, and opens the others' over CUDA IPC.
#pragma once

#include "cuda/runtime.h"
#include "host/memory.h"

namespace nbdist {

class GpuMemory final : public Memory {
 public:
  GpuMemory(ControlBlock control, std::shared_ptr<Runtime> runtime);
  GpuMemory(const GpuMemory&) = delete;
  ~GpuMemory() override;

  std::string handle() const { return buffers_[control_.rank()]->handle(); }
  // Takes every member's handle, by rank.
  void connect(const std::vector<std::string>& handles);

  Byte* buffer(int rank) const override { return buffers_[rank]->data(); }
  std::unique_ptr<Device> device(Stream stream) const override;

 private:
  const ControlBlock control_;
  const std::shared_ptr<Runtime> runtime_;
  std::vector<std::unique_ptr<GpuBuffer>> buffers_;
};

}  // namespace nbdist
