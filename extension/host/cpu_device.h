#pragma once

#include "core/device.h"

namespace nbdist {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(bool packs_for_peers = false) : packs_for_peers_(packs_for_peers) {}

  void expect_fresh_output(size_t bytes) override;
  size_t reduction_step(size_t slot_bytes) const override;
  void pack(const Spans& from, Byte* to) override;
  void unpack(const Byte* from, const Spans& to) override;
  void reduce(const Sources& from, Byte* to, size_t bytes, Reduction how) override;
  bool idle() override { return true; }
  void finish() override {}

 private:
  const bool packs_for_peers_;
  bool bypass_cache_ = false;
};

}  // namespace nbdist
