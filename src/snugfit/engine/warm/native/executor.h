// Carries out the plan of a warm step: frees buffers, replays ops, and asks Python for transfers.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>

#include "state.h"

namespace snugfit {

class Executor : public State {
 public:
  using State::State;

  bool (*is_nearly_full)(int device, size_t nbytes) = nullptr;  // the allocator's own test
  int replays = 0;

  void run_pending(const std::optional<at::Generator>& generator) { pending_(generator); }

 protected:
  // Does all that comes before `op`. Returns false if a replay would read a changed tensor.
  bool advance(int op) {
    for (; reached_ < op; ++cursor_) {
      auto [action, subject] = trace->steps[cursor_];
      if (action == Action::REACH)
        reached_ = subject;
      else if (action == Action::FREE)
        free(subject);
      else if (action == Action::TRANSFER)
        host->transfer(subject);
      else if (!replay(trace->logged_as[subject]))
        return false;
    }
    return true;
  }

  void make_room(const TracedOp& traced) {
    if (is_nearly_full && is_nearly_full(device.index(), traced.allocates))
      host->make_room(traced.allocates);
  }

  // `keys` is empty for a replay, which no caller has dispatched.
  void call(const TracedOp& traced, int index, Stack& stack, DispatchKeySet keys) {
    // A kernel in Python may look at its operands' memory.
    bool was_busy = std::exchange(is_busy, true);
    auto restore = c10::make_scope_exit([&] { is_busy = was_busy; });
    auto dispatch = [&](const c10::OperatorHandle& op, Stack& items) {
      keys.empty() ? op.callBoxed(items) : op.redispatchBoxed(keys, &items);
    };
    if (!traced.needs_python && (!keys.empty() || current_settings() == traced.settings))
      return dispatch(traced.op, stack);
    Stack arguments = std::move(stack);
    pending_ = [&](const std::optional<at::Generator>& generator) {
      stack = arguments;
      if (!generator) return dispatch(traced.op, stack);
      if (*traced.with_generator != traced.op)
        stack.emplace(stack.begin() + traced.generator_position);
      stack[traced.generator_position] = *generator;
      dispatch(*traced.with_generator, stack);
    };
    host->run(index, keys.empty());
  }

  template <class Visit>
  static void for_results(Stack& items, Visit&& visit) {
    for (IValue& item : items) {
      if (!item.isTensorList()) {
        visit(item);
        continue;
      }
      Stack inner = item.toListRef().vec();
      for_results(inner, visit);
      for (size_t at = 0; at < inner.size(); ++at) item.toList().set(at, inner[at]);
    }
  }

  // Returns a result on a storage that is all its own, as the plan counts it.
  template <class Storages>
  static Tensor separate(Tensor t, Storages& taken) {
    bool has_slack = t.storage_offset() || t.storage().nbytes() > 2 * t.nbytes();
    if (std::ranges::count(taken, storage_of(t)) || (has_slack && t.is_non_overlapping_and_dense()))
      t = t.clone();
    taken.push_back(storage_of(t));
    return t;
  }

  int reached_ = NONE;  // the op of the plan that may now run

 private:
  void free(int buffer) {
    if (phase == Phase::FORWARD && buffers[buffer].storage.use_count() > 1) hide(buffer);
    buffers[buffer].storage = {};
    if (phase == Phase::FORWARD && buffers[buffer].slot != NONE)
      forget_if_unseen(buffers[buffer].slot);
  }

  bool is_intact(const LoggedOp& logged) const {
    return std::ranges::all_of(logged.operands, [&](const LoggedOperand& it) {
      if (it.buffer != NONE) return bool(buffers[it.buffer].storage);
      if (it.external == NONE || (it.guard && it.guard->watch == Watch::READ_COPY)) return true;
      const External& external = externals[it.external];
      return external.is_overwritten ? bool(external.snapshot)
                                     : !(it.guard && it.guard->has_changed());
    });
  }

  bool replay(int index) {
    const TracedOp& traced = trace->ops[index];
    const LoggedOp& logged = log[index];
    if (!is_intact(logged)) return false;
    make_room(traced);
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::AutoGradMode gradients(traced.has_gradients);
    c10::SmallVector<std::pair<int, Storage>, 2> spares;  // the user's tensor has had its update
    for (const Change& change : traced.changes)
      if (int external = logged.operands[change.operand].external; external != NONE)
        spares.emplace_back(external, cloned(externals[external].snapshot));
    c10::SmallVector<StorageImpl*, 4> taken;
    size_t at = 0;
    bool reads_input = false;
    Stack stack = with_operands(logged.arguments, [&](const Tensor&) {
      const LoggedOperand& operand = logged.operands[at];
      Tensor t = replayed_operand(operand, traced.operands[at++].device, spares);
      taken.push_back(storage_of(t));
      reads_input |= operand.guard && t.is_cpu() && !weights.count(storage_of(t));
      return t;
    });
    {
      [[maybe_unused]] WriteWatcher::Reading reading;
      call(traced, index, stack, {});
    }
    for (const LoggedOperand& it : logged.operands)
      if (it.guard) it.guard->after_reading(it.guard->storage);
    // Another thread may refill an input on the host while a kernel reads it.
    bool holds = !reads_input || is_intact(logged);
    for (const Change& change : traced.changes) {
      if (change.buffer == NONE) continue;
      Storage written = std::exchange(buffers[logged.operands[change.operand].buffer].storage, {});
      if (holds && !buffers[change.buffer].storage)
        buffers[change.buffer].storage = std::move(written);
    }
    at = 0;
    for_results(stack, [&](IValue& item) {
      auto& kept = logged.results[at++];
      if (holds && kept && !buffers[kept->first].storage)
        buffers[kept->first].storage = separate(item.toTensor(), taken).storage();
    });
    ++replays;
    return holds;
  }

  template <class Spares>
  Tensor replayed_operand(const LoggedOperand& it, c10::Device device, const Spares& spares) const {
    if (it.buffer != NONE) return it.layout.on(buffers[it.buffer].storage);
    if (it.external == NONE) return shape_only(it.layout, device);
    for (auto& [external, spare] : spares)
      if (external == it.external) return it.layout.on(spare);
    if (it.guard && it.guard->watch == Watch::READ_COPY) return it.guard->in_copy(it.layout);
    const External& external = externals[it.external];
    return it.layout.on(external.is_overwritten ? external.snapshot : external.storage);
  }

  std::function<void(const std::optional<at::Generator>&)> pending_;
  size_t cursor_ = 0;
};

}  // namespace snugfit
