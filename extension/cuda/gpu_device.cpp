#include "cuda/gpu_device.h"

namespace nbdist {

void GpuDevice::copy(const Spans& spans, Byte* bucket, bool to_bucket) {
  if (spans.size() == 1 && spans[0].data == bucket) return;
  const size_t most = runtime_.most_pieces();
  std::vector<Piece> pieces;
  for (auto span = spans.begin(); span != spans.end(); pieces.clear()) {
    size_t bytes = 0;
    for (; span != spans.end() && pieces.size() < most; ++span) {
      if (span->bytes) pieces.push_back({span->data, bytes += span->bytes});
    }
    if (!bytes) return;
    runtime_.launch(CopyJob{bucket, bytes, static_cast<int>(pieces.size()), to_bucket},
                    pieces.data(), stream_);
    bucket += bytes;
  }
}

void GpuDevice::reduce(const Sources& from, Byte* to, size_t bytes, Reduction how) {
  ReduceJob job{{}, to, bytes, static_cast<int>(from.size()), false};
  uintptr_t addresses = reinterpret_cast<uintptr_t>(to);
  for (int rank = 0; rank < job.ranks; ++rank) {
    job.from[rank] = from[rank];
    addresses |= reinterpret_cast<uintptr_t>(from[rank]);
  }
  job.aligned = addresses % sizeof(Vector) == 0;
  runtime_.launch(job, how, stream_);
}

}  // namespace nbdist
