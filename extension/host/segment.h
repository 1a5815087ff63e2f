// Shared memory that never has a name in any file system, so that no death can leave it behind.
#pragma once

#include <memory>
#include <string>

#include "core/spans.h"
#include "host/process.h"

namespace nbdist {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(); }

  int get() const { return number_; }
  void reset(int number = -1);

 private:
  int number_;
};

// Its constructors throw std::system_error. Forked children do not inherit the memory.
class Segment {
 public:
  // Zeroed, with every page reserved: touching one can never be a bus error.
  explicit Segment(size_t bytes);
  // Maps what another process of this user has made, while that one still offers it.
  explicit Segment(const std::string& address);
  ~Segment();

  const std::string& address() const { return address_; }
  void stop_offering() { file_.reset(); }
  Byte* data() const { return data_; }
  size_t size() const { return size_; }
  bool in_forked_child() const { return fork_.in_child(); }

 private:
  void map(size_t bytes);

  Descriptor file_;
  std::string address_;
  Byte* data_ = nullptr;
  size_t size_ = 0;
  ForkGuard fork_;
};

}  // namespace nbdist
