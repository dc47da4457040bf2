"""Private properties of tensors and storages."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import _C, Tensor, UntypedStorage
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["suggest_memory_format", "tree_leaves", "tree_map_only"]

_Untyped: Any = _C

# Most of these are bound directly, since a warm step calls them for each op.
key_of: Callable[[UntypedStorage], int] = attrgetter("_cdata")  # identifies a live storage
storage_key: Callable[[Tensor], int] = _Untyped._storage_address  # the same for all its views
storage_users: Callable[[int], int] = _C._storage_Use_Count  # counts C++ references, by key
# Unlike the method, this never flushes a recording.
storage_of: Callable[[Tensor], UntypedStorage] = _C.TensorBase.untyped_storage
to_numpy: Callable[[Tensor], Any] = _C.TensorBase.numpy  # likewise
address_of: Callable[[Tensor], int] = _C.TensorBase.data_ptr  # likewise
has_storage: Callable[[Tensor], bool] = _C._has_storage
version_of: Callable[[Tensor], int] = attrgetter("_version")  # counts its changes in place
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
is_copy_on_write: Callable[[Tensor], bool] = _Untyped._is_cow_tensor
lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone
storage_at: Callable[[int, torch.device, int], Any] = _C._construct_storage_from_data_pointer
swap_tensors: Callable[[Tensor, Tensor], None] = _C._swap_tensor_impl
set_conjugate, set_negative = _C._set_conj, _C._set_neg
# Makes C++ raise a message when it asks where the data of the storage with this key is.
tensor_users: Callable[[Any], int] = methodcaller("_use_count")  # Python's references count as one
is_view: Callable[[Tensor], bool] = methodcaller("_is_view")
# Whether it is the zero of forward-mode autograd, which has no memory.
is_zero_tensor: Callable[[Tensor], bool] = methodcaller("_is_zerotensor")
sparse_indices: Callable[[Tensor], Tensor] = methodcaller("_indices")  # also if it is uncoalesced
sparse_values: Callable[[Tensor], Tensor] = methodcaller("_values")
rebuild_tensor = torch._utils._rebuild_tensor_v2
rebuild_parameter = torch._utils._rebuild_parameter_with_state

# Private methods and properties, by the names under which `__torch_function__` sees them.
METADATA_METHODS = "_has_compatible_shallow_copy_type", "_is_view", "_is_zerotensor"
TYPED_STORAGE, SPARSE_VALUES, VERSION = "_typed_storage", "_values", "_version"
SHARE_CUDA = "_share_cuda_"  # the method of a storage that makes its handle for another process

# Exchanges the memory of two storages, under all of their tensors. None in older torch.
swap_memory: Callable[[UntypedStorage, UntypedStorage], None] | None = getattr(
    UntypedStorage, "_swap_data_ptr_", None
)


class _Thread(threading.local):
    may_forbid = True


_thread = _Thread()
_clear_access_error = getattr(_C, "_clear_storage_data_ptr_access_error_msg", None)


def forbid_access(key: int, message: str) -> None:
    if _thread.may_forbid:
        _C._set_storage_data_ptr_access_error_msg(key, message)


def allow_access(key: int) -> None:
    """Works for a storage that was made within `revocable_access`."""
    if _clear_access_error:
        _clear_access_error(key)


@contextmanager
def revocable_access() -> Iterator[None]:
    """Older torch cannot allow what it has forbidden, so there nothing is forbidden in here."""
    before, _thread.may_forbid = _thread.may_forbid, bool(_clear_access_error)
    try:
        yield
    finally:
        _thread.may_forbid = before


def unwrapped(tensor: Tensor) -> Tensor:
    """Returns the tensor inside the wrappers of `torch.func`'s transforms."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_typed_storage(dtype: torch.dtype) -> bool:
    """Returns whether `rebuild_tensor` can restore a tensor of this type."""
    return dtype not in torch.storage._new_dtypes()


def typed_storage(storage: UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class PromisedStorage(UntypedStorage):
    """A storage on the meta device, whose bytes `torch.save` gets from `read` as it writes them."""

    location: str
    read: Callable[[], UntypedStorage]

    def cpu(self) -> UntypedStorage:
        return self.read().cpu()  # type: ignore[no-any-return]

    def _write_file(self, *args: Any) -> None:
        """Writes the format that `pickle` gets."""
        self.read()._write_file(*args)
