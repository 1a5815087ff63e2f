#include "host/segment.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <random>
#include <system_error>

namespace nbdist {
namespace {

[[noreturn]] void fail(const std::string& what, int code = errno) {
  throw std::system_error(code, std::generic_category(), what);
}

std::string unique_label() {
  std::random_device random;
  return "nbdist-" + std::to_string(uint64_t{random()} << 32 | random());
}

}  // namespace

void Descriptor::reset(int number) {
  if (number_ >= 0) close(number_);
  number_ = number;
}

Segment::Segment(size_t bytes) {
  const std::string label = unique_label();
  // By number, since C libraries before 2018 have no wrapper.
  file_.reset(static_cast<int>(syscall(SYS_memfd_create, label.c_str(), MFD_CLOEXEC)));
  if (file_.get() < 0) fail("cannot create shared memory");
  int code;
  while ((code = posix_fallocate(file_.get(), 0, static_cast<off_t>(bytes))) == EINTR) continue;
  if (code) fail("cannot reserve " + std::to_string(bytes) + " bytes of shared memory", code);
  address_ = label + "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file_.get());
  map(bytes);
}

Segment::Segment(const std::string& address) : address_(address) {
  const std::string label = address.substr(0, address.find('/'));
  const std::string path = address.substr(label.size());
  const std::string problem = "cannot reach shared memory at " + path;

  // In another container or on another host, the same path is some unrelated file.
  char target[128] = {};
  if (readlink(path.c_str(), target, sizeof target - 1) < 0) fail(problem);
  if (std::string(target).find(label) == std::string::npos) fail(problem, ENOENT);

  file_.reset(open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status;
  if (file_.get() < 0 || fstat(file_.get(), &status) != 0) fail(problem);
  map(static_cast<size_t>(status.st_size));
  file_.reset();
}

Segment::~Segment() {
  if (!in_forked_child()) munmap(data_, size_);
}

void Segment::map(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (data == MAP_FAILED) fail("cannot map shared memory");
  madvise(data, bytes, MADV_DONTFORK);
  data_ = static_cast<Byte*>(data);
  size_ = bytes;
}

}  // namespace nbdist
