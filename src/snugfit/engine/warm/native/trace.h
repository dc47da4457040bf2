// What a recorded step did and how it was planned, and the check of one op against that.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tensors.h"

namespace snugfit {

constexpr int NONE = -1;
constexpr int ELSEWHERE = -2;  // an autograd node that the call has not made

// How far an argument that is not a tensor may differ from the recorded one.
enum class Match { EQUAL, AT_MOST, ANY };
// What is done about an operand that code other than an op may write to during the call.
enum class Watch { NOTHING, CHECKSUM, COPY, READ_COPY };
enum class Action { REACH, REPLAY, FREE, TRANSFER };

struct Operand {
  int buffer = NONE;      // of the plan, for an activation or a page
  int external = NONE;    // among the user's own storages that kernels read
  bool is_read = true;    // false if the op takes only its shape and type
  bool is_logged = true;  // false if it is only read, by an op that is never replayed
  Watch watch = Watch::NOTHING;
  c10::DimVector sizes, strides;  // the largest sizes that the plan allows
  at::ScalarType dtype;
  c10::Device device = c10::kCPU;
  bool is_contiguous = false, is_dense = false;

  // Other strides may make a kernel copy it, which the plan has no room for.
  bool admits(const Tensor& t, bool exactly) const {
    if (!is_ordinary(t) || t.scalar_type() != dtype || t.device() != device) return false;
    if (exactly) return t.sizes().equals(sizes) && t.strides().equals(strides);
    return std::ranges::equal(t.sizes(), sizes, std::less_equal()) &&
           (t.is_contiguous() || (!is_contiguous && t.is_non_overlapping_and_dense() >= is_dense));
  }
};

// A write in place.
struct Change {
  int operand;
  int buffer;           // that then holds the activation; NONE for one of the user's tensors
  bool keeps_snapshot;  // of the user's old bytes, to replay from and to undo
};

inline bool is_none(const IValue& item) {
  return item.isNone() || (item.isTensor() && !item.toTensor().defined());
}

inline bool matches(const IValue& item, const IValue& recorded, Match match) {
  if (is_none(item) || is_none(recorded)) return is_none(item) == is_none(recorded);
  if (item.isTensor()) return is_operand(item) == recorded.isTensor();
  if (item.isList()) {
    auto same = [&](const IValue& a, const IValue& b) { return matches(a, b, match); };
    return recorded.isList() && std::ranges::equal(item.toListRef(), recorded.toListRef(), same);
  }
  if (match == Match::ANY) return item.isScalar() && recorded.isScalar();
  if (match == Match::AT_MOST && item.isInt() && recorded.isInt())
    return item.toInt() <= recorded.toInt();
  return item.isGenerator() ? item.isSameIdentity(recorded) : item == recorded;
}

template <class Items>
void prefetch_all(const Items& items) {
  auto* first = reinterpret_cast<const char*>(items.data());
  for (size_t at = 0; at < items.size() * sizeof(items[0]); at += 64) __builtin_prefetch(first + at);
}

struct TracedOp {
  c10::OperatorHandle op;
  Stack arguments;
  std::vector<Match> matching;
  std::vector<Operand> operands;
  std::vector<int> results;  // a buffer for each returned tensor, or NONE
  std::vector<Change> changes;
  int planned = NONE;  // its op in the plan; NONE for small integer work, which no plan lists
  int64_t settings = 0, allocates = 0;
  bool has_gradients = false, is_replayed_later = false;
  bool is_exact = false;      // its workspace may grow as its operands shrink
  bool needs_python = false;  // for its random state, or for a limit on its workspace
  // The overload that takes a generator, and where.
  std::optional<c10::OperatorHandle> with_generator;
  int generator_position = NONE;

  // A trace is too large for the cache, and this op is due once the present kernel has run.
  void prefetch() const {
    prefetch_all(arguments), prefetch_all(matching), prefetch_all(operands), prefetch_all(results);
  }

  bool admits(const c10::OperatorHandle& called, c10::ArrayRef<IValue> given) const {
    if (called != op) return false;
    if (planned != NONE &&
        (current_settings() != settings || at::GradMode::is_enabled() != has_gradients))
      return false;
    for (size_t at = 0; at < given.size(); ++at)
      if (!matches(given[at], arguments[at], matching[at])) return false;
    return true;
  }
};

// A tensor that autograd saves.
struct TracedSave {
  int position;  // how many ops come before it
  int buffer;    // NONE for one of the user's tensors
};

struct Trace {
  std::vector<TracedOp> ops;
  std::vector<TracedSave> saves;
  std::vector<std::pair<Action, int>> steps;
  std::vector<int> logged_as;  // by op of the plan, its place in `ops`
  std::vector<int> nodes;      // by autograd's sequence number in the call: an op of the plan
  std::vector<std::vector<int>> edges;  // likewise: the sequence numbers that its edges lead to
  std::vector<std::pair<int, int>> outputs;  // each buffer that is returned, and what it becomes
  std::vector<int64_t> buffer_bytes, external_bytes;
  int return_op = NONE, loss_op = NONE, node_count = 0;
  std::string complaint;  // for whoever reads a tensor that the plan has dropped
};

}  // namespace snugfit
