"""Carries out the steps of a plan, on any device."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import UntypedStorage

from snugfit.backends.streams import Transfer
from snugfit.errors import SourceError
from snugfit.graph import Discard, Free, Kind, Load, Phase, Run, Store, Wait
from snugfit.planner import Plan
from snugfit.runtime.transfers import Backing, Pairs, allocate


class Cell(Protocol):
    """The location of a movable buffer. It changes only when a transfer has finished, so it is
    valid however a plan ends."""

    storage: UntypedStorage | None
    copy: Any
    blocks: Any
    nbytes: int

    @property
    def device(self) -> Any: ...


class _InFlight(NamedTuple):
    transfer: Transfer
    cells: list[Cell]
    pairs: Pairs


def _allocate_all(cells: list[Cell]) -> list[UntypedStorage]:
    return [allocate(cell.nbytes, cell.device) for cell in cells]


class Executor:
    """Runs forward ops itself. Its caller runs every other op, between two calls of `advance`."""

    def __init__(
        self,
        plan: Plan,
        cells: Mapping[int, Cell],
        backings: Mapping[str, Backing],
        run: Callable[[int], None],
        before_loading: Callable[[int], None] = lambda nbytes: None,
        allocate_all: Callable[[list[Cell]], list[UntypedStorage]] = _allocate_all,
    ) -> None:
        self.plan, self._cells, self._backings, self._run = plan, cells, backings, run
        self._before_loading, self._allocate_all = before_loading, allocate_all
        self.cursor = 0
        self.reached = -1  # the op that the caller was last told to run
        self.bytes_stored = 0
        self._in_flight: dict[int, _InFlight] = {}

    def advance(self, op: int) -> None:
        """Executes the steps of the plan that come before `op`."""
        while self.reached < op:
            self._step()

    def execute(self, at: int) -> None:
        """Carries out one step, for a caller that walks the plan itself."""
        self.cursor = at
        self._step()

    def stop(self) -> None:
        """Ends the plan where it is. A transfer that fails now has lost nothing."""
        while self._in_flight:
            try:
                self._wait(next(iter(self._in_flight)))
            except (OSError, SourceError):
                continue

    @property
    def bytes_loading(self) -> int:
        """The bytes allocated for loads in flight."""
        cells = (cell for flight in self._in_flight.values() for cell in flight.cells)
        return sum(cell.nbytes for cell in cells if cell.storage is None)

    def movable(self) -> list[UntypedStorage]:
        """Returns the activations in memory that no transfer is using."""
        busy = {id(cell) for flight in self._in_flight.values() for cell in flight.cells}
        buffers = self.plan.graph.buffers
        cells = (cell for at, cell in self._cells.items() if buffers[at].kind is Kind.ACTIVATION)
        return [cell.storage for cell in cells if cell.storage is not None and id(cell) not in busy]

    def _step(self) -> None:
        match self.plan.steps[self.cursor]:
            case Run(op) if self.plan.graph.ops[op].phase is Phase.FORWARD:
                self._run(op)
            case Run(op):
                self.reached = op
            case Free(buffer) if buffer in self._cells:
                cell = self._cells[buffer]
                cell.storage = cell.blocks = None
                if self.plan.graph.buffers[buffer].tier:  # it may have been streamed from its copy
                    cell.copy = None
            case Discard(buffer):
                self._cells[buffer].copy = None
            case Store() as store:
                self._store(store)
            case Load() as load:
                self._load(load)
            case Wait(transfer):
                self._wait(transfer)
        self.cursor += 1

    def _store(self, step: Store) -> None:
        backing, cells = self._backings[step.tier], [self._cells[b] for b in step.buffers]
        pairs: Any = [(cell.storage, backing.reserve(cell.nbytes)) for cell in cells]
        self._in_flight[step.transfer] = _InFlight(backing.store(pairs), cells, pairs)
        self.bytes_stored += sum(cell.nbytes for cell in cells)

    def _load(self, step: Load) -> None:
        backing, cells = self._backings[step.tier], [self._cells[b] for b in step.buffers]
        self._before_loading(sum(cell.nbytes for cell in cells))
        pairs = [*zip(self._allocate_all(cells), [cell.copy for cell in cells], strict=True)]
        self._in_flight[step.transfer] = _InFlight(backing.load(pairs), cells, pairs)

    def _wait(self, number: int) -> None:
        transfer, cells, pairs = self._in_flight[number]
        try:
            transfer.wait()
        except (OSError, SourceError):  # but after Ctrl-C it is still under way
            del self._in_flight[number]
            raise
        for cell, (storage, copy) in zip(cells, pairs, strict=True):
            cell.storage, cell.copy = storage, copy
        del self._in_flight[number]
