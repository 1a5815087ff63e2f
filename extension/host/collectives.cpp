#include "host/collectives.h"

#include <string>

#include "host/algorithms.h"

namespace nbdist {
namespace {

using Chains = std::vector<Chain>;

Chain joined(const Spans& spans, size_t first, size_t last) {
  Chain chain;
  for (size_t i = first; i < last; ++i) chain.append(spans.at(i));
  return chain;
}

Chain joined(const Spans& spans) { return joined(spans, 0, spans.size()); }

Chains one_each(const Rounds& rounds, const Spans& spans) {
  Chains chains(rounds.size());
  for (size_t rank = 0; rank < chains.size(); ++rank) chains[rank].append(spans.at(rank));
  return chains;
}

// For each rank, its equal share of every span.
Chains shares(const Rounds& rounds, const Spans& spans, size_t first, size_t last) {
  Chains chains(rounds.size());
  for (size_t i = first; i < last; ++i) {
    const size_t bytes = spans.at(i).bytes / chains.size();
    for (size_t rank = 0; rank < chains.size(); ++rank) {
      chains[rank].append({spans[i].data + rank * bytes, bytes});
    }
  }
  return chains;
}

Chains only_from(const Rounds& rounds, int root, const Spans& spans) {
  Chains chains(rounds.size());
  chains.at(root) = joined(spans);
  return chains;
}

// Coalesced tensors travel together for as long as their dtype stays the same.
template <class Reduce>
void for_each_run(const Call& call, Reduce reduce) {
  const Reductions& all = call.reductions;
  for (size_t first = 0, last = 0; first < all.size(); first = last) {
    while (last < all.size() && all[last].dtype == all[first].dtype &&
           all[last].op == all[first].op) {
      ++last;
    }
    reduce(first, last, all[first]);
  }
}

}  // namespace

void run_collective(Rounds& rounds, const Call& call) {
  const std::string_view name = call.name;
  const Spans &inputs = call.inputs, &outputs = call.outputs;
  const bool is_root = rounds.rank() == call.root;
  const auto nothing = [&] { return Chains(rounds.size()); };

  if (name == "barrier" || (inputs.empty() && outputs.empty())) {
    rounds.exchange();
  } else if (name == "all_reduce") {
    for_each_run(call, [&](size_t first, size_t last, Reduction how) {
      all_reduce(rounds, joined(inputs, first, last), joined(outputs, first, last), how);
    });
  } else if (name == "reduce") {
    all_reduce(rounds, joined(inputs), is_root ? joined(outputs) : Chain(), call.reductions.at(0));
  } else if (name == "broadcast") {
    all_gather(rounds, is_root ? joined(inputs) : Chain(),
               is_root ? nothing() : only_from(rounds, call.root, outputs));
  } else if (name == "all_gather") {
    all_gather(rounds, joined(inputs), one_each(rounds, outputs));
  } else if (name == "all_gather_single") {
    all_gather(rounds, joined(inputs), shares(rounds, outputs, 0, outputs.size()));
  } else if (name == "gather") {
    all_gather(rounds, joined(inputs), is_root ? one_each(rounds, outputs) : nothing());
  } else if (name == "scatter") {
    all_to_all(rounds, is_root ? one_each(rounds, inputs) : nothing(),
               only_from(rounds, call.root, outputs));
  } else if (name == "all_to_all") {
    const Chains sends = one_each(rounds, inputs), receives = one_each(rounds, outputs);
    rounds.announce_splits(sends, receives);
    all_to_all(rounds, sends, receives);
  } else if (name == "reduce_scatter") {
    reduce_scatter(rounds, one_each(rounds, inputs), joined(outputs), call.reductions.at(0));
  } else if (name == "reduce_scatter_single") {
    for_each_run(call, [&](size_t first, size_t last, Reduction how) {
      reduce_scatter(rounds, shares(rounds, inputs, first, last), joined(outputs, first, last),
                     how);
    });
  } else {
    throw std::invalid_argument("There is no collective called " + std::string(name) + ".");
  }
}

}  // namespace nbdist
