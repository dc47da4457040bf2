"""Counts what FSDP allocates: unsharded weights and gradients, and the buffers of collectives."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import nn

from snugfit._torch.fsdp import Sizes, Unit
from snugfit.capture.tensors import bytes_by_storage
from snugfit.engine.footprint import PersistentMemory


class Peaks(NamedTuple):
    """The most bytes that FSDP takes, besides the shards of weights and gradients."""

    beside_activations: int
    at_the_ends: int  # of a step, when the outermost unit is gathered or reduced


class FsdpMemory:
    def __init__(
        self, units: Sequence[Unit], roots: Sequence[nn.Module], device: torch.device, copies: bool
    ) -> None:
        """`copies` is whether a collective makes a copy of its tensor, as Gloo's do."""
        self._units, self._device, self._copies = units, device, int(copies)
        spans = _spans(units, roots)
        self._outer = {
            unit: [it for it in units if it is not unit and spans[unit].start in spans[it]]
            for unit in units
        }
        self._is_outermost = {unit: self._encloses_the_rest(unit) for unit in units}
        self.update(trains=True)

    def _encloses_the_rest(self, unit: Unit) -> bool:
        """Returns whether it is a root, or a list such as tied embeddings and their head."""
        outer = self._outer
        rest = [it for it in self._units if it is not unit and it not in outer[unit]]
        may_be = not outer[unit] or (len(unit.modules) > 1 and bool(rest))
        return may_be and all(unit in outer[it] for it in rest)

    def update(self, trains: bool) -> None:
        """Reads FSDP's settings, which the program may change between any two calls."""
        self._trains = trains
        self._sizes = {unit: unit.sizes() for unit in self._units}
        if not trains:
            self._sizes = {unit: Sizes(it.weights, 0, 0, 0) for unit, it in self._sizes.items()}
        self._shards = {unit: unit.shards() for unit in self._units}
        self.peaks = self._peaks()

    def _peaks(self) -> Peaks:
        units, sizes = self._units, self._sizes
        inner = [unit for unit in units if not self._is_outermost[unit]]
        gathers = sorted((sizes[unit].weights for unit in inner if unit.ranks > 1), reverse=True)
        sums = sorted((sizes[unit].reduced for unit in inner), reverse=True)
        in_flight = sum(gathers[: max(unit.prefetches for unit in units)])
        in_flight += sum(sums[: max(unit.reductions_in_flight for unit in units)])
        kept = sum(map(self._kept, units))
        beside, ends = 0, 0
        for unit in units:
            outer = sum(map(self._running, self._outer[unit]))
            moving = max(self._gathering(unit), self._reducing(unit))
            if self._is_outermost[unit]:
                ends = max(ends, outer + moving)
                moving = self._gathering(unit) if self._trains and unit.ranks_after_forward else 0
            elif gathers:  # it starts the next one's all-gather while its own weights are there
                moving = max(moving, sizes[unit].weights + self._copies * gathers[0])
            beside = max(beside, outer + max(moving, self._running(unit)))
        return Peaks(kept + in_flight + beside, kept + in_flight + max(beside, ends))

    def _stays_unsharded(self, unit: Unit) -> bool:
        return not (unit.ranks_after_forward and (unit.reshards_after_backward or not self._trains))

    def _kept(self, unit: Unit) -> int:
        """Returns what it keeps while other units run."""
        sizes = self._sizes[unit]
        accumulated = 0 if unit.reduces_gradients else sizes.reduced
        if self._stays_unsharded(unit):
            return sizes.weights + accumulated
        is_partly_sharded = unit.ranks_after_forward < unit.ranks
        return is_partly_sharded * sizes.weights // unit.ranks_after_forward + accumulated

    def _running(self, unit: Unit) -> int:
        """Returns what it takes besides that, during its own passes."""
        sizes = self._sizes[unit]
        return sizes.weights * (not self._stays_unsharded(unit)) + sizes.gradients

    def _gathering(self, unit: Unit) -> int:
        weights = self._sizes[unit].weights
        if unit.ranks == 1:
            return weights * (1 + (not self._stays_unsharded(unit)))  # a shard may be cast first
        unsharded = weights * (not self._stays_unsharded(unit))
        return weights + max(unsharded, self._copies * weights, weights // unit.ranks)

    def _reducing(self, unit: Unit) -> int:
        sizes = self._sizes[unit]
        if not unit.reduces_gradients:
            return sizes.gradients
        result = sizes.reduced // unit.ranks + sizes.sharded_gradients
        freed = sizes.weights * (self._stays_unsharded(unit) and unit.reshards_after_backward)
        return sizes.reduced + max(sizes.gradients, self._copies * sizes.reduced + result) - freed

    def added_to(self, others: PersistentMemory, on_tape: Container[int]) -> PersistentMemory:
        """Adds FSDP's memory, except for the gradients `on_tape`, which plans count."""
        units, device = self._units, self._device
        weights = bytes_by_storage((it for unit in units for it in unit.gathered()), device)
        buffers = bytes_by_storage((it for unit in units for it in unit.buffers()), device)
        unsharded = (it for unit in units for it in unit.unsharded_gradients())
        gradients = bytes_by_storage(unsharded, device)
        planned = sum(nbytes for key, nbytes in gradients.items() if key in on_tape)
        held = sum((weights | buffers | gradients).values()) - planned
        most = max(self.peaks.beside_activations, held + planned)
        update = max(others.optimizer_workspace or 0, self.peaks.at_the_ends)
        return others._replace(
            weights=others.weights | dict.fromkeys(weights, 0),
            state=others.state + held,
            state_to_come=others.state_to_come + self._gradients_to_come() + most - held - planned,
            optimizer_workspace=max(0, update - most),
        )

    def _gradients_to_come(self) -> int:
        lacking = (
            unit
            for unit, shards in self._shards.items()
            if any(shard.requires_grad and shard.grad is None for shard in shards)
        )
        return sum(self._sizes[unit].sharded_gradients for unit in lacking)


def _spans(units: Sequence[Unit], roots: Sequence[nn.Module]) -> dict[Unit, range]:
    """Returns where each unit begins and ends, with modules taken to run in their own order."""
    order = {part: at for at, part in enumerate(nn.ModuleList(roots).modules())}
    spans = {}
    for unit in units:
        places = [order[it] for module in unit.modules for it in module.modules() if it in order]
        spans[unit] = range(min(places), max(places) + 1)
    return spans
