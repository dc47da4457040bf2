// Gives Python the log of a step that has been stopped, so that it can be put on the tape.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "step.h"

// Their headers take longer to compile than all the rest.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(IValue);
TORCH_PYTHON_API IValue toIValue(py::handle, const c10::TypePtr&, std::optional<int32_t>);
}  // namespace torch::jit

namespace snugfit {

class Export {
 public:
  // In the forward pass, the user's tensors become the recorder's placeholders.
  Export(std::shared_ptr<Step> stopped, bool is_forward) : step_(std::move(stopped)) {
    for (Slot& slot : step_->slots) {
      Storage seen(is_forward || slot.is_page ? slot.seen.lock()
                                              : c10::intrusive_ptr<StorageImpl>());
      if (seen && !is_placeholder(seen.unsafeGetStorageImpl())) step_->hide(slot.buffer);
      storages_.push_back(seen ? seen
                               : placeholder(slot.nbytes, slot.device, &step_->trace->complaint));
    }
  }

  // Returns them as a dispatch mode would get them, without those that have their defaults.
  std::pair<py::tuple, py::dict> arguments(int index) const {
    const TracedOp& traced = step_->trace->ops[index];
    int at = 0;
    Stack stack = with_operands(step_->log[index].arguments,
                                [&](const Tensor&) { return operand(index, at++); });
    py::list positional;
    py::dict named;
    size_t count = 0;
    for (size_t at = 0; at < stack.size(); ++at) {
      const c10::Argument& argument = traced.op.schema().arguments()[at];
      bool is_default = argument.default_value() && *argument.default_value() == stack[at];
      if (!argument.kwarg_only()) positional.append(converted(stack[at], argument));
      if (is_default) continue;
      if (argument.kwarg_only())
        named[argument.name().c_str()] = converted(stack[at], argument);
      else
        count = at + 1;
    }
    return {py::tuple(positional[py::slice(0, count, 1)]), named};
  }

  Tensor operand(int index, int at) const {
    const LoggedOperand& it = step_->log[index].operands[at];
    if (it.buffer != NONE) return on_buffer(it.layout, it.buffer);
    if (it.external == NONE)
      return shape_only(it.layout, step_->trace->ops[index].operands[at].device);
    const External& external = step_->externals[it.external];
    return with_counter(it.layout.on(external.storage), external.version_counter);
  }

  std::vector<std::optional<Tensor>> results(int index) const {
    std::vector<std::optional<Tensor>> found;
    for (auto& kept : step_->log[index].results)
      found.push_back(kept ? std::optional(on_buffer(kept->second, kept->first)) : std::nullopt);
    return found;
  }

  std::optional<Tensor> snapshot(int index, int at) const {
    const Storage& it = step_->externals[step_->log[index].operands[at].external].snapshot;
    return it ? std::optional(bytes_of(it)) : std::nullopt;
  }

  // For each: its first reader, whether it has changed, and its copy if so.
  std::vector<std::tuple<int, int, bool, std::optional<Tensor>>> guards() const {
    Bare bare;
    std::vector<std::tuple<int, int, bool, std::optional<Tensor>>> found;
    for (const Guard& it : step_->guards) {
      bool has_changed = it.has_changed(), has_copy = has_changed && it.copy.defined();
      found.emplace_back(it.op, it.operand, has_changed,
                         has_copy ? std::optional(it.copy) : std::nullopt);
    }
    return found;
  }

  void repack(const py::function& pack) const {
    for (auto& weak : step_->packed)
      if (auto it = weak.lock()) {
        Tensor t =
            it->tensor.defined() ? std::move(it->tensor) : saved_view(*it, storages_[it->slot]);
        it->recorded.reset(new py::object(pack(t, it->version)), delete_in_python<py::object>);
      }
  }

  std::vector<Tensor> visible() const {
    std::vector<Tensor> found;
    for (const Slot& slot : step_->slots)
      std::ranges::copy(live_tensors(slot), std::back_inserter(found));
    return found;
  }

  // Returns a placeholder for each output whose autograd node is alive.
  std::vector<Tensor> outputs() const {
    std::vector<Tensor> found;
    for (const Root& root : step_->roots)
      if (auto node = root.node.lock())
        torch::autograd::impl::set_gradient_edge(
            found.emplace_back(shape_only(root.layout, root.device)), {std::move(node), root.port});
    return found;
  }

 private:
  Tensor on_buffer(const Layout& layout, int buffer) const {
    return layout.on(storages_[step_->buffers[buffer].slot]);
  }

  static py::object converted(const IValue& item, const c10::Argument& argument) {
    c10::TypePtr type = argument.real_type();
    if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (item.isInt() && type->kind() == c10::TypeKind::ScalarTypeType)
      return py::cast(item.toScalarType());
    if (item.isInt() && type->kind() == c10::TypeKind::MemoryFormatType)
      return py::cast(item.toMemoryFormat());
    if (item.isInt() && type->kind() == c10::TypeKind::LayoutType)
      return py::reinterpret_borrow<py::object>(
          reinterpret_cast<PyObject*>(torch::getTHPLayout(item.toLayout())));
    return torch::jit::toPyObject(item);
  }

  std::shared_ptr<Step> step_;
  std::vector<Storage> storages_;  // by slot
};

}  // namespace snugfit
