#include "host/cpu_device.h"

#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace nbdist {
namespace {

constexpr size_t kBlock = 512;  // Elements whose running totals stay in the first-level cache.
constexpr size_t kUncachedBytes = 8 << 20;  // An output this large would only flush the caches.
// Between cores that share no cache, main memory is several times faster than the other core's
// cache. Between cores that share one, it is a sixth slower.
constexpr size_t kThroughMemoryBytes = 256 << 10;
constexpr size_t kCachedPieceBytes = 256 << 10;  // With two copies, within a second-level cache.

// Intel has one last-level cache for a socket. AMD has one for each die, which a virtual machine
// does not show, so the maker is the better guide.
bool cores_share_cache() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

void copy(Byte* to, const Byte* from, size_t bytes) {
  if (to != from && bytes) std::memmove(to, from, bytes);
}

// Writes without first reading what it overwrites, as an ordinary store would.
void copy_past_cache(Byte* to, const Byte* from, size_t bytes) {
#ifdef __x86_64__
  constexpr size_t kLine = 64, kShortest = 4096;
  if (bytes >= kShortest && (to + bytes <= from || from + bytes <= to)) {
    const size_t head = (0 - reinterpret_cast<uintptr_t>(to)) % kLine;
    const size_t tail = head + round_down(bytes - head, kLine);
    copy(to, from, head);
    for (size_t line = head; line < tail; line += kLine) {
      for (size_t at = line; at < line + kLine; at += sizeof(__m128i)) {
        const __m128i value = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), value);
      }
    }
    _mm_sfence();
    return copy(to + tail, from + tail, bytes - tail);
  }
#endif
  copy(to, from, bytes);
}

template <class R>
NBDIST_ANYWHERE void reduce_loop(const Sources& from, Byte* to, size_t bytes) {
  using T = typename R::Element;
  const int ranks = static_cast<int>(from.size());
  const size_t count = bytes / sizeof(T);
  const auto source = [&](int rank) { return reinterpret_cast<const T*>(from[rank]); };
  T* const result = reinterpret_cast<T*>(to);

  if (ranks == 2) {
    const T *first = source(0), *second = source(1);
#pragma omp simd  // `result` may equal a source, which would otherwise rule out vectors.
    for (size_t i = 0; i < count; ++i)
      result[i] = R::finish(R::add(R::start(first[i]), second[i]), 2);
    return;
  }
  typename R::Total totals[kBlock];
  for (size_t at = 0; at < count; at += kBlock) {
    const size_t length = std::min(kBlock, count - at);
    const T* first = source(0) + at;
    for (size_t i = 0; i < length; ++i) totals[i] = R::start(first[i]);
    for (int rank = 1; rank < ranks; ++rank) {
      const T* next = source(rank) + at;
      for (size_t i = 0; i < length; ++i) totals[i] = R::add(totals[i], next[i]);
    }
    for (size_t i = 0; i < length; ++i) result[at + i] = R::finish(totals[i], ranks);
  }
}

#ifdef __x86_64__
template <class R>
__attribute__((target("avx2"))) void reduce_avx2(const Sources& from, Byte* to, size_t bytes) {
  reduce_loop<R>(from, to, bytes);
}
#endif

template <class R>
void reduce_fastest(const Sources& from, Byte* to, size_t bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return reduce_avx2<R>(from, to, bytes);
#endif
  reduce_loop<R>(from, to, bytes);
}

}  // namespace

void CpuDevice::expect_fresh_output(size_t bytes) { bypass_cache_ = bytes >= kUncachedBytes; }

size_t CpuDevice::reduction_step(size_t slot_bytes) const {
  return cores_share_cache() ? std::min(slot_bytes, kCachedPieceBytes) : slot_bytes;
}

void CpuDevice::pack(const Spans& from, Byte* to) {
  for (const Span& span : from) {
    const bool through_memory =
        packs_for_peers_ && span.bytes >= kThroughMemoryBytes && !cores_share_cache();
    (through_memory ? copy_past_cache : copy)(to, span.data, span.bytes);
    to += span.bytes;
  }
}

void CpuDevice::unpack(const Byte* from, const Spans& to) {
  for (const Span& span : to) {
    (bypass_cache_ ? copy_past_cache : copy)(span.data, from, span.bytes);
    from += span.bytes;
  }
}

void CpuDevice::reduce(const Sources& from, Byte* to, size_t bytes, Reduction how) {
  visit(how, [&](auto reducer) { reduce_fastest<decltype(reducer)>(from, to, bytes); });
}

}  // namespace nbdist
