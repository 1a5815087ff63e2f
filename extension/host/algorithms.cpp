#include "host/algorithms.h"

namespace nbdist {
namespace {

constexpr size_t kSmallBytes = 32 << 10;  // Up to here, a round saved beats arithmetic shared.

// The size of each rank's part of an outbox.
size_t part_bytes(const Rounds& rounds) {
  return round_down(rounds.layout().slot_bytes / rounds.size(), kLine);
}

size_t longest_of(const std::vector<Chain>& chains) {
  size_t longest = 0;
  for (const Chain& chain : chains) longest = std::max(longest, chain.size());
  return longest;
}

size_t total_of(const std::vector<Chain>& chains) {
  size_t total = 0;
  for (const Chain& chain : chains) total += chain.size();
  return total;
}

Sources inboxes(const Rounds& rounds, size_t offset) {
  Sources sources(rounds.size());
  for (int peer = 0; peer < rounds.size(); ++peer) sources[peer] = rounds.inbox(peer) + offset;
  return sources;
}

// One address for `spans`: their own if there is just one, or else `scratch`, once packed there.
const Byte* in_one_piece(Device& device, const Spans& spans, Byte* scratch) {
  if (spans.size() == 1) return spans[0].data;
  device.pack(spans, scratch);
  return scratch;
}

void reduce_into(Rounds& rounds, const Sources& from, const Spans& to, size_t bytes,
                 Reduction how) {
  if (to.size() == 1) return rounds.device().reduce(from, to[0].data, bytes, how);
  rounds.device().reduce(from, rounds.outbox(), bytes, how);
  rounds.device().unpack(rounds.outbox(), to);
}

void everyone_reduces_all(Rounds& rounds, const Chain& input, const Chain& output, Reduction how) {
  const size_t step = rounds.device().reduction_step(rounds.layout().slot_bytes);
  size_t at = 0;
  do {
    const Spans own = input.slice(at, step);
    rounds.offer(own, rounds.outbox_for(input.size()));
    rounds.exchange();
    if (const size_t bytes = output.available(at, step)) {
      Sources sources;
      for (int peer = 0; peer < rounds.size(); ++peer) {
        sources.push_back(rounds.inbox_for(peer, input.size()));
      }
      if (own.size() == 1) sources[rounds.rank()] = own[0].data;
      reduce_into(rounds, sources, output.slice(at, step), bytes, how);
    }
  } while ((at += step) < input.size());
}

// A reduce-scatter and an all-gather, overlapped. A member's own part of its outbox carries its
// result for the previous stretch, while the other parts carry its data for this one.
void each_reduces_a_part(Rounds& rounds, const Chain& input, const Chain& output, Reduction how) {
  Device& device = rounds.device();
  const int rank = rounds.rank(), size = rounds.size();
  const size_t part = std::min(part_bytes(rounds), round_up(divide_up(input.size(), size), kLine));
  const size_t stretch = part * size, own = part * rank, after = own + part;
  for (size_t at = 0; at < input.size() + stretch; at += stretch) {
    rounds.offer(input.slice(at, own), rounds.outbox());
    rounds.offer(input.slice(at + after, stretch - after), rounds.outbox() + after);
    rounds.exchange();
    for (int peer = 0; at && peer < size; ++peer) {
      device.unpack(rounds.inbox(peer) + peer * part,
                    output.slice(at - stretch + peer * part, part));
    }
    if (const size_t bytes = input.available(at + own, part)) {
      Sources sources = inboxes(rounds, own);
      sources[rank] = in_one_piece(device, input.slice(at + own, part), rounds.outbox() + own);
      device.reduce(sources, rounds.outbox() + own, bytes, how);
    }
  }
}

void fill_parts(Rounds& rounds, const std::vector<Chain>& inputs, size_t at, size_t part) {
  for (int peer = 0; peer < rounds.size(); ++peer) {
    if (peer == rounds.rank()) continue;
    rounds.offer(inputs[peer].slice(at, part), rounds.outbox() + peer * part);
  }
}

}  // namespace

void all_gather(Rounds& rounds, const Chain& input, const std::vector<Chain>& outputs) {
  const size_t step = rounds.layout().slot_bytes;
  rounds.announce_longest(input.size());
  rounds.device().expect_fresh_output(total_of(outputs));
  size_t at = 0;
  do {
    const Spans own = input.slice(at, step);
    rounds.offer(own, rounds.outbox_for(input.size()));
    rounds.exchange();
    for (int peer = 0; peer < rounds.size(); ++peer) {
      const bool direct = peer == rounds.rank() && own.size() == 1;  // No copy, if in place.
      rounds.device().unpack(direct ? own[0].data : rounds.inbox_for(peer, outputs[peer].size()),
                             outputs[peer].slice(at, step));
    }
  } while ((at += step) < rounds.longest());
}

void all_to_all(Rounds& rounds, const std::vector<Chain>& inputs,
                const std::vector<Chain>& outputs) {
  Device& device = rounds.device();
  const int rank = rounds.rank();
  const size_t part = part_bytes(rounds);
  rounds.announce_longest(longest_of(inputs));
  device.expect_fresh_output(total_of(outputs));
  size_t at = 0;
  do {
    fill_parts(rounds, inputs, at, part);
    rounds.exchange();
    const Byte* own = in_one_piece(device, inputs[rank].slice(at, part), rounds.outbox());
    device.unpack(own, outputs[rank].slice(at, inputs[rank].available(at, part)));
    for (int peer = 0; peer < rounds.size(); ++peer) {
      if (peer != rank)
        device.unpack(rounds.inbox(peer) + rank * part, outputs[peer].slice(at, part));
    }
  } while ((at += part) < rounds.longest());
}

void reduce_scatter(Rounds& rounds, const std::vector<Chain>& inputs, const Chain& output,
                    Reduction how) {
  const int rank = rounds.rank();
  const size_t part = part_bytes(rounds), longest = longest_of(inputs);
  size_t at = 0;
  do {
    fill_parts(rounds, inputs, at, part);
    rounds.exchange();
    if (const size_t bytes = output.available(at, part)) {
      Sources sources = inboxes(rounds, rank * part);
      sources[rank] = in_one_piece(rounds.device(), inputs[rank].slice(at, part), rounds.outbox());
      reduce_into(rounds, sources, output.slice(at, part), bytes, how);
    }
  } while ((at += part) < longest);
}

void all_reduce(Rounds& rounds, const Chain& input, const Chain& output, Reduction how) {
  if (rounds.size() <= 2 || input.size() <= kSmallBytes) {
    everyone_reduces_all(rounds, input, output, how);
  } else {
    each_reduces_a_part(rounds, input, output, how);
  }
}

}  // namespace nbdist
