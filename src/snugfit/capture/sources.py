"""Inputs that are read, and outputs that are written, box by box."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit._torch import autograd, settings
from snugfit.capture import mapped
from snugfit.capture.kernel import Kernel
from snugfit.capture.operators import Operator, Treatment
from snugfit.capture.prediction import Fresh, Prediction
from snugfit.capture.rules.lowering import Lowering
from snugfit.capture.rules.table import Rule
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import Layout
from snugfit.capture.values import Ref, Value
from snugfit.errors import SourceError
from snugfit.graph import Kind, Site
from snugfit.graph.access import Box, Tile, extents, whole

WRITE = "a write of the output"


def is_source(item: Any) -> bool:
    """Returns whether it is a `RegionSource`, a `numpy.memmap`, or a chunked array like zarr's."""
    if isinstance(item, Tensor) or not (hasattr(item, "shape") and hasattr(item, "dtype")):
        return False
    return isinstance(item, np.memmap) or hasattr(item, "read") or hasattr(item, "chunks")


def resident_bytes(item: Any) -> int:
    """Returns the most RAM that an argument takes beside the boxes that are read from it."""
    return getattr(item, "resident_bytes", mapped.most_resident(item)) if is_source(item) else 0


def reads_a_source(kernel: Kernel) -> bool:
    return isinstance(kernel.op, _Reader)


def layout_of(source: Any, device: torch.device) -> Layout:
    try:
        shape = torch.Size(map(int, source.shape))
        dtype = _torch_type(source.dtype)
        stride = torch.empty(shape, device="meta").stride()
    except (TypeError, ValueError, RuntimeError) as error:
        described = f"shape {source.shape!r} and dtype {source.dtype!r}"
        raise TypeError(f"a {type(source).__name__} of {described} is no tensor: {error}") from None
    return Layout(dtype, shape, stride, 0, device)


def read_lazily(tape: Tape, source: Any) -> Tensor:
    """Returns a placeholder for a source, and records the kernel that fills it."""
    with settings.bare():
        reader = _Reader(source, layout_of(source, tape.device), tape.waits)
        return _record(tape, reader, "a read of the input", (), reader.layout, replayable=True)


def write_lazily(tape: Tape, tensor: Tensor, array: Any) -> Tensor:
    """Records the write. It is done when the placeholder that this returns is asked for."""
    with settings.bare():
        ref = Ref(tape.slot_of(tensor).value, Layout.of(tensor))
        receipt = Layout(torch.int64, torch.Size(), (), 0, tape.device)
        return _record(tape, Writer(array), WRITE, (ref,), receipt, False)


def record_transfer(tape: Tape, read: Callable[[], Tensor], name: str, layout: Layout) -> Tensor:
    """Returns a placeholder for what `read` loads, which needs no memory besides."""
    result = _record(tape, read, name, (), layout, replayable=True)
    tape.kernels[-1].prediction.workspace = 0
    return result


def _record(
    tape: Tape, op: Any, name: str, refs: tuple[Ref, ...], layout: Layout, replayable: bool
) -> Tensor:
    value = Value(layout.nbytes, Kind.ACTIVATION, layout)
    nbytes = max(tensor.nbytes for tensor in (layout, *(ref.layout for ref in refs)))
    made: Any = [Fresh(layout, layout.nbytes)]
    prediction = Prediction(hash((name, layout, nbytes)), made, None, 0, nbytes, nbytes)
    operator = Operator(name, Treatment.KERNEL, (), False, replayable, False)
    kernel = Kernel(
        *(op, operator, prediction, refs, {}, [ref.value for ref in refs], Site()),
        *(settings.current(), replayable, None, autograd.next_sequence() - 1),
        results=[value],
    )
    tape.kernels.append(kernel)
    return tape.placeholder(value)


class _Reader:
    """Reads one tile of a source, or all of it if called with no tile."""

    def __init__(self, source: Any, layout: Layout, waits: list[float]) -> None:
        self._source, self.layout, self._waits = source, layout, waits
        self.rule = Rule(self._lower, "")

    def _lower(self, cut: Lowering) -> None:
        shape = self.layout.shape
        results = [(cut.result, range(len(shape)))]
        # The source's own array, for this tile and for the next.
        cut.tile(self, shape, [], results, workspace=2 * self.layout.nbytes)

    def __call__(self, tile: Tile | None = None) -> Tensor:
        box = tile.box if tile else whole(self.layout.shape)
        return self._awaited(partial(self._read, box)).to(self.layout.device)

    def _awaited(self, read: Callable[[], Tensor]) -> Tensor:
        began, part = time.perf_counter(), read()
        self._waits.append(time.perf_counter() - began)
        return part

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "snugfit-source")  # it ends when this reader is dropped

    def ahead(self, tile: Tile) -> Callable[[], Sequence[Tensor]]:
        """Starts to read a tile, and leaves it to the loop to move that to the device."""
        future = self._thread.submit(self._read, tile.box)
        return lambda: [self._awaited(future.result)]

    def _read(self, box: Box) -> Tensor:
        source, slices = self._source, tuple(slice(*part) for part in box)
        asked = f"{type(source).__name__} was asked for the box [{_text(box)}] and"
        try:
            part = _copied(source.read(slices) if hasattr(source, "read") else source[slices])
        except Exception as error:
            raise SourceError(f"{asked} failed: {error!r}") from error
        if part.shape != extents(box) or part.dtype != self.layout.dtype:
            raise SourceError(
                f"{asked} returned shape {tuple(part.shape)} of {part.dtype}, where shape "
                f"{extents(box)} of {self.layout.dtype} was expected"
            )
        return part


def _copied(part: Any) -> Tensor:
    """Copies a box into memory that the budget counts, before the source reuses its buffer."""
    if isinstance(part, Tensor):
        return part.detach().clone(memory_format=torch.contiguous_format)
    part = np.asanyarray(part)
    own = torch.empty(part.shape, dtype=_torch_type(part.dtype), device="cpu")
    mapped.copy(own.numpy(), part)
    return own


def _torch_type(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    return torch.from_numpy(np.empty(0, np.dtype(dtype).newbyteorder("="))).dtype


class Writer:
    def __init__(self, array: Any) -> None:
        self._array = array
        self.rule = Rule(self._lower, "")

    def _lower(self, cut: Lowering) -> None:
        (ref,) = cut.kernel.args
        shape = ref.layout.shape
        operands, workspace = [(ref, range(len(shape)))], 4 * prod(shape) + ref.layout.nbytes
        cut.tile(self._write, shape, operands, [(cut.result, [])], workspace=workspace)

    def __call__(self, tensor: Tensor) -> Tensor:
        return self._write(Tile(whole(tensor.shape), ()), tensor)

    def _write(self, tile: Tile, part: Tensor) -> Tensor:
        plain = part.float() if part.dtype is torch.bfloat16 else part  # numpy has no such type
        box = tuple(slice(*extent) for extent in tile.box)
        try:
            if mapped.is_mapped(self._array):
                mapped.copy(self._array[*box, ...], plain.numpy(force=True))
            else:
                self._array[box] = plain.numpy(force=True)
        except Exception as error:
            name = type(self._array).__name__
            raise SourceError(
                f"writing the box [{_text(tile.box)}] to {name} failed: {error!r}"
            ) from error
        return torch.zeros((), dtype=torch.int64, device=part.device)


def _text(box: Box) -> str:
    return ", ".join(f"{start}:{stop}" for start, stop in box)
