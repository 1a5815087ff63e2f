// A tensor whose elements do not lie in order, and a copy of it in which they do.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/spans.h"

namespace nbdist {

class Strided {
 public:
  // `strides` count elements, of `width` bytes each.
  Strided(Byte* data, size_t width, int dims, const int64_t* shape, const int64_t* strides)
      : data_(data), width_(width) {
    for (int dim = 0; dim < dims; ++dim) {
      if (shape[dim] != 1) dims_.push_back({shape[dim], strides[dim] * int64_t(width)});
    }
  }

  static bool takes(size_t width) { return width == 1 || width == 2 || width == 4 || width == 8; }

  bool is_expanded() const {
    return std::any_of(dims_.begin(), dims_.end(), [](Dim dim) { return !dim.step; });
  }
  void copy_to(Byte* plain) const { copy<true>(plain, data_, dims_.begin()); }
  void copy_from(Byte* plain) const { copy<false>(plain, data_, dims_.begin()); }

 private:
  struct Dim {
    int64_t size, step;
  };

  // Each of these gives the end of what it has copied in `plain`.
  template <bool kToPlain>
  Byte* copy(Byte* plain, Byte* own, const Dim* dim) const {
    if (dim + 1 != dims_.end()) {
      for (int64_t i = 0; i < dim->size; ++i) {
        plain = copy<kToPlain>(plain, own + i * dim->step, dim + 1);
      }
      return plain;
    }
    if (dim->step == int64_t(width_)) return copy_run<kToPlain>(plain, own, dim->size * width_);
    switch (width_) {
      case 1:
        return copy_row<kToPlain, 1>(plain, own, *dim);
      case 2:
        return copy_row<kToPlain, 2>(plain, own, *dim);
      case 4:
        return copy_row<kToPlain, 4>(plain, own, *dim);
      default:
        return copy_row<kToPlain, 8>(plain, own, *dim);
    }
  }

  template <bool kToPlain, size_t kWidth>
  static Byte* copy_row(Byte* plain, Byte* own, Dim dim) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < dim.size; ++i) {
      plain = copy_run<kToPlain>(plain, own + i * dim.step, kWidth);
    }
    return plain;
  }

  template <bool kToPlain>
  static Byte* copy_run(Byte* plain, Byte* own, size_t bytes) {
    std::memcpy(kToPlain ? plain : own, kToPlain ? own : plain, bytes);
    return plain + bytes;
  }

  Byte* data_;
  size_t width_;
  SmallVector<Dim, 4> dims_;  // Never none, or it would be in order.
};

}  // namespace nbdist
