#pragma once

#include "cuda/runtime.h"

namespace nbdist {

// Turns copies and reductions into launches on one stream.
class GpuDevice final : public Device {
 public:
  GpuDevice(Runtime& runtime, Stream stream) : runtime_(runtime), stream_(stream) {}

  void pack(const Spans& from, Byte* to) override { copy(from, to, true); }
  void unpack(const Byte* from, const Spans& to) override {
    copy(to, const_cast<Byte*>(from), false);
  }
  void reduce(const Sources& from, Byte* to, size_t bytes, Reduction how) override;
  bool idle() override { return runtime_.idle(stream_); }
  void finish() override { runtime_.synchronize(stream_); }

 private:
  void copy(const Spans& spans, Byte* bucket, bool to_bucket);

  Runtime& runtime_;
  Stream stream_;
};

}  // namespace nbdist
