// The kernels' bodies, as functions of a thread's index. Threads never talk to each other, so a
// loop over the indices on a CPU computes what a launch does.
#pragma once

#include "core/arithmetic.h"
#include "core/spans.h"

namespace nbdist {

constexpr size_t kBlockThreads = 256;
constexpr size_t kWarpThreads = 32;
constexpr size_t kTileBytes = 4096;  // Of the bucket, for one warp.
constexpr int kMostGpuRanks = 64;

struct alignas(16) Vector {
  uint64_t low, high;
};

struct Piece {
  Byte* data;
  size_t end;  // In the bucket. It starts where the piece before it ends.
};

struct CopyJob {
  Byte* bucket;
  size_t bytes;
  int pieces;
  bool to_bucket;

  size_t threads() const { return divide_up(bytes, kTileBytes) * kWarpThreads; }
};

struct ReduceJob {
  const Byte* from[kMostGpuRanks];
  Byte* to;
  size_t bytes;
  int ranks;
  bool aligned;  // Every address, to a Vector.

  size_t threads() const { return divide_up(bytes, sizeof(Vector)); }
};

// One lane's share of a warp's copy, in Words between the first and last Word boundary.
template <class Word>
NBDIST_ANYWHERE void copy_words(Byte* to, const Byte* from, size_t bytes, size_t lane) {
  constexpr size_t kInFlight = 4;  // Loads made before the first store, to hide their latency.
  const size_t to_boundary = (0 - reinterpret_cast<uintptr_t>(to)) % sizeof(Word);
  const size_t head = to_boundary < bytes ? to_boundary : bytes;
  const size_t words = (bytes - head) / sizeof(Word), tail = head + words * sizeof(Word);
  if (lane < head) to[lane] = from[lane];
  if (tail + lane < bytes) to[tail + lane] = from[tail + lane];
  if (words == 0) return;

  Word* target = reinterpret_cast<Word*>(to + head);
  const Word* source = reinterpret_cast<const Word*>(from + head);
  size_t at = lane;
  for (; at + (kInFlight - 1) * kWarpThreads < words; at += kInFlight * kWarpThreads) {
    Word held[kInFlight];
    for (size_t i = 0; i < kInFlight; ++i) held[i] = source[at + i * kWarpThreads];
    for (size_t i = 0; i < kInFlight; ++i) target[at + i * kWarpThreads] = held[i];
  }
  for (; at < words; at += kWarpThreads) target[at] = source[at];
}

NBDIST_ANYWHERE void copy_widest(Byte* to, const Byte* from, size_t bytes, size_t lane) {
  const uintptr_t skew = reinterpret_cast<uintptr_t>(to) ^ reinterpret_cast<uintptr_t>(from);
  if (skew % sizeof(Vector) == 0) return copy_words<Vector>(to, from, bytes, lane);
  if (skew % 4 == 0) return copy_words<uint32_t>(to, from, bytes, lane);
  if (skew % 2 == 0) return copy_words<uint16_t>(to, from, bytes, lane);
  copy_words<Byte>(to, from, bytes, lane);
}

// Work is divided by place in the bucket, so it is even whatever the tensors' sizes.
NBDIST_ANYWHERE void copy_body(const CopyJob& job, const Piece* pieces, size_t thread) {
  size_t at = thread / kWarpThreads * kTileBytes;
  const size_t tile_end = at + kTileBytes < job.bytes ? at + kTileBytes : job.bytes;
  int index = 0;
  for (int last = job.pieces - 1; index < last;) {
    const int middle = (index + last) / 2;
    if (pieces[middle].end <= at) {
      index = middle + 1;
    } else {
      last = middle;
    }
  }
  for (; at < tile_end; ++index) {
    const size_t start = index ? pieces[index - 1].end : 0;
    const size_t end = pieces[index].end < tile_end ? pieces[index].end : tile_end;
    Byte *outside = pieces[index].data + (at - start), *inside = job.bucket + at;
    copy_widest(job.to_bucket ? inside : outside, job.to_bucket ? outside : inside, end - at,
                thread % kWarpThreads);
    at = end;
  }
}

template <class R, size_t count>
NBDIST_ANYWHERE void reduce_elements(const ReduceJob& job, size_t at) {
  using T = typename R::Element;
  struct alignas(count * sizeof(T)) Elements {
    T each[count];
  };
  typename R::Total totals[count];
  Elements elements = *reinterpret_cast<const Elements*>(job.from[0] + at);
  for (size_t i = 0; i < count; ++i) totals[i] = R::start(elements.each[i]);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int rank = 1; rank < job.ranks; ++rank) {
    elements = *reinterpret_cast<const Elements*>(job.from[rank] + at);
    for (size_t i = 0; i < count; ++i) totals[i] = R::add(totals[i], elements.each[i]);
  }
  for (size_t i = 0; i < count; ++i) elements.each[i] = R::finish(totals[i], job.ranks);
  *reinterpret_cast<Elements*>(job.to + at) = elements;
}

template <class R>
NBDIST_ANYWHERE void reduce_body(const ReduceJob& job, size_t thread) {
  constexpr size_t kElement = sizeof(typename R::Element);
  size_t at = thread * sizeof(Vector);
  const size_t end = at + sizeof(Vector);
  if (job.aligned && end <= job.bytes)
    return reduce_elements<R, sizeof(Vector) / kElement>(job, at);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (; at < end && at < job.bytes; at += kElement) reduce_elements<R, 1>(job, at);
}

}  // namespace nbdist
