// What differs among the releases of torch.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/headeronly/version.h>

#define SNUGFIT_HAS_MATERIALIZERS (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14)

namespace snugfit {

using torch::autograd::Node;
using NodePointer = decltype(torch::autograd::Edge::function);
using WeakNode = std::conditional_t<std::is_same_v<NodePointer, std::shared_ptr<Node>>,
                                    std::weak_ptr<Node>, c10::weak_intrusive_ptr<Node>>;

template <class Pointer = NodePointer, class Raw>
Pointer owner_of(Raw* node) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>)
    return node->shared_from_this();
  else
    return Pointer::reclaim_copy(node);
}

#if SNUGFIT_HAS_MATERIALIZERS

inline bool is_placeholder(const c10::StorageImpl* storage) {
  return storage->throw_on_immutable_data_ptr();
}

inline void swap_memory(c10::StorageImpl& one, c10::StorageImpl& other) { one.swap_data_ptr(other); }

#else

// No method reads or clears this private field, but an explicit instantiation may name it.
bool c10::StorageImpl::*forbids_access();
template <bool c10::StorageImpl::*field>
struct Reveal {
  friend bool c10::StorageImpl::*forbids_access() { return field; }
};
template struct Reveal<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

inline bool is_placeholder(const c10::StorageImpl* storage) { return storage->*forbids_access(); }

inline void swap_memory(c10::StorageImpl& one, c10::StorageImpl& other) {
  struct Fields {
    explicit Fields(c10::StorageImpl& it)
        : is_placeholder(std::exchange(it.*forbids_access(), false)),
          resizable(it.resizable()),
          nbytes(it.nbytes()),
          allocator(it.allocator()),
          data(it.set_data_ptr({})) {}

    void move_to(c10::StorageImpl& it) {
      it.*forbids_access() = is_placeholder;
      it.set_nbytes(nbytes), it.set_allocator(allocator), it.set_resizable(resizable);
      it.set_data_ptr_noswap(std::move(data));
    }

    bool is_placeholder, resizable;
    size_t nbytes;
    c10::Allocator* allocator;
    c10::DataPtr data;
  };
  Fields first(one), second(other);
  first.move_to(other), second.move_to(one);
}

#endif

}  // namespace snugfit
