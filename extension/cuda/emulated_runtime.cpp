// Runs the kernels' own bodies on host memory. As on a GPU, a launch does nothing until later, so
// a missing synchronisation gives wrong values.
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/runtime.h"
#include "host/segment.h"

namespace nbdist {
namespace {

class EmulatedBuffer final : public GpuBuffer {
 public:
  template <class SizeOrAddress>
  explicit EmulatedBuffer(const SizeOrAddress& what) : segment_(what) {}
  Byte* data() const override { return segment_.data(); }
  std::string handle() const override { return segment_.address(); }

 private:
  Segment segment_;
};

class EmulatedRuntime final : public Runtime {
 public:
  std::unique_ptr<GpuBuffer> allocate(size_t bytes) override {
    return std::make_unique<EmulatedBuffer>(bytes);
  }

  std::unique_ptr<GpuBuffer> open(const std::string& handle) override {
    return std::make_unique<EmulatedBuffer>(handle);
  }

  int most_pieces() const override { return 50; }

  void launch(const CopyJob& job, const Piece* pieces, Stream stream) override {
    enqueue(stream, job.threads(),
            [job, table = std::vector(pieces, pieces + job.pieces)](size_t thread) {
              copy_body(job, table.data(), thread);
            });
  }

  void launch(const ReduceJob& job, Reduction how, Stream stream) override {
    visit(how, [&](auto reducer) {
      enqueue(stream, job.threads(), Reduce{job, reduce_body<decltype(reducer)>});
    });
  }

  // Busy at every third look, as if with the caller's own kernels.
  bool idle(Stream) override {
    const std::lock_guard lock(mutex_);
    return ++looks_ % 3 != 0;
  }

  void synchronize(Stream stream) override {
    for (const Launch& launch : take(stream)) {
      // Backwards, since a GPU promises no order.
      for (size_t thread = launch.threads; thread-- > 0;) launch.body(thread);
    }
  }

 private:
  struct Launch {
    size_t threads;
    std::function<void(size_t)> body;
  };
  struct Reduce {
    ReduceJob job;
    void (*body)(const ReduceJob&, size_t);
    void operator()(size_t thread) const { body(job, thread); }
  };

  void enqueue(Stream stream, size_t threads, std::function<void(size_t)> body) {
    if (threads == 0) throw std::runtime_error("CUDA refuses a launch with no threads");
    const std::lock_guard lock(mutex_);
    queues_[stream].push_back({round_up(threads, kBlockThreads), std::move(body)});
  }

  std::vector<Launch> take(Stream stream) {
    const std::lock_guard lock(mutex_);
    return std::exchange(queues_[stream], {});
  }

  std::mutex mutex_;
  std::map<Stream, std::vector<Launch>> queues_;
  unsigned looks_ = 0;
};

}  // namespace

std::shared_ptr<Runtime> emulated_runtime() { return std::make_shared<EmulatedRuntime>(); }

}  // namespace nbdist
