"""What a checkpoint holds of a model and an optimizer, and how it goes into others."""

from collections.abc import Iterator
from itertools import chain
from math import gcd, lcm
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.capture.tensors import is_ordinary
from snugfit.checkpoint.distributed.archive import Archive, packed, unpacked
from snugfit.checkpoint.shards import listed
from snugfit.distributed.parallel.pieces import assembled, overwrite, pages_of, spans
from snugfit.distributed.parallel.shards import RowSharding, is_per_row, sharding_of

Entries = dict[str, Tensor | bytes]
_OUTLINE = "outline"  # all but the tensors, each of which has a note there
_CPU = torch.device("cpu")


def entries_of(model: nn.Module, optimizer: Optimizer | None, extra: Any, first: bool) -> Entries:
    """Returns what this rank writes: its shards, and on the `first` rank all the rest."""
    entries: Entries = {}
    notes: dict[Tensor, dict[str, Any]] = {}  # tied weights are written once

    def noted(name: str, item: Any, sharding: RowSharding | None) -> dict[str, Any]:
        if not (isinstance(item, Tensor) and (item.is_sparse or is_ordinary(item))):
            if isinstance(item, Tensor) and item.is_meta:
                raise ValueError(f"there is nothing to save in {name}: it is on the meta device")
            return {"value": item}
        if item not in notes:
            notes[item] = {
                "name": name,
                "shape": (sharding.total, *item.shape[1:]) if sharding else tuple(item.shape),
                "dtype": item.dtype,
                "order": None if item.is_sparse else item.dim_order(),
                "shards": sharding.size if sharding else 1,
            }
            if sharding or first:
                key = _key(name, sharding.rank, sharding.size) if sharding else name
                entries[key] = item
                if item.is_sparse:
                    whole = sharding.spread_sparse(item) if sharding else item.coalesce()
                    entries[key] = packed(name, (whole.indices(), whole.values()))
        return notes[item]

    state = model.state_dict(keep_vars=True)
    outline: dict[str, Any] = {"extra": packed("extra", extra) if first else None}
    outline["model"] = {
        key: noted(f"model.{key}", it, sharding_of(it)) for key, it in state.items()
    }
    if optimizer:
        saved, weights = optimizer.state_dict(), dict(enumerate(_weights_of(optimizer)))
        states = {}
        for at, own in saved["state"].items():
            sharding = sharding_of(weights.get(at))
            states[at] = {
                key: noted(
                    f"optimizer.{at}.{key}",
                    it,
                    sharding if sharding and is_per_row(it, sharding.rows) else None,
                )
                for key, it in own.items()
            }
        outline["optimizer"] = {**saved, "state": states}
        outline["updates"] = _description(model, optimizer)
    if first:
        entries[_OUTLINE] = packed("the state of this model or optimizer", outline)
    return entries


class SavedState:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._outline = archive, archive.item(_OUTLINE)

    def mismatches(self, model: nn.Module, optimizer: Optimizer | None) -> list[str]:
        state, notes = model.state_dict(keep_vars=True), self._outline["model"]
        tensors = {key: it for key, it in state.items() if isinstance(it, Tensor)}
        shapes = {
            key: (sharding.total, *it.shape[1:])
            if (sharding := sharding_of(it))
            else tuple(it.shape)
            for key, it in tensors.items()
            if not nn.parameter.is_lazy(it)
        }
        found = {
            "missing": [key for key in state if key not in notes],
            "unexpected": [key for key in notes if key not in state],
            "wrong shape": [
                f"{key} is {list(notes[key]['shape'])} and not {list(shape)}"
                for key, shape in shapes.items()
                if notes.get(key, {}).get("shape", shape) != shape
            ],
            "on the meta device": [key for key in shapes if tensors[key].is_meta],
        }
        problems = [f"{problem}: {listed(keys)}" for problem, keys in found.items() if keys]
        if optimizer and "optimizer" not in self._outline:
            problems.append("it was saved with no optimizer")
        elif optimizer and (now := _description(model, optimizer)) != self._outline["updates"]:
            kind, groups = self._outline["updates"]
            problems.append(
                f"its optimizer is {kind}, and not {now[0]}"
                if kind != now[0]
                else f"its optimizer's groups are {'; '.join(map(listed, groups))}"
            )
        return problems

    def restore(self, model: nn.Module, optimizer: Optimizer | None) -> Any:
        """Loads the model and the optimizer, and returns the extra state."""
        own = {id(tensor) for tensor in chain(model.parameters(), model.buffers())}
        rest, filled = {}, set[int]()
        for key, item in model.state_dict(keep_vars=True).items():
            note = self._outline["model"][key]
            if not (id(item) in own and _has_rows(note)) or nn.parameter.is_lazy(item):
                rest[key] = self._made(note, None, None)
            elif id(item) not in filled:
                overwrite(item, self._pieces(note, sharding_of(item)))
                filled.add(id(item))
        model.load_state_dict(rest, strict=False)
        if optimizer:
            saved, weights = self._outline["optimizer"], dict(enumerate(_weights_of(optimizer)))
            optimizer.state.clear()  # or the old state and the new would both be in memory
            states = {
                at: {key: self._state(note, weights.get(at)) for key, note in notes.items()}
                for at, notes in saved["state"].items()
            }
            optimizer.load_state_dict({**saved, "state": states})
        return unpacked(self._outline["extra"])

    def _state(self, note: dict[str, Any], weight: Tensor | None) -> Any:
        sharding = sharding_of(weight)
        is_sharded = sharding and note.get("shape", ())[:1] == (sharding.total,)
        return self._made(note, sharding if is_sharded else None, weight)

    def _made(
        self, note: dict[str, Any], sharding: RowSharding | None, beside: Tensor | None
    ) -> Any:
        if "value" in note:
            return note["value"]
        if note["order"] is None:
            first, *others = (
                torch.sparse_coo_tensor(ids, values, note["shape"], check_invariants=True)
                for ids, values in map(self._archive.item, _keys(note))
            )
            return sharding.own_sparse(sum(others, first)) if sharding else sum(others, first)
        if not _has_rows(note):
            return next(self._archive.pieces(note["name"]))
        shape = (sharding.rows, *note["shape"][1:]) if sharding else note["shape"]
        # Kernels may round differently in another memory format.
        like = torch.empty_permuted(shape, note["order"], dtype=note["dtype"], device="meta")
        place = (_CPU, None) if beside is None else (beside.device, pages_of(beside))
        return assembled(self._pieces(note, sharding), like, *place)

    def _pieces(self, note: dict[str, Any], sharding: RowSharding | None) -> Iterator[Tensor]:
        """Yields this rank's rows, from those of the saved shards that have any."""
        (total, *row), old = note["shape"], note["shards"]
        sharding = sharding or RowSharding(total, 0, 1)
        if old == 1:
            yield from sharding.own(self._archive.pieces(note["name"]))
            return
        sources = {
            rank: _Rows(self._archive.pieces(key))
            for rank, key in enumerate(_keys(note))
            if (rank - sharding.rank) % gcd(old, sharding.size) == 0
        }
        period = lcm(old, sharding.size)  # the rows after which both shardings start again
        for first, last in spans((-(-total // period), period, *row), note["dtype"]):
            count = min(total, last * period) - first * period
            piece = torch.empty(count, *row, dtype=note["dtype"], device=_CPU)
            for rank, source in sources.items():
                source.copy_to(piece[rank::old])
            yield piece[sharding.rank :: sharding.size]


class _Rows:
    """Hands out the rows of some pieces in other numbers."""

    def __init__(self, pieces: Iterator[Tensor]) -> None:
        self._pieces, self._left = pieces, torch.empty(0, device=_CPU)

    def copy_to(self, target: Tensor) -> None:
        while len(target):
            rows = self._left if len(self._left) else next(self._pieces)
            count = min(len(rows), len(target))
            target[:count] = rows[:count]
            target, self._left = target[count:], rows[count:]


def _has_rows(note: dict[str, Any]) -> bool:
    return bool(note.get("order")) and all(note["shape"])


def _key(name: str, rank: int, size: int) -> str:
    return name if size == 1 else f"{name}[{rank}::{size}]"


def _keys(note: dict[str, Any]) -> list[str]:
    return [_key(note["name"], rank, note["shards"]) for rank in range(note["shards"])]


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _description(model: nn.Module, optimizer: Optimizer) -> tuple[str, list[list[str]]]:
    """Returns an optimizer's class and its weights' names, since torch matches saved state to
    weights by position alone."""
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    groups = [
        [names.get(p, "another") for p in group["params"]] for group in optimizer.param_groups
    ]
    return type(optimizer).__name__, groups
