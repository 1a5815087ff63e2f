// How two elements combine. The CPU loops and the CUDA kernels share every line of it.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define NBDIST_ANYWHERE __host__ __device__ __forceinline__
#else
#define NBDIST_ANYWHERE inline __attribute__((always_inline))
#endif

namespace nbdist {

enum class Dtype {
  float16,
  bfloat16,
  float32,
  float64,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64
};
enum class Op { sum, product, min, max, avg, band, bor, bxor };

struct Reduction {
  Dtype dtype;
  Op op;
};

template <class To, class From>
NBDIST_ANYWHERE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The conversions round to nearest even, and have no branches, so that loops over them vectorise.
NBDIST_ANYWHERE uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0u - condition;
  return (yes & mask) | (no & ~mask);
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  NBDIST_ANYWHERE explicit BFloat16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    const uint32_t rounded = wide + 0x7fff + ((wide >> 16) & 1);
    bits = static_cast<uint16_t>(choose(value != value, 0x7fc00000, rounded) >> 16);
  }
  NBDIST_ANYWHERE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  uint16_t bits;

  Float16() = default;
  NBDIST_ANYWHERE explicit Float16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value), size = wide & 0x7fffffff;
    // Floats from 0.5 up are spaced like subnormal halves, so this addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t finite = choose(size < 0x38800000, subnormal, normal);
    const uint32_t beyond = choose(size > 0x7f800000, 0x7e00, 0x7c00);
    bits = static_cast<uint16_t>((wide >> 16 & 0x8000) | choose(size < 0x47800000, finite, beyond));
  }
  NBDIST_ANYWHERE explicit operator float() const {
    const uint32_t size = bits & 0x7fffu;
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(0x3f000000 + size) - 0.5f);
    const uint32_t normal = (size << 13) + choose(size < 0x7c00, kRebias, 2 * kRebias);
    return bit_cast<float>((bits & 0x8000u) << 16 | choose(size < 0x400, subnormal, normal));
  }
};

// Reduces elements of type T. Half types add up in float32, and integer averages in 64 bits.
template <class T, Op op>
struct Reducer {
  using Element = T;
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  using Total =
      std::conditional_t<std::is_class_v<T>, float,
                         std::conditional_t<std::is_integral_v<T> && op == Op::avg, Wide, T>>;

  static NBDIST_ANYWHERE Total start(T element) { return static_cast<Total>(element); }

  static NBDIST_ANYWHERE Total add(Total total, T element) {
    // Integers wrap around, which C++ defines only for unsigned ones.
    using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, Total>;
    const Total next = start(element);
    if constexpr (op == Op::sum || op == Op::avg) {
      return static_cast<Total>(static_cast<Wrapping>(total) + static_cast<Wrapping>(next));
    } else if constexpr (op == Op::product) {
      return static_cast<Total>(static_cast<Wrapping>(total) * static_cast<Wrapping>(next));
    } else if constexpr (op == Op::min) {
      return ((next < total) | (next != next)) ? next : total;  // NaN wins, as in torch.minimum.
    } else if constexpr (op == Op::max) {
      return ((next > total) | (next != next)) ? next : total;
    } else if constexpr (op == Op::band) {
      return total & next;
    } else if constexpr (op == Op::bor) {
      return total | next;
    } else {
      return total ^ next;
    }
  }

  static NBDIST_ANYWHERE T finish(Total total, int ranks) {
    return static_cast<T>(op == Op::avg ? total / static_cast<Total>(ranks) : total);
  }
};

template <class T, class Visitor>
void visit_op(Op op, Visitor& visitor) {
  if (op == Op::min) return visitor(Reducer<T, Op::min>{});
  if (op == Op::max) return visitor(Reducer<T, Op::max>{});
  if (op == Op::avg) return visitor(Reducer<T, Op::avg>{});
  if constexpr (std::is_integral_v<T> && std::is_signed_v<T>) {
    return visit_op<std::make_unsigned_t<T>>(op, visitor);  // The same bits, from half the code.
  } else {
    if (op == Op::sum) return visitor(Reducer<T, Op::sum>{});
    if (op == Op::product) return visitor(Reducer<T, Op::product>{});
    if constexpr (std::is_integral_v<T>) {
      if (op == Op::band) return visitor(Reducer<T, Op::band>{});
      if (op == Op::bor) return visitor(Reducer<T, Op::bor>{});
      if (op == Op::bxor) return visitor(Reducer<T, Op::bxor>{});
    }
    throw std::invalid_argument("Bitwise reductions need integers.");
  }
}

// Calls `visitor` with the Reducer for a dtype and an op.
template <class Visitor>
void visit(Reduction how, Visitor visitor) {
  switch (how.dtype) {
    case Dtype::float16:
      return visit_op<Float16>(how.op, visitor);
    case Dtype::bfloat16:
      return visit_op<BFloat16>(how.op, visitor);
    case Dtype::float32:
      return visit_op<float>(how.op, visitor);
    case Dtype::float64:
      return visit_op<double>(how.op, visitor);
    case Dtype::int8:
      return visit_op<int8_t>(how.op, visitor);
    case Dtype::int16:
      return visit_op<int16_t>(how.op, visitor);
    case Dtype::int32:
      return visit_op<int32_t>(how.op, visitor);
    case Dtype::int64:
      return visit_op<int64_t>(how.op, visitor);
    case Dtype::uint8:
      return visit_op<uint8_t>(how.op, visitor);
    case Dtype::uint16:
      return visit_op<uint16_t>(how.op, visitor);
    case Dtype::uint32:
      return visit_op<uint32_t>(how.op, visitor);
    case Dtype::uint64:
      return visit_op<uint64_t>(how.op, visitor);
  }
}

}  // namespace nbdist
