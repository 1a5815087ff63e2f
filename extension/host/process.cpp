#include "host/process.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <optional>
#include <string>

namespace nbdist {
namespace {

struct Status {
  char state;
  uint64_t started;
};

std::optional<Status> read_status(int64_t id) {
  FILE* file = std::fopen(("/proc/" + std::to_string(id) + "/stat").c_str(), "re");
  if (!file) return std::nullopt;
  char line[1024] = {};
  const size_t length = std::fread(line, 1, sizeof line - 1, file);
  std::fclose(file);
  // The name, in brackets, may hold anything. After it come fields 3 (state) to 22 (start time).
  const char* rest = length ? std::strrchr(line, ')') : nullptr;
  Status status;
  const char* format =
      ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %" SCNu64;
  if (!rest || std::sscanf(rest, format, &status.state, &status.started) != 2) return std::nullopt;
  return status;
}

std::atomic<unsigned> forks{0};
[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

Process Process::self() {
  const auto status = read_status(getpid());
  return {getpid(), status ? status->started : 0};
}

bool Process::has_ended() const {
  if (const auto status = read_status(id)) {
    return status->state == 'Z' || status->state == 'X' || (started && status->started != started);
  }
  // Running out of descriptors also makes the file unreadable, and is no death.
  return kill(static_cast<pid_t>(id), 0) != 0 && errno == ESRCH;
}

ForkGuard::ForkGuard() : forks_(forks.load(std::memory_order_relaxed)) {}

bool ForkGuard::in_child() const { return forks_ != forks.load(std::memory_order_relaxed); }

}  // namespace nbdist
