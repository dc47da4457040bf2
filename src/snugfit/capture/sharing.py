"""Finds the tensors of a call whose memory an array may share."""

import sys
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

from torch import Tensor, nn

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import key_of, storage_of, storage_users, tensor_users
from snugfit.capture import paged
from snugfit.capture.model_state import ModelState
from snugfit.capture.tensors import is_ordinary, is_plain, tensors_in
from snugfit.capture.values import Slot

# Without one of these, no array is on an accelerator, where each comparison makes the host wait.
_DEVICE_ARRAYS = "cupy", "warp", "numba.cuda"


def possibly_shared(model: ModelState, arguments: Any, slots: Mapping[int, Slot]) -> set[int]:
    """Returns the storage keys of such tensors. Call this before anything takes views of them.

    DLPack leaves no mark on a tensor that it exports, only a reference, so any other reference is
    taken to be one. Weights on memory that torch does not own are left out: most are from a file.
    """
    tensors = *tensors_in(arguments), *model.other_tensors, *model.buffers
    tensors += (*filterfalse(paged.owner_of, model.parameters),)  # a page has no memory to share
    found, has_device_arrays = set(), any(name in sys.modules for name in _DEVICE_ARRAYS)
    with no_torch_function():
        for tensor in tensors:
            if not (tensor.is_cpu or has_device_arrays):
                continue
            if not (is_plain(tensor) or (not nn.parameter.is_lazy(tensor) and is_ordinary(tensor))):
                continue
            storage = storage_of(tensor)
            key = key_of(storage)
            has_views = storage_users(key) > 2 + (slots[key].saves if key in slots else 0)
            is_foreign = not (storage.resizable() or isinstance(tensor, nn.Parameter))
            if has_views or is_foreign or may_be_exported(tensor):
                found.add(key)
    return found


def may_be_exported(tensor: Tensor, is_gradient: bool = False) -> bool:
    """Returns whether C++ holds a tensor that needs no gradient, as DLPack refuses others."""
    return not tensor.requires_grad and tensor_users(tensor) > 1 + is_gradient
