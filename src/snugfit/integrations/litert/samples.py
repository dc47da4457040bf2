"""Reads the data for calibration and for tests."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from snugfit.errors import InputError

Samples = tuple[torch.Tensor, ...]  # one for each input, with the samples along the first axis


def samples_of(data: Any, module: torch.nn.Module, what: str) -> Samples:
    """Returns the samples in one batch, or in an iterable of batches. A batch is a tensor or an
    array, or a tuple of them with one for each input."""
    is_batch = isinstance(data, torch.Tensor | np.ndarray | tuple | Mapping | str)
    given = [data] if is_batch or not isinstance(data, Iterable) else data
    batches = [_batch(it, what) for it in given]
    if not sum(len(batch[0]) for batch in batches):
        raise InputError(f"{what} has no samples")
    if len(shapes := {tuple(tuple(it.shape[1:]) for it in batch) for batch in batches}) > 1:
        raise InputError(f"the samples of {what} differ in shape: {sorted(shapes)[:2]}")
    samples = tuple(map(torch.cat, zip(*batches, strict=True)))
    try:
        inspect.signature(module.forward).bind(*samples)
    except TypeError as error:
        raise InputError(
            f"a batch of {what} has {len(samples)} tensors, which the module does not take "
            f"({error}). Give only its inputs, as in (x for x, _ in loader)."
        ) from None
    if not all(it.isfinite().all() for it in samples):
        raise InputError(f"{what} has values that are not finite")
    return samples


def _batch(batch: Any, what: str) -> Samples:
    parts = batch if isinstance(batch, tuple | list) and batch else [batch]
    if not all(isinstance(it, torch.Tensor | np.ndarray) and it.ndim for it in parts):
        raise InputError(
            f"{what} has to be a tensor or an array with the samples along its first axis, a tuple "
            "with one of those for each input, or an iterable of such batches"
        )
    if len(counts := {len(it) for it in parts}) > 1:
        raise InputError(f"the inputs of {what} differ in their numbers of samples: {counts}")
    return tuple(map(tensor_of, parts))


def tensor_of(values: Any) -> torch.Tensor:
    """Returns a tensor on the CPU, whose floats are float32."""
    is_tensor = isinstance(values, torch.Tensor)
    tensor: torch.Tensor = values.detach().cpu() if is_tensor else torch.tensor(np.array(values))
    return tensor.float() if tensor.is_floating_point() else tensor
