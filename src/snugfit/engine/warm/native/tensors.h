// Tensors as views of storage, and the tensor operands among an op's boxed arguments.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "versions.h"

namespace snugfit {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::Storage;
using c10::StorageImpl;
using torch::jit::Stack;

// No kernel of torch uses this key, and it lies next to that of dispatch modes.
constexpr DispatchKey KEY = DispatchKey::Fake;
constexpr DispatchKeySet PYTHON_KEYS{DispatchKey::Python, DispatchKey::PythonTLSSnapshot};

// Within this, ops go past dispatch modes, the warm step and autocast.
struct Bare {
  c10::impl::ExcludeDispatchKeyGuard guard{PYTHON_KEYS.add(KEY) | c10::autocast_dispatch_keyset};
};

struct Layout {
  c10::DimVector sizes, strides;
  int64_t offset;
  caffe2::TypeMeta dtype;

  explicit Layout(const Tensor& t)
      : sizes(t.sizes()), strides(t.strides()), offset(t.storage_offset()), dtype(t.dtype()) {}
  Layout(int64_t start, int64_t stop)
      : sizes{stop - start}, strides{1}, offset(start), dtype(caffe2::TypeMeta::Make<uint8_t>()) {}

  bool operator==(const Layout&) const = default;
  int64_t nbytes() const { return c10::multiply_integers(sizes) * dtype.itemsize(); }
  int64_t start() const { return offset * dtype.itemsize(); }

  int64_t stop() const {
    int64_t last = offset;
    for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
    return nbytes() ? (last + 1) * dtype.itemsize() : 0;
  }

  Tensor on(Storage storage) const {
    DispatchKeySet keys(
        c10::computeDispatchKey(dtype.toScalarType(), at::kStrided, storage.device()));
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    return tensor;
  }
};

inline StorageImpl* storage_of(const Tensor& t) { return t.storage().unsafeGetStorageImpl(); }
inline Tensor bytes_of(const Storage& storage) { return Layout(0, storage.nbytes()).on(storage); }

// Returns a copy of a range of bytes. For a small one on the host, an op would cost far more.
inline Storage cloned(const Storage& storage, int64_t start, int64_t stop) {
  if (!storage.device().is_cpu() || stop - start > 64 << 10)
    return Layout(start, stop).on(storage).clone().storage();
  Storage copy(Storage::use_byte_size_t(), stop - start, c10::GetCPUAllocator(), true);
  auto* first = static_cast<const char*>(storage.data()) + start;
  std::copy_n(first, stop - start, static_cast<char*>(copy.mutable_data()));
  return copy;
}

inline Storage cloned(const Storage& storage) { return cloned(storage, 0, storage.nbytes()); }

// Returns a storage with a size and no memory. C++ that asks for its address gets `complaint`.
inline Storage placeholder(size_t nbytes, c10::Device device, const std::string* complaint) {
  Storage storage(Storage::use_byte_size_t(), nbytes, at::DataPtr(nullptr, device));
  if (complaint)
    storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        *complaint);
  return storage;
}

// Returns a tensor for an op that reads no data.
inline Tensor shape_only(const Layout& layout, c10::Device device) {
  return layout.on(placeholder(layout.stop(), device, nullptr));
}

// Stands for an operand in arguments that are kept.
inline const Tensor& dummy() {
  static const auto* tensor = new Tensor(shape_only(Layout(0, 0), c10::kCPU));
  return *tensor;
}

inline Tensor with_counter(Tensor t, const c10::VariableVersion& counter) {
  if (counter.enabled() && !t.is_inference()) t.unsafeGetTensorImpl()->set_version_counter(counter);
  return t;
}

// Whether it is nothing more than a strided view of a storage.
inline bool is_ordinary(const Tensor& t) {
  constexpr DispatchKeySet special{DispatchKey::Python, DispatchKey::Conjugate,
                                   DispatchKey::Negative, DispatchKey::ZeroTensor,
                                   DispatchKey::Functionalize};
  return t.layout() == at::kStrided && t.has_storage() && !t.key_set().has_any(special) &&
         !t.is_nested() && !t.is_quantized() && !t.is_meta();
}

// A Python number that was passed for a tensor is no operand.
inline bool is_operand(const IValue& item) {
  return item.isTensor() && item.toTensor().defined() &&
         !item.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

inline bool has_operands(const IValue& item) {
  return item.isList() && (item.isTensorList() || item.isOptionalTensorList());
}

template <class Visit>
void for_operands(c10::ArrayRef<IValue> items, Visit&& visit) {
  for (const IValue& item : items) {
    if (is_operand(item))
      visit(item.toTensor());
    else if (has_operands(item))
      for_operands(item.toListRef(), visit);
  }
}

// Returns the items with `replace(operand)` for each operand.
template <class Replace>
Stack with_operands(Stack items, Replace&& replace) {
  for (IValue& item : items) {
    if (is_operand(item)) {
      item = replace(item.toTensor());
    } else if (has_operands(item)) {
      c10::impl::GenericList list(item.toList().elementType());
      for (IValue& inner : with_operands(item.toListRef().vec(), replace)) list.push_back(inner);
      item = list;
    }
  }
  return items;
}

// Returns the global switches that change what a kernel computes, as one number.
inline int64_t current_settings() {
  auto& context = at::globalContext();
  int64_t packed = int(c10::get_default_dtype_as_scalartype());
  for (bool on : {context.userEnabledMkldnn(), context.userEnabledCuDNN(), context.benchmarkCuDNN(),
                  context.deterministicCuDNN(), context.deterministicAlgorithms()})
    packed = packed * 2 + on;
  for (auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN})
    for (auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV})
      packed = packed * 8 + int(context.float32Precision(backend, op));
  return packed;
}

}  // namespace snugfit
