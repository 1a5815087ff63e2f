// The one way that anything here waits: spin briefly, then sleep, and always be ready to give up.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <stdexcept>

namespace nbdist {

struct Aborted : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct TimedOut : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Clock = std::chrono::steady_clock;

// On Linux this is the clock of time.perf_counter.
inline double seconds_of(Clock::time_point time) { return time.time_since_epoch().count() * 1e-9; }

// Wakes sleepers in any process. What they wait for must be stored, and loaded, as seq_cst: then
// either the sleeper sees the change, or the notifier sees the sleeper.
class alignas(128) FutexEvent {
 public:
  void notify() {
    if (sleepers_.load(std::memory_order_seq_cst)) wake();
  }

  template <class Ready>
  bool sleep_unless(Ready& ready, Clock::duration longest) {
    const Sleeper sleeper(sleepers_);
    const uint32_t epoch = epoch_.load(std::memory_order_seq_cst);
    if (ready()) return true;
    sleep(epoch, longest);
    return false;
  }

 private:
  struct Sleeper {
    explicit Sleeper(std::atomic<uint32_t>& counter) : count(counter) { ++count; }
    ~Sleeper() { --count; }
    std::atomic<uint32_t>& count;
  };

  void wake();
  void sleep(uint32_t epoch, Clock::duration longest);

  std::atomic<uint32_t> epoch_;
  std::atomic<uint32_t> sleepers_;
};

// Once set, it stays so, and every wait that it ends gives the first cause.
class AbortFlag {
 public:
  void set(std::optional<int> dead_peer = std::nullopt) {
    int expected = kClear;
    state_.compare_exchange_strong(expected, dead_peer.value_or(kAsked), std::memory_order_seq_cst);
  }
  void throw_if_set() const;

 private:
  static constexpr int kClear = -2, kAsked = -1;
  std::atomic<int> state_{kClear};
};

// What a wait owes to the code that called it. Whatever these throw ends the wait.
class Caller {
 public:
  // The wait is about to give up the core. It may say so many times.
  virtual void before_yielding() {}
  // The time to run signal handlers.
  virtual void on_tick() {}

 protected:
  ~Caller() = default;
};

struct WaitOptions {
  std::optional<double> seconds;  // The time limit.
  Caller* caller = nullptr;
};

// What to do for a moment before sleeping.
enum class Spin { none, yielding, busy };

// All the waiting of one call.
class Wait {
 public:
  Wait(AbortFlag& aborted, WaitOptions options) : aborted_(aborted), options_(options) {}

  void throw_if_aborted() const { aborted_.throw_if_set(); }
  // Throws if the call should end. True once per tick, when peers are worth a look.
  bool check();

  // Whether it became ready within `longest`. This never sleeps.
  template <class Ready>
  bool briefly(Ready& ready, Spin how, Clock::duration longest) {
    // The clock costs more than a look, and a peer in step comes within a few.
    for (int looks = how == Spin::busy ? kLooksUntimed : 1; looks; --looks, relax()) {
      if (ready()) return true;
    }
    for (const auto began = Clock::now(); spin(how, Clock::now() - began, longest);) {
      if (ready()) return true;
    }
    return false;
  }

  // `dead_peer` gives a rank that is needed and has died, if there is one.
  template <class Ready, class DeadPeer>
  void until(FutexEvent& event, Ready ready, DeadPeer dead_peer, Spin how) {
    if (briefly(ready, how, kBeforeSleep)) return;
    before_yielding();
    auto ready_or_throw = [&] {
      throw_if_aborted();
      return ready();
    };
    while (!event.sleep_unless(ready_or_throw, until_tick()) && !ready()) {
      const std::optional<int> peer = check() ? dead_peer() : std::nullopt;
      if (!peer) continue;
      if (ready()) return;  // It did its part just before it left.
      aborted_.set(peer);
    }
  }

  // For what notifies no event.
  static void sleep_briefly();

 private:
  static constexpr int kLooksUntimed = 16;
  static constexpr Clock::duration kBeforeSleep = std::chrono::microseconds(300);

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool spin(Spin how, Clock::duration spent, Clock::duration longest);
  void before_yielding() const {
    if (options_.caller) options_.caller->before_yielding();
  }
  void start_clock();
  Clock::duration until_tick();

  AbortFlag& aborted_;
  const WaitOptions options_;
  Clock::time_point began_, next_tick_;  // From the first time that they matter.
};

}  // namespace nbdist
