// Where a group's buffers are: in its segment, or on a GPU. The protocol is the same for both.
#pragma once

#include <memory>

#include "core/device.h"
#include "host/control_block.h"
#include "host/cpu_device.h"

namespace nbdist {

class Memory {
 public:
  virtual ~Memory() = default;
  virtual Byte* buffer(int rank) const = 0;
  virtual std::unique_ptr<Device> device(Stream stream) const = 0;
};

class HostMemory final : public Memory {
 public:
  explicit HostMemory(const ControlBlock& control) : buffers_(control.host_buffers()) {}
  Byte* buffer(int rank) const override { return buffers_[rank]; }
  std::unique_ptr<Device> device(Stream) const override {
    return std::make_unique<CpuDevice>(true);
  }

 private:
  std::vector<Byte*> buffers_;
};

}  // namespace nbdist
