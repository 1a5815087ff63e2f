#include "cuda/gpu_memory.h"

#include <list>
#include <mutex>

#include "cuda/gpu_device.h"

namespace nbdist {
namespace {

// CUDA forbids freeing a buffer that another process still has open, and closing must not wait for
// anyone. So a buffer stays here until a later opening or closing finds that its readers are gone.
class Retired {
 public:
  static Retired& all() {
    static Retired* const retired = new Retired;  // Never destroyed: at exit CUDA may be gone.
    return *retired;
  }

  void add(const ControlBlock& control, std::unique_ptr<GpuBuffer> buffer) {
    const std::lock_guard lock(mutex_);
    entries_.push_back({control, std::move(buffer)});
  }

  void free_unused() {
    const std::lock_guard lock(mutex_);
    entries_.remove_if([](const Entry& entry) {
      return entry.control.in_forked_child() || !has_readers(entry.control);
    });
  }

 private:
  struct Entry {
    ControlBlock control;
    std::unique_ptr<GpuBuffer> buffer;
  };

  static bool has_readers(const ControlBlock& control) {
    for (int rank = 0; rank < control.size(); ++rank) {
      const MemberState& member = control.member(rank);
      if (member.reading.load(std::memory_order_acquire) && !member.process.has_ended())
        return true;
    }
    return false;
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace

GpuMemory::GpuMemory(ControlBlock control, std::shared_ptr<Runtime> runtime)
    : control_(std::move(control)), runtime_(std::move(runtime)), buffers_(control_.size()) {
  if (control_.size() > kMostGpuRanks) {
    throw std::runtime_error("CUDA IPC takes up to " + std::to_string(kMostGpuRanks) + " ranks");
  }
  Retired::all().free_unused();
  buffers_[control_.rank()] = runtime_->allocate(control_.layout().buffer_bytes());
  control_.member(control_.rank()).reading.store(true, std::memory_order_release);
}

GpuMemory::~GpuMemory() {
  if (control_.in_forked_child()) return;
  std::unique_ptr<GpuBuffer> own = std::move(buffers_[control_.rank()]);
  buffers_.clear();
  control_.member(control_.rank()).reading.store(false, std::memory_order_release);
  Retired::all().add(control_, std::move(own));
  Retired::all().free_unused();
}

void GpuMemory::connect(const std::vector<std::string>& handles) {
  for (int rank = 0; rank < control_.size(); ++rank) {
    if (rank != control_.rank()) buffers_[rank] = runtime_->open(handles.at(rank));
  }
  Retired::all().free_unused();  // By now the others have left the group that this one replaces.
}

std::unique_ptr<Device> GpuMemory::device(Stream stream) const {
  return std::make_unique<GpuDevice>(*runtime_, stream);
}

}  // namespace nbdist
