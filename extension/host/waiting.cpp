#include "host/waiting.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <string>
#include <thread>

namespace nbdist {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kTick = 50ms;  // Between looks at signals, the time limit and peers.
constexpr Clock::duration kSpin = 20us;  // Keep the core, and after this, offer it to others.

}  // namespace

void FutexEvent::wake() {
  epoch_.fetch_add(1, std::memory_order_seq_cst);
  syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void FutexEvent::sleep(uint32_t epoch, Clock::duration longest) {
  const timespec limit{longest / 1s, longest % 1s / 1ns};
  syscall(SYS_futex, &epoch_, FUTEX_WAIT, epoch, &limit, nullptr, 0);
}

void AbortFlag::throw_if_set() const {
  const int state = state_.load(std::memory_order_seq_cst);
  if (state == kClear) return;
  if (state == kAsked) throw Aborted("the transport was aborted");
  throw Aborted("the process of this group's rank " + std::to_string(state) + " has ended");
}

void Wait::start_clock() {
  if (began_ != Clock::time_point()) return;
  began_ = Clock::now();
  const std::chrono::duration<double> first(std::clamp(options_.seconds.value_or(1), 0.0, 1.0));
  next_tick_ = began_ + std::min(kTick, std::chrono::duration_cast<Clock::duration>(first));
}

bool Wait::check() {
  throw_if_aborted();
  start_clock();
  const auto now = Clock::now();
  if (now < next_tick_) return false;
  next_tick_ = now + kTick;
  before_yielding();
  if (options_.caller) options_.caller->on_tick();
  const double waited = std::chrono::duration<double>(now - began_).count();
  if (options_.seconds && waited >= *options_.seconds) throw TimedOut("The time limit passed.");
  return true;
}

void Wait::sleep_briefly() { std::this_thread::sleep_for(50us); }

bool Wait::spin(Spin how, Clock::duration spent, Clock::duration longest) {
  if (how == Spin::none || spent >= longest) return false;
  if (how == Spin::yielding || spent >= kSpin) {
    before_yielding();
    sched_yield();
  } else {
    relax();
  }
  return true;
}

Clock::duration Wait::until_tick() {
  start_clock();
  return std::max(next_tick_ - Clock::now(), Clock::duration::zero());
}

}  // namespace nbdist
