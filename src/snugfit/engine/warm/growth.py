"""Extrapolates the sizes of two recordings, so that one plan serves calls that go on growing.

Generation lengthens its cache of keys and values with each token, and a curriculum its sequences.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, prod
from operator import ne
from typing import Any

import torch

from snugfit.capture.prediction import Fresh
from snugfit.capture.tensors import Layout
from snugfit.engine.warm.recording import Memory, Recording
from snugfit.graph import Buffer, Kind

_LEAST_STEPS, _MOST_STEPS = 1 / 16, 256.0  # a step is the growth from one recording to the other
_DEGREE = 3  # bytes whose shape is not known are taken to be at most cubic in whatever grows
ALIGNMENT = 8  # elements, to which torch pads some operands
_PAD = torch.ops.aten.constant_pad_nd.default


class Growth:
    """How the sizes of a call have grown from one recording to the next."""

    def __init__(self, earlier: Recording, last: Recording) -> None:
        self._earlier, self._last = earlier, last
        self._degrees, self._growing = list[int](), list[tuple[int, int, int]]()
        pairs = zip(earlier.sizes, last.sizes, strict=True)
        # The first step, say, has no outputs of an earlier one to leave room for.
        is_alike = [*map(len, earlier.graph[:2])] == [*map(len, last.graph[:2])]
        self.exists = is_alike and earlier.sizes != last.sizes and all(a <= b for a, b in pairs)
        if self.exists:
            self._degrees = _degrees(earlier, last)
            self._growing = [
                (a.nbytes, b.nbytes, degree)
                for a, b, degree in self._buffers()
                if a.nbytes < b.nbytes and (last.nodes or b.kind.lasting)  # inference saves nothing
            ]

    def held_bytes(self, steps: float = 0) -> int:
        """Returns the bytes, some steps on, of what grows and is held throughout the call."""
        return sum(_bytes(a, b, steps, degree) for a, b, degree in self._growing)

    def within(self, room: float) -> Recording | None:
        """Returns the recording as it would be once it has grown by `room` bytes."""
        steps, most = _MOST_STEPS, self.held_bytes() + room
        while steps > _LEAST_STEPS and self.held_bytes(steps) > most:
            steps *= 0.9
        return self._after(steps) if self.exists and steps > _LEAST_STEPS else None

    def _buffers(self) -> Iterator[tuple[Buffer, Buffer, int]]:
        return zip(
            self._earlier.graph.buffers, self._last.graph.buffers, self._degrees, strict=True
        )

    def _after(self, steps: float) -> Recording:
        earlier, last = self._earlier, self._last
        ops = zip(earlier.graph.ops, last.graph.ops, strict=True)
        buffers = [
            b._replace(nbytes=_bytes(a.nbytes, b.nbytes, steps, n)) for a, b, n in self._buffers()
        ]
        limits = [
            b.arguments if a.arguments == b.arguments else _lengths(a.arguments, b.arguments, steps)
            for a, b in zip(earlier.ops, last.ops, strict=True)
        ]
        for at, op in enumerate(last.ops):
            if op.op is _PAD and op.results and limits[at] is not op.arguments:
                limits[at], nbytes = _most_padded(*limits[at])
                padded = buffers[op.results[0]]
                buffers[op.results[0]] = padded._replace(nbytes=max(padded.nbytes, nbytes))
        graph = last.graph._replace(
            buffers=tuple(buffers),
            ops=tuple(
                b._replace(workspace=_bytes(a.workspace, b.workspace, steps)) for a, b in ops
            ),
        )
        externals = zip(earlier.external_bytes, last.external_bytes, strict=True)
        memory, degree = zip(earlier.memory, last.memory, strict=True), _degree_of_inputs(last)
        return replace(
            last,
            graph=graph,
            external_bytes=[_bytes(*pair, steps, degree) for pair in externals],
            sizes=_lengths(earlier.sizes, last.sizes, steps),
            memory=Memory(*(_bytes(*pair, steps, degree) for pair in memory)),
            limits=limits,
        )


def _most_padded(layout: Layout, pad: Sequence[int], *rest: Any) -> tuple[tuple[Any, ...], int]:
    """Returns the largest arguments of a padding op, and the bytes of their result.

    Padding that aligns a length, as for an attention mask on a GPU, rises and falls as that grows.
    """
    most = tuple(max(it, ALIGNMENT) if it > 0 else it for it in pad)
    shape = [n + sum(most[2 * at : 2 * at + 2]) for at, n in enumerate(reversed(layout.shape))]
    return (layout, most, *rest), prod(shape) * layout.dtype.itemsize


def _degree_of_inputs(recording: Recording) -> int:
    """Their bytes are checked before a call, so a low guess costs only the use of the trace."""
    return _DEGREE if recording.nodes else 1


def _degrees(earlier: Recording, last: Recording) -> list[int]:
    """Returns, for each buffer, the power of the length with which its bytes grow."""
    buffers, of_inputs = last.graph.buffers, _degree_of_inputs(last)
    degrees = [of_inputs if buffer.kind is Kind.INPUT else _DEGREE for buffer in buffers]
    for a, b in zip(earlier.ops, last.ops, strict=True):
        if a.kernel and b.kernel:
            results = a.kernel.prediction.results, b.kernel.prediction.results
            for buffer, before, now in zip(b.results, *results, strict=False):
                if isinstance(before, Fresh) and isinstance(now, Fresh):
                    degrees[buffer] = sum(map(ne, before.layout.shape, now.layout.shape)) or _DEGREE
    for op in last.graph.ops:
        for buffer in op.writes:
            if (old := buffers[buffer].overwrites) is not None:
                degrees[buffer] = degrees[old]
    return degrees


def _bytes(before: int, now: int, steps: float, degree: int = _DEGREE) -> int:
    if now <= before:
        return now
    root, earlier_root = now ** (1 / degree), before ** (1 / degree)
    return ceil(float(root + steps * (root - earlier_root)) ** degree)


def _lengths(before: Any, now: Any, steps: float) -> Any:
    """Extrapolates the whole numbers in a nest of arguments, and the shapes of its tensors."""
    if isinstance(before, Layout) and isinstance(now, Layout):
        return now._replace(shape=_lengths(tuple(before.shape), tuple(now.shape), steps))
    if type(before) is type(now) is tuple and len(before) == len(now):
        return tuple(_lengths(a, b, steps) for a, b in zip(before, now, strict=True))
    return now + int(steps * max(0, now - before)) if type(before) is type(now) is int else now
