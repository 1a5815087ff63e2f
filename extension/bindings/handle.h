// A group as Python holds it.
#pragma once

#include <nanobind/nanobind.h>

#include "host/group.h"

namespace nb = nanobind;

namespace nbdist {

// What a posted transfer needs until it ends.
struct Loan {
  nb::object tensor;
  Outcome outcome;
};

// Each call holds the group, so closing it from another thread never unmaps memory in use.
class Handle {
 public:
  Handle(const ControlBlock& control, std::shared_ptr<Memory> memory, Stream transfer_stream)
      : group_(std::make_shared<Group>(
            control, memory ? memory : std::make_shared<HostMemory>(control), transfer_stream)) {}
  Handle(const Handle&) = delete;
  ~Handle() { close(); }

  std::shared_ptr<Group> held() const {
    if (!group_) throw Aborted("the transport was closed");
    if (group_->in_forked_child()) throw Aborted("a forked child cannot use its parent's group");
    return group_;
  }

  bool is_closed() const { return !group_; }

  void abort() {
    if (group_ && !group_->in_forked_child()) group_->abort();
  }

  void close() {
    abort();
    // In a child, the parent's threads may have been in the middle of changing it.
    if (group_ && group_->in_forked_child()) new std::shared_ptr<Group>(std::move(group_));
    group_.reset();
    std::exchange(loans_, {});  // Freeing a tensor may run any code.
  }

  // Keeps the loan of a transfer that nobody holds, until a later one finds it ended.
  void keep(std::unique_ptr<Loan> loan) {
    if (!group_) return;
    const auto ended = std::partition(loans_.begin(), loans_.end(),
                                      [](const auto& each) { return !each->outcome.has_ended(); });
    const Loans freed(std::make_move_iterator(ended), std::make_move_iterator(loans_.end()));
    loans_.erase(ended, loans_.end());
    loans_.push_back(std::move(loan));
  }

 private:
  using Loans = std::vector<std::unique_ptr<Loan>>;

  std::shared_ptr<Group> group_;
  Loans loans_;
};

// All of a call on that group but its tensors.
struct Operation {
  nb::object handle;
  std::string name;
  uint64_t digest;
  int root;  // Or the peer.
  int64_t tag;
  std::vector<Reduction> reductions;
  std::vector<size_t> sends, receives;  // The bytes into which all_to_all_single cuts its tensors.
  std::optional<double> timeout;

  std::shared_ptr<Group> group() const { return nb::inst_ptr<Handle>(handle)->held(); }

  Transfer on(Span span) const { return {name == "send", root, tag, digest, span}; }

  Call on(const Spans& inputs, const Spans& outputs) const {
    Call call{name, digest, inputs, outputs, root, {}};
    for (const Reduction& each : reductions) call.reductions.push_back(each);
    if (!sends.empty()) {
      call.name = "all_to_all";
      call.inputs = cut(inputs.at(0), sends);
      call.outputs = cut(outputs.at(0), receives);
    }
    return call;
  }

 private:
  static Spans cut(Span whole, const std::vector<size_t>& sizes) {
    Spans spans;
    for (const size_t bytes : sizes) {
      if (bytes > whole.bytes) throw std::invalid_argument("The splits exceed the tensor.");
      spans.push_back({whole.data, bytes});
      whole = {whole.data + bytes, whole.bytes - bytes};
    }
    return spans;
  }
};

// The Python exception for one of the protocol's. Any other is thrown again.
nb::object python_error_for(const std::exception_ptr& thrown);

}  // namespace nbdist
