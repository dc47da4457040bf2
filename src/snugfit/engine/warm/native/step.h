// One warm step as autograd meets it: saved tensors, the end of the call, and the backward pass.
#pragma once

#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "forward.h"

namespace snugfit {

class Step;

// What autograd keeps in place of a tensor that it saves.
struct Packed {
  std::shared_ptr<Step> step;
  Layout layout;
  c10::VariableVersion version_counter;
  uint32_t version;
  int slot = NONE;
  Tensor tensor;                   // if it is the user's
  std::shared_ptr<void> recorded;  // what the recorder packs, once it has taken over
  ~Packed();
};

inline Tensor saved_view(const Packed& it, const Storage& storage) {
  return with_counter(it.layout.on(storage), it.version_counter);
}

struct Root {
  WeakNode node;
  uint32_t port;
  Layout layout;
  c10::Device device;
};

class Step : public Forward, public std::enable_shared_from_this<Step> {
 public:
  using Forward::Forward;

  const uint64_t first_sequence = at::sequence_number::peek();
  std::vector<Root> roots;
  std::atomic<int> saves = 0;
  bool is_in_pass = false;

  // Returns null if the step has left its trace.
  std::shared_ptr<Packed> pack(const Tensor& t) {
    if (strayed_ || packed.size() == trace->saves.size() || !is_ordinary(t)) return nullptr;
    auto [position, buffer] = trace->saves[packed.size()];
    int slot = slot_of(t);
    if (position != int(log.size()) || buffer != (slot == NONE ? NONE : slots[slot].buffer))
      return nullptr;
    auto& counter = t.unsafeGetTensorImpl()->version_counter();
    auto made =
        std::make_shared<Packed>(shared_from_this(), Layout(t), counter, t._version(), slot);
    // A node that held its own result would never be freed.
    if (slot == NONE) made->tensor = t.grad_fn() ? saved_view(*made, t.storage()) : t;
    ++saves;
    packed.push_back(made);
    return made;
  }

  // Ends the forward pass, and returns the tensors that the user can see; or else why it cannot.
  std::variant<std::string, std::vector<Tensor>> finish(const std::vector<Tensor>& returned) {
    Bare bare;
    if (strayed_) return std::string(strayed_);
    if (log.size() < trace->ops.size() || packed.size() < trace->saves.size())
      return "it returns earlier than the trace";
    for (const Guard& guard : guards)
      if (guard.watch != Watch::READ_COPY && guard.has_changed())
        return "shared memory was written to";
    std::unordered_map<int, int> outputs(trace->outputs.begin(), trace->outputs.end());
    std::vector<Tensor> visible;
    for (Slot& slot : slots) {
      if (slot.is_page || !is_visible(slot)) continue;
      if (!outputs.count(slot.buffer)) return "the model keeps a tensor that the trace has dropped";
      std::ranges::copy(live_tensors(slot), std::back_inserter(visible));
    }
    std::vector<Tensor> all = visible;
    all.insert(all.end(), returned.begin(), returned.end());
    std::vector<Node*> found;
    if (!find_nodes(all, found)) return "its autograd graph differs from the trace";
    if (!advance(trace->return_op)) return "a tensor was changed in place";
    for (auto [old, output] : trace->outputs) materialize(old, output);
    for (auto& weak : packed)
      if (auto it = weak.lock(); it && it->slot != NONE && slots[it->slot].is_output)
        it->tensor = saved_view(*it, buffers[slots[it->slot].buffer].storage);
    for (auto [old, output] : trace->outputs) buffers[output].storage = {};
    for (Node* node : found) hook(node);
    for (const Tensor& t : all)
      if (is_ours(t.grad_fn().get()))
        roots.push_back({WeakNode(t.grad_fn()), uint32_t(t.output_nr()), Layout(t), t.device()});
    phase = Phase::PAUSED;
    advance(trace->loss_op);  // makes room for the first gradients; the first hook sees a failure
    return visible;
  }

  // Between the passes

  // Guards all that kernels have read. Returns the guards whose copies do not fit in `room`.
  std::vector<int> pause(int64_t room) {
    Bare bare;
    std::vector<int> order, lacking;
    for (size_t at = 0; at < guards.size(); ++at)
      if (applies(guards[at]) && guards[at].is_needed && !guards[at].copy.defined())
        order.push_back(at);
    std::ranges::stable_sort(order, {}, [&](int at) { return guards[at].copy_bytes(); });
    for (int at : order) {
      Guard& guard = guards[at];
      if (guard.copy_bytes() > room) {
        lacking.push_back(at);
        continue;
      }
      room -= guard.copy_bytes();
      if (guard.storage.device().is_cpu())
        guard.take_copy();
      else
        guard.wants_copy = true;
    }
    for (Guard& guard : guards)
      if (applies(guard)) guard.arm();
    return lacking;
  }

  // Returns those that `Guards.store_some` may choose: the smallest, and inputs.
  std::vector<int> worth_storing(const std::vector<int>& lacking, int64_t allowance) const {
    std::vector<int> found;
    for (int at : lacking)
      if ((allowance -= guards[at].copy_bytes()) >= 0 || is_unsaved_input(at)) found.push_back(at);
    return found;
  }

  // Whether the user is free to change it.
  bool is_unsaved_input(int guard) const {
    StorageImpl* key = guards[guard].storage.unsafeGetStorageImpl();
    return !weights.count(key) && std::ranges::none_of(packed, [&](auto& weak) {
      auto it = weak.lock();
      return it && it->tensor.defined() && storage_of(it->tensor) == key;
    });
  }

  NodePointer last_node() const { return last_node_ ? last_node_->first.lock() : nullptr; }

  void drop_copies() {
    for (Guard& guard : guards)
      if (guard.watch != Watch::READ_COPY) guard.copy.reset(), guard.wants_copy = false;
  }

  bool applies(const Guard& guard) const {
    return !externals[log[guard.op].operands[guard.operand].external].is_overwritten;
  }

  // The backward pass

  // Returns an undefined tensor if the plan does not have it ready.
  Tensor unpack(const Packed& it) const {
    if (phase != Phase::BACKWARD) return {};
    // Autograd leaves this check to whoever packs its saved tensors.
    TORCH_CHECK(
        it.version_counter.current_version() == it.version,
        "one of the variables needed for gradient computation has been modified by an inplace "
        "operation: it is at version ",
        it.version_counter.current_version(), "; expected version ", it.version, " instead.");
    if (it.tensor.defined()) return it.tensor;
    const Storage& storage = buffers[slots[it.slot].buffer].storage;
    return storage ? it.layout.on(storage) : Tensor();
  }

  // Waits for another thread's hook to return. No later one does anything.
  void stop() {
    std::lock_guard hold(in_hook_);
    phase = Phase::OVER;
  }

  void close() {
    log.clear(), externals.clear(), guards.clear(), buffers.clear(), slots.clear();
    slot_at_.clear(), nodes_.clear(), last_node_.reset(), roots.clear(), packed.clear();
  }

 private:
  // Ending the forward pass

  bool is_visible(const Slot& slot) const {
    if (slot.seen.expired()) return false;
    // A kernel in Python may have given it an object, which lives as long as it does.
    bool has_object = slot.seen._unsafe_get_target()->pyobj_slot()->load_pyobj();
    return int(slot.seen.use_count()) > has_object + is_seen_as(slot, buffers[slot.buffer].storage);
  }

  void materialize(int old, int output) {
    if (buffers[old].slot == NONE) return;
    Slot& slot = slots[buffers[old].slot];
    Storage data = std::exchange(buffers[old].storage, {});
    if (auto seen = slot.seen.lock(); seen && !is_seen_as(slot, data)) {
      swap_memory(*seen, *data.unsafeGetStorageImpl());
      data = Storage(std::move(seen));
    }
    buffers[output].storage = std::move(data);
    slot.buffer = output, slot.is_output = true;
  }

  bool is_ours(const Node* node) const {
    return node && node->sequence_nr() >= first_sequence && node->sequence_nr() != UINT64_MAX;
  }

  bool find_nodes(const std::vector<Tensor>& tensors, std::vector<Node*>& found) const {
    std::vector<bool> is_found(trace->nodes.size());
    auto add = [&](Node* node) {
      if (!is_ours(node)) return true;
      uint64_t at = node->sequence_nr() - first_sequence;
      if (at >= is_found.size() || trace->nodes[at] == NONE) return false;
      if (!is_found[at]) is_found[at] = true, found.push_back(node);
      return true;
    };
    // Without gradients, the nodes of autocast's cached weights are in no plan.
    if (!trace->node_count && !at::GradMode::is_enabled()) return true;
    for (const Tensor& t : tensors)
      if (!add(t.grad_fn().get())) return false;
    // Other edges, as after a `detach` that has gone, would hold other gradients.
    auto target = [&](const torch::autograd::Edge& edge) {
      Node* node = edge.function.get();
      return is_ours(node) ? int(node->sequence_nr() - first_sequence) : node ? ELSEWHERE : NONE;
    };
    for (size_t next = 0; next < found.size(); ++next) {
      const auto& edges = found[next]->next_edges();
      const auto& traced = trace->edges[found[next]->sequence_nr() - first_sequence];
      if (!std::ranges::equal(edges, traced, {}, target)) return false;
      for (const auto& edge : edges)
        if (!add(edge.function.get())) return false;
    }
    return int(found.size()) == trace->node_count;
  }

  // Following the backward pass

  struct Hook : torch::autograd::FunctionPreHook {
    Hook(std::weak_ptr<Step> step, Node* node) : step(std::move(step)), node(node) {}
    variable_list operator()(const variable_list& gradients) override {
      if (auto alive = step.lock(); alive && alive->phase != Phase::OVER)
        alive->before(node, gradients);
      return gradients;
    }
    std::weak_ptr<Step> step;
    Node* node;
  };

  void hook(Node* node) {
    node->add_pre_hook(std::make_unique<Hook>(weak_from_this(), node));
    nodes_.emplace_back(owner_of(node), node);
    if (!last_node_ || node->sequence_nr() < last_node_->second->sequence_nr())
      last_node_ = nodes_.back();
  }

  void before(Node* node, const variable_list& gradients) {
    std::unique_lock hold(in_hook_);
    std::string why = prepare(node, gradients);
    hold.unlock();
    if (!why.empty()) host->deoptimize(why, node, gradients);
  }

  // Returns why not, if the plan does not serve this pass.
  std::string prepare(Node* node, const variable_list& gradients) {
    Bare bare;
    int op = trace->nodes[node->sequence_nr() - first_sequence];
    if (phase == Phase::PAUSED)
      if (std::string why = begin_backward(node, gradients); !why.empty()) return why;
    if (phase != Phase::BACKWARD || op <= reached_ ||
        pass_ != torch::autograd::get_current_graph_task_id())
      return "autograd runs its nodes in another order";
    return advance(op) ? "" : "a tensor was changed in place";
  }

  std::string begin_backward(Node* first, const variable_list& gradients) {
    if (torch::autograd::get_current_graph_task_keep_graph() || at::GradMode::is_enabled())
      return "the backward pass keeps its graph";
    auto* running = torch::autograd::get_current_graph_task_nodes_in_graph();
    bool is_whole = torch::autograd::get_current_graph_task_exec_info()->empty();
    for (auto& [weak, node] : nodes_)
      is_whole &= weak.expired() || node == first || running->count(node);  // a root is not listed
    if (!is_whole) return "the backward pass leaves some nodes out";
    for (const Guard& guard : guards)
      if (guard.watch != Watch::READ_COPY && guard.has_changed())
        return "a tensor has changed since the call";
    drop_copies();
    Keys arriving;
    int64_t nbytes = 0;
    for (const Tensor& t : gradients)
      if (t.defined() && t.has_storage() && t.device() == device &&
          arriving.insert(storage_of(t)).second)
        nbytes += t.storage().nbytes();
    pass_ = torch::autograd::get_current_graph_task_id();
    phase = Phase::BACKWARD, is_in_pass = true;
    return host->begin_backward(nbytes);
  }

  std::vector<std::pair<WeakNode, Node*>> nodes_;
  std::optional<std::pair<WeakNode, Node*>> last_node_;  // to run
  std::recursive_mutex in_hook_;
  int pass_ = NONE;
};

inline Packed::~Packed() {
  // In a pass, the end of that pass tells the host. Ctrl-C would be lost in a destructor.
  if (step->phase != Phase::OVER && !--step->saves && !step->is_in_pass) step->host->all_released();
}

}  // namespace snugfit
