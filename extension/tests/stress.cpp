// Random programs over the protocol, for the sanitizers: stress FIRST_SEED COUNT.
// The members are threads that share one mapping, so that ThreadSanitizer sees every access. They
// dawdle and make wrong calls at random, and in half the runs they are aborted at a random moment.
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "cuda/gpu_memory.h"
#include "host/group.h"

using namespace nbdist;

namespace {

using Tensor = std::vector<uint32_t>;
using Tensors = std::vector<Tensor>;

constexpr int kSteps = 30;
constexpr uint32_t kUntouched = 0xdeadbeef;
const WaitOptions kWaitOptions{60};  // A lost message fails the run, where it would have hung it.

std::atomic<long> checked{0}, refused{0}, aborted{0};

void require(bool holds, std::string_view what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %.*s\n", static_cast<int>(what.size()), what.data());
  std::abort();
}

Spans spans_of(Tensors& tensors) {
  Spans spans;
  for (Tensor& each : tensors)
    spans.push_back({reinterpret_cast<Byte*>(each.data()), 4 * each.size()});
  return spans;
}

class Player {
 public:
  Player(Group& group, int rank, int size, unsigned seed)
      : group_(group), rank_(rank), size_(size), script_(seed), whim_(seed * 8 + rank) {}

  void play() {
    std::thread postman([&] { deliver(); });
    try {
      for (step_ = 0; step_ < kSteps; ++step_) {
        count_ = script_() % std::array{40, 700, 700, 12000}[script_() % 4];
        root_ = script_() % size_;
        dawdle();
        take_step(script_() % 12);
      }
    } catch (const Aborted&) {
      ++aborted;
    }
    group_.abort();
    postman.join();
  }

 private:
  Tensor values(int rank, int piece, size_t count) const {
    Tensor tensor(count);
    std::iota(tensor.begin(), tensor.end(), 1000003u * rank + 10007u * piece + step_);
    return tensor;
  }

  Tensor total(int piece, size_t count) const {
    Tensor sum(count);
    for (int rank = 0; rank < size_; ++rank) {
      const Tensor next = values(rank, piece, count);
      for (size_t i = 0; i < count; ++i) sum[i] += next[i];
    }
    return sum;
  }

  template <class Make>
  Tensors for_each_rank(Make make) const {
    Tensors tensors;
    for (int rank = 0; rank < size_; ++rank) tensors.push_back(make(rank));
    return tensors;
  }

  static Tensors blanks_like(Tensors tensors) {
    for (Tensor& each : tensors) each.assign(each.size(), kUntouched);
    return tensors;
  }

  void dawdle() {
    if (whim_() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(whim_() % 1500));
  }

  void take_step(int kind) {
    const bool is_root = rank_ == root_;
    const Tensor own = values(rank_, 0, count_);
    const Tensors everyones = for_each_rank([&](int rank) { return values(rank, 0, count_); });
    const Tensors pieces = for_each_rank([&](int rank) { return values(rank_, rank, count_); });
    const auto uneven = [&](int from, int to) {
      return values(from, to, count_ * ((from + to + step_) % 3));
    };
    switch (kind) {
      case 0:
        return collective("barrier", {}, {});
      case 1:
        return collective("all_reduce", {own}, {total(0, count_)}, true);
      case 2:
        return collective("all_reduce", {values(rank_, 1, 3), own, {}},
                          {total(1, 3), total(0, count_), {}}, true);
      case 3:
        return collective("reduce", {own}, {is_root ? total(0, count_) : own}, true);
      case 4:
        return collective("broadcast", {own}, {everyones[root_]}, true);
      case 5:
        return collective("all_gather", {own}, everyones);
      case 6:
        return collective("gather", {own}, is_root ? everyones : Tensors());
      case 7:
        return collective("scatter", is_root ? pieces : Tensors(), {values(root_, rank_, count_)});
      case 8:
        return collective("reduce_scatter", pieces, {total(rank_, count_)});
      case 9:
        return collective("all_to_all", for_each_rank([&](int to) { return uneven(rank_, to); }),
                          for_each_rank([&](int from) { return uneven(from, rank_); }));
      case 10:
        return pass_along();
      default:
        return exchange_letters();
    }
  }

  void collective(std::string_view name, Tensors inputs, const Tensors& expected,
                  bool in_place = false) {
    const bool differs = size_ > 1 && script_() % 8 == 0;
    Tensors separate = blanks_like(expected);
    Tensors& outputs = in_place ? inputs : separate;
    const Tensors before = outputs;
    Call call{
        name, 2 * step_ + (differs && rank_ == root_), spans_of(inputs), spans_of(outputs), root_,
        {}};
    call.reductions.assign(outputs.size(), {Dtype::uint32, Op::sum});
    try {
      run_eagerly_or_not(call);
      require(!differs && outputs == expected, name);
      ++checked;
    } catch (const CallsDiffer& error) {
      require(differs && outputs == before && (error.peer == root_) != (rank_ == root_), name);
      ++refused;
    }
  }

  void run_eagerly_or_not(const Call& call) {
    try {
      group_.run(call, 1, kWaitOptions, whim_() % 2 ? Attempt::whole : Attempt::unless_late);
    } catch (const NotYet&) {
      dawdle();
      group_.run(call, 1, kWaitOptions, Attempt::resumed);
    }
  }

  // From each member to the next, with each end either blocking or posted.
  void pass_along() {
    const auto move = [&](bool is_send, int peer, Tensors& data) {
      const Transfer transfer{is_send, peer, -1, 0, spans_of(data)[0]};
      Outcome outcome;
      if (whim_() % 2) {
        group_.transfer(transfer, outcome, kWaitOptions);
      } else {
        group_.post(transfer, outcome);
        group_.poll();
        await(outcome, peer);
      }
      return outcome.refused;
    };
    const Tensors expected{values(0, 0, count_)};
    Tensors data = rank_ ? blanks_like(expected) : expected;
    if (rank_) require(!move(false, rank_ - 1, data), "a receive");
    if (rank_ + 1 < size_) require(!move(true, rank_ + 1, data), "a send");
    require(data == expected, "a transfer along");
    ++checked;
  }

  // More than a pipe holds, received in the opposite order, and some from any source.
  void exchange_letters() {
    const int to = (rank_ + root_) % size_, from = (rank_ + size_ - root_) % size_;
    const int letters = 1 + script_() % 24, wrong = script_() % 48;
    Tensors sent, expected;
    for (int tag = 0; tag < letters; ++tag) {
      sent.push_back(values(rank_, tag, count_ / letters));
      expected.push_back(values(from, tag, count_ / letters));
    }
    Tensors received = blanks_like(expected);
    if (wrong < letters) expected[wrong] = received[wrong];
    const int64_t first = 100 * step_;
    std::vector<Outcome> sends(letters), receives(letters);
    for (int i = 0; i < letters; ++i) {
      const int j = letters - 1 - i;
      group_.post({true, to, first + i, i == wrong, spans_of(sent)[i]}, sends[i]);
      dawdle();
      group_.post({false, j % 2 ? from : kAnySource, first + j, 0, spans_of(received)[j]},
                  receives[j]);
    }
    for (int i = 0; i < letters; ++i) {
      const Outcome &send = await(sends[i], to), &receive = await(receives[i], from);
      require(send.peer == to && receive.peer == from, "a completion's peer");
      require(send.refused == (i == wrong) && receive.refused == (i == wrong), "a refusal");
    }
    require(received == expected, "a transfer");
    ++checked;
  }

  // By moving it, by leaving it to the server, or by having the server tell of its end.
  const Outcome& await(Outcome& outcome, int peer) {
    switch (whim_() % 8) {
      case 0:
        idle_until([&] { return outcome.has_ended(); });
        break;
      case 1:
        group_.watch(outcome, ++watched_);
        idle_until([&] {
          const std::lock_guard lock(mutex_);
          return told_.count(watched_);
        });
        break;
      case 2:
        if (group_.await_briefly(outcome, peer)) break;
        [[fallthrough]];
      default:
        group_.await(outcome, peer, kWaitOptions);
    }
    require(outcome.has_ended(), "a wait's end");
    return outcome;
  }

  template <class Ready>
  void idle_until(Ready ready) {
    for (const auto began = Clock::now(); !ready(); Wait::sleep_briefly()) {
      group_.throw_if_aborted();
      require(Clock::now() - began < std::chrono::seconds(60), "the server's progress");
    }
  }

  void deliver() {
    try {
      for (;;) {
        const std::vector<uint64_t> numbers = group_.serve();
        const std::lock_guard lock(mutex_);
        for (const uint64_t number : numbers) require(told_.insert(number).second, "one telling");
      }
    } catch (const Aborted&) {
    }
  }

  Group& group_;
  const int rank_, size_;
  std::mt19937 script_, whim_;  // The script is the same on every member.
  uint64_t step_ = 0;
  size_t count_ = 0;
  int root_ = 0;
  std::mutex mutex_;
  std::set<uint64_t> told_;
  uint64_t watched_ = 0;
};

std::vector<std::unique_ptr<Group>> make_groups(const SegmentLayout& layout) {
  const auto segment = std::make_shared<Segment>(layout.segment_bytes());
  std::vector<std::unique_ptr<Group>> groups;
  std::vector<std::shared_ptr<GpuMemory>> on_gpu;
  std::vector<std::string> handles;
  for (int rank = 0; rank < layout.ranks; ++rank) {
    const ControlBlock control(segment, layout, rank);
    if (layout.on_gpu) {
      on_gpu.push_back(std::make_shared<GpuMemory>(control, emulated_runtime()));
      handles.push_back(on_gpu.back()->handle());
      groups.push_back(std::make_unique<Group>(control, on_gpu.back(), 2));
    } else {
      groups.push_back(std::make_unique<Group>(control, std::make_shared<HostMemory>(control), 0));
    }
  }
  for (const auto& memory : on_gpu) memory->connect(handles);
  return groups;
}

void run(unsigned seed) {
  std::mt19937 random(seed);
  const int size = 1 + random() % 5;
  const auto groups =
      make_groups({size, 1024u << random() % 5, random() % 4 == 0, random() % 2 == 0});
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] { Player(*groups[rank], rank, size, seed).play(); });
  }
  if (seed % 2) {
    for (const auto& group : groups) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 15000));
      group->abort();
    }
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 3, "the arguments are FIRST_SEED and COUNT");
  const unsigned first = std::atoi(argv[1]), count = std::atoi(argv[2]);
  for (unsigned seed = first; seed < first + count; ++seed) {
    std::fprintf(stderr, "seed %u\n", seed);
    run(seed);
  }
  std::printf("checked %ld refused %ld aborted %ld\n", checked.load(), refused.load(),
              aborted.load());
}
