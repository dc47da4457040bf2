"""Tensors as views of storage, and placeholders: plain tensors whose data does not exist yet."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch import autograd, profiling
from snugfit._torch.dispatch import DispatchKey, excluding, no_dispatch_modes, no_torch_function
from snugfit._torch.tensors import (
    allow_access,
    forbid_access,
    has_storage,
    is_zero_tensor,
    key_of,
    set_conjugate,
    set_negative,
    sparse_indices,
    sparse_values,
    storage_at,
    storage_key,
    storage_of,
    storage_users,
    swap_memory,
    tree_map_only,
    unwrapped,
)
from snugfit.capture import aliases
from snugfit.garbage_collector import all_objects

NO_DATA = (
    "snugfit has not computed this tensor. Either the forward pass that made it failed, or its "
    "memory was read without an op, by an extension or another thread. In that case, call "
    "`tensor.data_ptr()` first, in the thread that runs the model."
)
_PLAIN, _STRIDED = frozenset((Tensor, torch.nn.Parameter)), torch.strided
_BY_ROWS = Tensor.crow_indices, Tensor.col_indices, Tensor.values
_BY_COLUMNS = Tensor.ccol_indices, Tensor.row_indices, Tensor.values
_COMPRESSED = {
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), _BY_ROWS),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), _BY_COLUMNS),
}
_ATOMS = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device))
_DEEPEST_SEARCH = 6  # containers within containers


@lru_cache(1024)
def _first_seen(layout: "Layout") -> "Layout":
    return layout


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    device: torch.device
    conjugate: bool = False
    negative: bool = False

    @staticmethod
    def of(t: Tensor) -> "Layout":
        fields = t.dtype, t.shape, t.stride(), t.storage_offset(), t.device, t.is_conj(), t.is_neg()
        return tuple.__new__(Layout, fields)  # a third quicker, for each operand of each op

    @staticmethod
    def interned(t: Tensor) -> "Layout":
        """Like `of`, for a layout that is kept. The ops of a long step have few different ones."""
        return _first_seen(Layout.of(t))

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Layout":
        stride = tuple([prod(shape[axis + 1 :]) or 1 for axis in range(len(shape))])
        return Layout(dtype, torch.Size(shape), stride, 0, device)

    @property
    def span(self) -> int:
        """The bytes of storage that it needs."""
        dtype, shape, stride, offset = self[:4]
        last: int = sum(map(mul, shape, stride)) - sum(stride)
        return 0 if 0 in shape else (offset + last + 1) * dtype.itemsize

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of a dense copy."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self._is_dense_in(range(len(self.shape)))

    @property
    def is_channels_last(self) -> bool:
        rank = len(self.shape)
        return rank in (4, 5) and self._is_dense_in((0, *range(2, rank), 1))

    def _is_dense_in(self, order: Sequence[int]) -> bool:
        expected = 1
        for axis in reversed(order):
            if self.shape[axis] > 1 and self.stride[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def same_addresses(self, other: "Layout") -> bool:
        if (self.dtype, self.shape, self.offset) != (other.dtype, other.shape, other.offset):
            return False
        strides = zip(self.shape, self.stride, other.stride, strict=True)
        return all(size == 1 or mine == theirs for size, mine, theirs in strides)

    def on(self, storage: UntypedStorage) -> Tensor:
        dtype, shape, stride, offset, device, conjugate, negative = self
        tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, stride)
        return self._signed(tensor) if conjugate or negative else tensor

    def within(self, placeholder: Tensor) -> Tensor:
        """Returns this view of a placeholder's storage, which `on` refuses for having no data."""
        if placeholder.dtype != self.dtype:
            count = storage_of(placeholder).nbytes() // placeholder.itemsize
            raw = placeholder.as_strided((count,), (1,), 0).view(torch.uint8)
            placeholder = raw[: len(raw) - len(raw) % self.dtype.itemsize].view(self.dtype)
        return self._signed(placeholder.as_strided(self.shape, self.stride, self.offset).data)

    def placeholder(self, nbytes: int, complaint: str | None = NO_DATA) -> Tensor:
        storage: Any = storage_at(0, self.device, nbytes)
        tensor = self.on(storage)
        if complaint:
            forbid_access(key_of(storage), complaint)
        return tensor

    def _signed(self, tensor: Tensor) -> Tensor:
        if self.conjugate or self.negative:
            set_conjugate(tensor, self.conjugate)
            set_negative(tensor, self.negative)
        return tensor


def has_data(storage: UntypedStorage) -> bool:
    """Returns whether a storage has memory behind it, which a placeholder's does not."""
    try:
        return bool(storage.data_ptr()) or not storage.nbytes()
    except RuntimeError:
        return False


def guard_address(tensor: Tensor, is_guarded: bool) -> None:
    """Sets whether C++ gets an error or a null pointer for a placeholder's address."""
    if not is_guarded:
        allow_access(storage_key(tensor))
    else:
        forbid_access(storage_key(tensor), NO_DATA)


def new_storage(nbytes: int, device: torch.device) -> UntypedStorage:
    """Allocates a storage with the allocator that tensors use, unlike `UntypedStorage(nbytes)`."""
    with no_dispatch_modes():
        return storage_of(torch.empty(nbytes, dtype=torch.uint8, device=device))


def cloned(storage: UntypedStorage) -> UntypedStorage:
    copy = new_storage(storage.nbytes(), storage.device)
    with no_dispatch_modes():
        copy.copy_(storage)
    return copy


def is_ordinary(tensor: Tensor) -> bool:
    """Returns whether a tensor is nothing more than a strided view of a storage."""
    return (
        (type(tensor) in _PLAIN or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__)
        and tensor.layout is _STRIDED
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not is_zero_tensor(tensor)
        and has_storage(tensor)
    )


def is_sparse(tensor: Tensor) -> bool:
    """Unlike `Tensor.is_sparse`, this is true of the compressed layouts too."""
    return tensor.is_sparse or tensor.layout in _COMPRESSED


def storages_in(tensor: Tensor) -> list[UntypedStorage]:
    """Returns the storages behind any tensor, sparse ones and wrapper subclasses included."""
    if is_ordinary(tensor):
        return [storage_of(tensor)]
    if tensor.is_sparse:
        return [storage_of(sparse_indices(tensor)), storage_of(sparse_values(tensor))]
    if tensor.layout in _COMPRESSED:
        with torch.no_grad():
            return [storage_of(part(tensor)) for part in _COMPRESSED[tensor.layout]]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    parts = (getattr(tensor, name) for name in names)  # a `DTensor` lists its mesh too
    return [storage for it in parts if isinstance(it, Tensor) for storage in storages_in(it)]


def version_counter_of(tensor: Tensor) -> Tensor | None:
    """Returns a tensor that shares the version counter, and keeps no activation alive."""
    if tensor.is_inference():
        return None
    if type(tensor) is torch.nn.Parameter:
        return tensor
    # Inside a dispatch mode, the layer that shares the count is switched off.
    sharing = excluding(DispatchKey.ADInplaceOrView, False)
    with no_dispatch_modes(), no_torch_function():
        with sharing:
            version_counter = tensor.detach()
        version_counter.data = _no_elements(tensor.dtype, tensor.device)
    return version_counter


@cache
def _no_elements(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def fill(shell: UntypedStorage, data: UntypedStorage, views: Iterable[Tensor]) -> UntypedStorage:
    """Gives data to the placeholders on `shell`. Returns the storage that they now use."""
    if swap_memory:
        swap_memory(shell, data)
        return shell
    # Older torch cannot fill a storage, so each tensor is pointed at the other one.
    key = key_of(shell)

    def repoint(tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if is_ordinary(tensor) and storage_key(tensor) == key:
                with torch.inference_mode(tensor.is_inference()), profiling.hidden():
                    tensor.data = Layout.of(tensor).on(data)

    repoint(views)
    if storage_users(key) > 1:
        repoint(tensors_on({key})[key])
    return data


def tensors_on(keys: Container[int]) -> dict[int, list[Tensor]]:
    """Returns all Python tensors on these storages, by a slow scan of every object."""
    found = defaultdict(list)
    with no_torch_function():  # other people's subclasses may refuse any question
        for item in all_objects():
            if issubclass(type(item), Tensor) and is_ordinary(item) and storage_key(item) in keys:
                found[storage_key(item)].append(item)
    return found


def tensors_in(nest: Any, depth: int = _DEEPEST_SEARCH) -> Iterator[Tensor]:
    """Yields the tensors in containers, and in plain objects such as a key-value cache."""
    if isinstance(nest, Tensor):
        yield nest
    elif depth and not isinstance(nest, (torch.nn.Module, type)):
        if not isinstance(nest, (list, tuple, dict)):
            nest = getattr(nest, "__dict__", ())
        for item in nest.values() if isinstance(nest, dict) else nest:
            if type(item) is Tensor:
                yield item
            elif type(item) not in _ATOMS:
                yield from tensors_in(item, depth - 1)


def map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    return tree_map_only(Tensor, function, nest)


def is_plain(tensor: Tensor) -> bool:
    """Returns quickly whether a tensor is a strided `Tensor` or `Parameter`, and no subclass."""
    return type(tensor) in _PLAIN and tensor.layout is _STRIDED


def bytes_by_storage(tensors: Iterable[Tensor], device: torch.device) -> dict[int, int]:
    """Returns each storage's bytes; 0 for one that only the user's alias keeps from paging."""
    storages: list[UntypedStorage] = []
    is_transforming = autograd.is_transforming()
    with no_torch_function():
        for tensor in tensors:
            tensor = unwrapped(tensor) if is_transforming else tensor
            if type(tensor) in _PLAIN and tensor.layout is _STRIDED:
                if tensor.device == device:
                    storages.append(storage_of(tensor))
            elif not torch.nn.parameter.is_lazy(tensor) and tensor.device == device:
                storages += storages_in(tensor)
    found = dict(zip(map(key_of, storages), map(UntypedStorage.nbytes, storages), strict=True))
    return found | {key: 0 for key in aliases.unpaged if key in found}
