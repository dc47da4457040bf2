"""Chooses the tensors that are never stored: each loop that needs one recomputes its tile."""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from snugfit.planner.tiling.stages import Recipe, Staging, recipe_of
from snugfit.planner.tiling.study import Study

_MOST_USES = 3  # beyond this many loops, some tensor in between will be kept


class Thrift(NamedTuple):
    rent: float = 0.0  # seconds worth spending not to hold a byte for a later stage
    narrow: bool = False  # also charge for what is live beside it, which favours clean cuts


class Keeping:
    def __init__(self, study: Study) -> None:
        self._study = study
        staged = Staging(study, frozenset()).stages
        self._stage = {op: number for number, ops in enumerate(staged) for op in ops}
        self._optional = {op for op in study.order if self._is_optional(op)}
        self._uses: dict[int, set[int]] = defaultdict(set)  # the other stages that would read it
        self._lasting: set[int] = set()  # ops that a later stage may have to start from
        for op in reversed(study.order):
            self._find_uses(op)
        self._beside = self._live_bytes()

    def recomputed(self, thrift: Thrift, storable: int) -> frozenset[int]:
        """`storable` is the size of the largest tensor that has room anywhere."""
        study = self._study
        chosen: dict[int, Recipe] = {}
        for op in study.order:
            if op not in self._optional:
                continue
            recipe, uses = recipe_of(study, op, chosen), max(1, len(self._uses[op]))
            nbytes = sum(study.size[b] for b in study.ops[op].writes if study.readers[b])
            again = uses * sum(study.seconds[o] for o in recipe.ops)
            again += self._read_for(op, recipe) * study.read_price
            keep = nbytes * (study.write_price + uses * study.read_price)
            if op in self._lasting:
                keep += thrift.rent * (max(nbytes, self._beside[op]) if thrift.narrow else nbytes)
            is_homeless = nbytes > storable and op in self._lasting
            if again < keep or is_homeless or op < study.flow.graph.done:
                chosen[op] = recipe
        return frozenset(chosen)

    def _read_for(self, op: int, recipe: Recipe) -> int:
        """The bytes that its users read only to recompute it. The gradient of a normalisation
        reads its input anyway, so its output can be had there for nothing but arithmetic."""
        study, uses, total = self._study, self._uses[op], 0
        for buffer in filter(study.is_large, recipe.sources):
            anyway = {self._stage[reader] for reader in study.readers[buffer]}
            total += study.size[buffer] * (len(uses - anyway) if uses else 1)
        return total

    def _is_optional(self, op: int) -> bool:
        study = self._study
        writes = [buffer for buffer in study.ops[op].writes if buffer in study.writer]
        if op < study.flow.graph.done and self._is_only_for_later(op):
            return True
        fused = all((b, o) not in study.unfused for b in writes for o in study.readers[b])
        cutting = study.cuttings.get(op)
        return bool(cutting and not cutting.merges and study.ops[op].replayable and fused)

    def _is_only_for_later(self, op: int) -> bool:
        """Ops that have run are placed just before the first op that needs them."""
        study = self._study
        following = study.order[study.order.index(op) :]
        return study.is_later(next(o for o in following if o >= study.flow.graph.done))

    def _find_uses(self, op: int) -> None:
        study, uses = self._study, self._uses[op]
        for reader in (o for buffer in study.ops[op].writes for o in study.readers[buffer]):
            uses.add(self._stage[reader])
            if reader in self._optional and not study.ops[reader].flops:
                uses |= self._uses[reader]
            if reader in self._optional and reader in self._lasting:
                self._lasting.add(op)
        uses.discard(self._stage[op])
        if uses:
            self._lasting.add(op)
        self._uses[op] = set(sorted(uses)[:_MOST_USES])

    def _live_bytes(self) -> dict[int, int]:
        """After each op, the bytes that later ops of its own stage read."""
        study = self._study
        position = {op: at for at, op in enumerate(study.order)}
        change = [0] * (len(position) + 1)
        for buffer, op in study.writer.items():
            near = [o for o in study.readers[buffer] if self._stage[o] == self._stage[op]]
            if near and study.is_large(buffer):
                change[position[op]] += study.size[buffer]
                change[position[near[-1]]] -= study.size[buffer]
        return dict(zip(study.order, accumulate(change), strict=False))
