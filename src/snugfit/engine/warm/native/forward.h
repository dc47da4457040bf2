// The forward pass of a warm step: runs each op at once, if it is the one that was traced.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "executor.h"

namespace snugfit {

class Forward : public Executor {
 public:
  using Executor::Executor;

  std::vector<std::weak_ptr<struct Packed>> packed;  // what autograd has saved so far

  // Runs the op on the stack. Returns why not, if the step has left its trace.
  std::string follow(const c10::OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
    if (strayed_) return strayed_;
    if (host->is_interrupted()) return "an interrupt";
    if (lacks_save()) return "autograd saves other tensors than in the trace";
    // A plan frees memory in the order of one stream.
    if (current_stream() != stream_) return "it changes the stream";
    Bare bare;
    size_t count = op.schema().arguments().size();
    auto given = torch::jit::last(stack, count);
    LoggedOp logged;
    if (!admits(op, given, logged))
      return "it calls " + op.schema().name() + " where the trace differs";
    const TracedOp& traced = trace->ops[log.size()];
    if (traced.planned != NONE && !advance(traced.planned)) return "a tensor was changed in place";
    strayed_ = "an op has failed";
    make_room(traced);
    if (log.size() + 1 < trace->ops.size()) trace->ops[log.size() + 1].prefetch();
    if (stack.size() == count) return run_first(traced, logged, keys, stack), "";
    Stack own = torch::jit::pop(stack, count);
    run_first(traced, logged, keys, own);
    std::ranges::move(own, std::back_inserter(stack));
    return {};
  }

  bool expects(const c10::OperatorHandle& op) const {
    return log.size() < trace->ops.size() && trace->ops[log.size()].op == op;
  }

  bool lacks_save() const {
    return packed.size() < trace->saves.size() &&
           trace->saves[packed.size()].position <= int(log.size());
  }

 protected:
  const char* strayed_ = nullptr;  // why, if an op that has run was not as traced

 private:
  c10::Stream current_stream() const {
    return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
  }

  bool admits(const c10::OperatorHandle& op, c10::ArrayRef<IValue> given, LoggedOp& logged) {
    if (log.size() == trace->ops.size()) return false;
    const TracedOp& traced = trace->ops[log.size()];
    bool holds = traced.admits(op, given);
    for_operands(given, [&](const Tensor& t) {
      if (!holds) return;
      const Operand& operand = traced.operands[logged.operands.size()];
      holds = operand.admits(t, traced.is_exact) &&
              bind(t, operand, logged.operands.emplace_back(Layout(t)));
    });
    for (const Change& change : traced.changes)
      if (holds && change.buffer == NONE)
        for (Guard* guard : externals[logged.operands[change.operand].external].guards)
          holds &= !guard->has_changed();
    return holds;
  }

  bool bind(const Tensor& t, const Operand& operand, LoggedOperand& logged) {
    if (!operand.is_read) return true;
    if (int slot = slot_of(t); slot != NONE)
      return (logged.buffer = slots[slot].buffer) == operand.buffer;
    StorageImpl* key = storage_of(t);
    if (operand.buffer != NONE || is_placeholder(key)) return false;
    if (!operand.is_logged) return true;
    auto [found, is_new] = external_at_.emplace(key, externals.size());
    if (is_new) externals.push_back({t.storage(), t.unsafeGetTensorImpl()->version_counter()});
    External& external = externals[logged.external = found->second];
    if (operand.external == NONE) return true;
    if (external.traced == NONE && !is_bound_[operand.external]) {
      if (!inputs.count(key) && int64_t(key->nbytes()) > trace->external_bytes[operand.external])
        return false;
      external.traced = operand.external, is_bound_[operand.external] = true;
    }
    bool is_unknown = t.is_cpu() && !weights.count(key) && !inputs.count(key);
    bool is_shared = is_unknown || !key->resizable() || shared.count(key);
    if (external.traced != operand.external || (is_shared && operand.watch == Watch::NOTHING))
      return false;
    for (Guard* guard : external.guards)
      if (guard->covers(logged.layout)) return !(logged.guard = guard)->has_changed();
    return true;
  }

  // Replaces the arguments by the op's results.
  void run_first(const TracedOp& traced, LoggedOp& logged, DispatchKeySet keys, Stack& arguments) {
    c10::SmallVector<std::pair<Tensor, Tensor>, 2> substitutes;
    c10::SmallVector<StorageImpl*, 4> taken;
    size_t at = 0;
    logged.arguments = with_operands(arguments, [&](const Tensor&) { return dummy(); });
    auto take = [&](const Tensor& t) { taken.push_back(storage_of(t)); };
    for_operands(arguments, take);
    if (std::ranges::any_of(taken, is_placeholder)) {
      arguments = with_operands(std::move(arguments), [&](const Tensor& t) {
        const LoggedOperand& operand = logged.operands[at++];
        if (!is_placeholder(storage_of(t))) return t;
        Tensor real = operand.buffer == NONE ? shape_only(operand.layout, t.device())
                                             : operand.layout.on(buffers[operand.buffer].storage);
        return take(real), substitutes.emplace_back(std::move(real), t).first;
      });
    }
    c10::SmallVector<Storage, 2> snapshots;
    for (const Change& change : traced.changes) {
      int external = logged.operands[change.operand].external;
      snapshots.push_back(change.keeps_snapshot ? cloned(externals[external].storage) : Storage());
    }
    call(traced, log.size(), arguments, keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, KEY));
    strayed_ = nullptr;
    for (size_t at = 0; at < traced.changes.size(); ++at)
      overwrite(traced.changes[at], logged, snapshots[at]);
    if (traced.planned != NONE) guard_operands(traced, logged);
    for_results(arguments, [&](IValue& item) {
      for (auto& [real, seen] : substitutes)
        if (item.isTensor() && item.toTensor().is_same(real) && !traced.changes.empty())
          item = seen;
      keep(traced, logged, item, taken);
    });
    log.push_back(std::move(logged));
  }

  template <class Storages>
  void keep(const TracedOp& traced, LoggedOp& logged, IValue& item, Storages& taken) {
    if (traced.planned == NONE) return;
    size_t at = logged.results.size();
    auto& kept = logged.results.emplace_back();
    int buffer = at < traced.results.size() ? traced.results[at] : NONE;
    if (buffer == NONE) return;
    if (!is_operand(item)) {
      if (trace->buffer_bytes[buffer]) strayed_ = "a result is missing";
      return;
    }
    Tensor t = separate(std::move(item).toTensor(), taken);
    if (t.device() == device && int64_t(t.storage().nbytes()) > trace->buffer_bytes[buffer])
      strayed_ = "a result is larger than planned";
    add_slot(buffer, t.storage()).tensors.emplace_back(t.getIntrusivePtr());
    buffers[buffer].storage = t.storage();
    kept.emplace(buffer, Layout(t));
    item = std::move(t);
  }

  void overwrite(const Change& change, const LoggedOp& logged, Storage snapshot) {
    const LoggedOperand& target = logged.operands[change.operand];
    if (change.buffer != NONE) {
      Buffer& old = buffers[target.buffer];
      buffers[change.buffer] = {std::exchange(old.storage, {}), old.slot};
      slots[old.slot].buffer = change.buffer;
      return;
    }
    External& old = externals[target.external];
    external_at_[old.storage.unsafeGetStorageImpl()] = externals.size();
    externals.push_back({old.storage, old.version_counter, old.traced});
    old.is_overwritten = true, old.snapshot = std::move(snapshot);
    for (Guard* guard : old.guards) guard->disarm();
  }

  void guard_operands(const TracedOp& traced, LoggedOp& logged) {
    for (size_t at = 0; at < logged.operands.size(); ++at) {
      LoggedOperand& operand = logged.operands[at];
      if (operand.external == NONE || !operand.layout.nbytes()) continue;
      External& external = externals[operand.external];
      if (external.is_overwritten) continue;
      if (!operand.guard) {
        operand.guard = &guards.emplace_back(external.storage, operand.layout, log.size(), at);
        external.guards.push_back(operand.guard);
      }
      Guard& guard = *operand.guard;
      guard.is_needed |= traced.is_replayed_later;
      guard.watch = std::max(guard.watch, traced.operands[at].watch);
      if (guard.watch != Watch::NOTHING) guard.arm();
      if (guard.watch >= Watch::COPY && !guard.copy.defined()) guard.take_copy();
    }
  }

  const c10::Stream stream_ = current_stream();
  std::vector<bool> is_bound_ =
      std::vector<bool>(trace->external_bytes.size());  // by external of the trace
  ska::flat_hash_map<StorageImpl*, int> external_at_;
};

}  // namespace snugfit
