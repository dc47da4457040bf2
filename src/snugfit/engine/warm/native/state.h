// What a warm step holds: its buffers, the user's storages, and the log of its ops.
//
// The user's code gets real tensors. When the plan drops one that the code still refers to, its
// storage becomes a placeholder, and later ops are given the plan's own copy in its place. Enough
// is logged to replay any op, and to hand the step over to the recorder at any point.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>

#include "guard.h"

namespace snugfit {

using torch::autograd::variable_list;

// What a step asks of Python.
struct Host {
  virtual ~Host() = default;
  virtual void transfer(int step) = 0;
  virtual void run(int op, bool is_replay) = 0;  // has to call `Step::run_pending`
  virtual void make_room(int64_t nbytes) = 0;
  virtual std::string begin_backward(int64_t arriving) = 0;  // returns why not, if not
  // `node` is about to run with `gradients`, if this is in a backward pass.
  virtual void deoptimize(const std::string& why, Node* node, const variable_list& gradients) = 0;
  virtual void all_released() = 0;
  virtual bool is_interrupted() = 0;
};

enum class Phase { FORWARD, PAUSED, BACKWARD, OVER };

// A storage that an op of this step has made, or a page, as the user's tensors see it.
struct Slot {
  c10::weak_intrusive_ptr<StorageImpl> seen;
  size_t nbytes;
  c10::Device device;
  int buffer;  // that holds its current value
  bool is_page = false, is_output = false;
  c10::SmallVector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, 4> tensors;
};

struct Buffer {
  Storage storage;  // while it is in memory
  int slot = NONE;
};

// One version of a storage of the user's.
struct External {
  Storage storage;
  c10::VariableVersion version_counter;
  int traced = NONE;
  bool is_overwritten = false;
  Storage snapshot;
  c10::SmallVector<Guard*, 1> guards;
};

struct LoggedOperand {
  Layout layout;
  int buffer = NONE, external = NONE;
  Guard* guard = nullptr;
};

struct LoggedOp {
  Stack arguments;  // with a dummy for each operand
  c10::SmallVector<LoggedOperand, 3> operands;
  c10::SmallVector<std::optional<std::pair<int, Layout>>, 1> results;  // with their buffers
};

inline std::vector<Tensor> live_tensors(const Slot& slot) {
  std::vector<Tensor> found;
  for (auto& weak : slot.tensors)
    if (Tensor t(weak.lock()); t.defined() && storage_of(t) == slot.seen._unsafe_get_target())
      found.push_back(std::move(t));
  return found;
}

class State {
 public:
  using Keys = ska::flat_hash_set<StorageImpl*>;

  State(std::shared_ptr<const Trace> traced, std::shared_ptr<Host> host, c10::Device device)
      : trace(std::move(traced)),
        host(std::move(host)),
        device(device),
        buffers(trace->buffer_bytes.size()) {
    log.reserve(trace->ops.size()), slots.reserve(buffers.size()), slot_at_.reserve(buffers.size());
  }

  const std::shared_ptr<const Trace> trace;
  std::shared_ptr<Host> host;
  const c10::Device device;
  Phase phase = Phase::FORWARD;
  Keys weights, inputs, shared;
  std::vector<Buffer> buffers;
  std::vector<Slot> slots;
  std::deque<External> externals;
  std::deque<Guard> guards;
  std::vector<LoggedOp> log;
  bool is_busy = false;  // a kernel or snugfit's own Python is running

  int slot_of(const Tensor& t) const {
    auto found = t.has_storage() ? slot_at_.find(storage_of(t)) : slot_at_.end();
    return found == slot_at_.end() ? NONE : found->second;
  }

  void add_page(int buffer, const Storage& page) { add_slot(buffer, page).is_page = true; }

  void track(const Tensor& t) {
    if (int slot = slot_of(t); slot != NONE && !slots[slot].is_page)
      slots[slot].tensors.emplace_back(t.getIntrusivePtr());
  }

  // Moves a buffer's memory to a storage that the user's tensors do not see.
  void hide(int buffer) {
    Buffer& it = buffers[buffer];
    if (!it.storage || it.slot == NONE || !is_seen_as(slots[it.slot], it.storage)) return;
    Storage own = placeholder(it.storage.nbytes(), it.storage.device(), &trace->complaint);
    swap_memory(*own.unsafeGetStorageImpl(), *it.storage.unsafeGetStorageImpl());
    it.storage = std::move(own);
  }

  // Returns the bytes that the step holds on its device, but for weights, pages, inputs and
  // outputs.
  int64_t in_memory() const {
    int64_t total = 0;
    auto count = [&](const Storage& it) { total += it && it.device() == device ? it.nbytes() : 0; };
    for (const Buffer& buffer : buffers)
      if (buffer.slot != NONE && !slots[buffer.slot].is_page) count(buffer.storage);
    for (const External& it : externals) {
      StorageImpl* key = it.storage.unsafeGetStorageImpl();
      if (it.is_overwritten)
        count(it.snapshot);
      else if (!weights.count(key) && !inputs.count(key))
        count(it.storage);
    }
    for (const Guard& guard : guards)
      if (guard.copy.defined()) count(guard.copy.storage());
    return total;
  }

 protected:
  Slot& add_slot(int buffer, const Storage& seen) {
    buffers[buffer].slot = slot_at_[seen.unsafeGetStorageImpl()] = slots.size();
    return slots.emplace_back(seen.getWeakStorageImpl(), seen.nbytes(), seen.device(), buffer);
  }

  // A weak reference keeps its object's bytes, which the next op could reuse while they are cached.
  void forget_if_unseen(int at) {
    Slot& slot = slots[at];
    if (!slot.seen.expired()) return;
    slot_at_.erase(slot.seen._unsafe_get_target());
    slot.seen.reset(), slot.tensors.clear();
  }

  static bool is_seen_as(const Slot& slot, const Storage& storage) {
    return slot.seen._unsafe_get_target() == storage.unsafeGetStorageImpl();
  }

  ska::flat_hash_map<StorageImpl*, int> slot_at_;
};

}  // namespace snugfit
