// A vector whose first few items need no allocation, which is most of what a small call would cost.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace nbdist {

template <class T, size_t kInline>
class SmallVector {
  static_assert(std::is_trivial_v<T>);

 public:
  SmallVector() {}
  explicit SmallVector(size_t count) { assign(count, T{}); }
  SmallVector(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector& operator=(const SmallVector& other) {
    if (other.size_ <= kInline) std::copy_n(other.inline_, other.size_, inline_);
    spilled_ = other.spilled_;
    size_ = other.size_;
    return *this;
  }

  void push_back(T item) {
    if (size_ < kInline) {
      inline_[size_] = item;
    } else {
      spill(item);
    }
    ++size_;
  }

  void assign(size_t count, T item) {
    size_ = 0;
    spilled_.clear();
    while (size_ < count) push_back(item);
  }

  size_t size() const { return size_; }
  bool empty() const { return !size_; }
  T* begin() { return size_ <= kInline ? inline_ : spilled_.data(); }
  const T* begin() const { return size_ <= kInline ? inline_ : spilled_.data(); }
  const T* end() const { return begin() + size_; }
  const T& back() const { return end()[-1]; }
  T& operator[](size_t index) { return begin()[index]; }
  const T& operator[](size_t index) const { return begin()[index]; }
  const T& at(size_t index) const {
    if (index >= size_) throw std::out_of_range("A list of the call is too short.");
    return begin()[index];
  }

  bool operator==(const SmallVector& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  __attribute__((noinline)) void spill(T item) {
    if (size_ == kInline) spilled_.assign(inline_, inline_ + kInline);
    spilled_.push_back(item);
  }

  size_t size_ = 0;
  T inline_[kInline];
  std::vector<T> spilled_;  // All the items, once there are more.
};

}  // namespace nbdist
