// Tensors, as the extension sees them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "core/small_vector.h"

namespace nbdist {

using Byte = unsigned char;

struct Span {
  Byte* data;
  size_t bytes;
};
using Spans = SmallVector<Span, 4>;

constexpr size_t divide_up(size_t value, size_t step) { return (value + step - 1) / step; }
constexpr size_t round_up(size_t value, size_t step) { return divide_up(value, step) * step; }
constexpr size_t round_down(size_t value, size_t step) { return value / step * step; }

// Any number of spans, read or written as one run of bytes.
class Chain {
 public:
  Chain() = default;
  explicit Chain(Span span) { append(span); }

  void append(Span span) {
    if (span.bytes) links_.push_back({span, size() + span.bytes});
  }

  size_t size() const { return links_.empty() ? 0 : links_.back().end; }

  // How many of the `bytes` from `offset` on exist.
  size_t available(size_t offset, size_t bytes) const {
    return offset < size() ? std::min(bytes, size() - offset) : 0;
  }

  Spans slice(size_t offset, size_t bytes) const {
    const size_t end = offset + available(offset, bytes);
    auto link = std::partition_point(links_.begin(), links_.end(),
                                     [&](const Link& each) { return each.end <= offset; });
    Spans spans;
    for (; offset < end; ++link) {
      const size_t rest = link->end - offset, taken = std::min(rest, end - offset);
      spans.push_back({link->span.data + (link->span.bytes - rest), taken});
      offset += taken;
    }
    return spans;
  }

 private:
  struct Link {
    Span span;
    size_t end;
  };
  SmallVector<Link, 2> links_;
};

}  // namespace nbdist
