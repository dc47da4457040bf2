"""Keeps the traces of a model's calls, and chooses the one that a new call is to follow."""

import logging
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import le

from snugfit.capture.signature import Signature
from snugfit.engine.driver import Driver
from snugfit.engine.plan_log import described
from snugfit.engine.warm import extension
from snugfit.engine.warm.growth import ALIGNMENT
from snugfit.engine.warm.planning import TracePlanner
from snugfit.engine.warm.recording import Memory, Recording, tiers_of_pages
from snugfit.engine.warm.trace import Trace
from snugfit.garbage_collector import fewer_collections

_MOST_KINDS = 16
_MOST_OPS = 20_000  # in all traces
_LONGEST_REST = 256  # calls
_PATIENCE, _RETRY = 8, 64  # after so many recordings in vain, two in every so many are tried

_log = logging.getLogger("snugfit")


@dataclass
class _Kind:
    """What is known of the calls that differ only in their sizes."""

    traces: list[Trace] = field(default_factory=list)  # the latest first
    recordings: list[Recording] = field(default_factory=list)  # the last two
    in_vain: int = 0  # calls that were recorded since one was last followed
    obstacle: str | None = None


class TraceCache:
    """A call is traced once it has twice been recorded alike, and so its ops measured."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()
        self._alignment: tuple[bool, ...] = ()  # of the latest call's sizes
        self.was_followed = False  # whether the latest call kept to a trace

    def find(self, signature: Signature, memory: Memory) -> Trace | None:
        self.was_followed = False
        if not (kind := self._kinds.get(signature.kind)):
            return None
        self._kinds.move_to_end(signature.kind)
        found = [trace for trace in kind.traces if self._serves(trace, signature.sizes, memory)]
        if len(kind.recordings) > 1 and (
            made := self._traced(kind, signature.sizes, memory, found)
        ):
            found.insert(0, made)
        # torch pads some operands that are not aligned, so a trace may serve only those that are.
        self._alignment = alignment = tuple(size % ALIGNMENT == 0 for size in signature.sizes)
        for trace in sorted(found, key=lambda trace: (trace.misses[alignment], trace.plain_peak)):
            if not trace.rest[alignment]:
                return trace
            trace.rest[alignment] -= 1
        kind.in_vain += 1
        return None

    def wants(self, signature: Signature) -> bool:
        """Whether a call that has no trace is worth logging."""
        kind = self._kinds.get(signature.kind)
        is_hopeful = not kind or kind.in_vain < _PATIENCE or kind.in_vain % _RETRY < 2
        return is_hopeful and not extension.is_missing()

    def add(self, signature: Signature, recording: Recording | str) -> None:
        """Takes the recording of a step that has ended well, or else what has prevented one."""
        kind = self._kinds.setdefault(signature.kind, _Kind())
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.popitem(last=False)
        if isinstance(recording, Recording):
            kind.recordings = [*kind.recordings[-1:], recording]
        else:
            self._give_up(kind, recording)

    def note(self, trace: Trace, was_followed: bool) -> None:
        """Notes how the call has ended for which `find` last returned this trace."""
        self.was_followed = was_followed
        misses = trace.misses[self._alignment] = (
            0 if was_followed else trace.misses[self._alignment] + 1
        )
        trace.rest[self._alignment] = min(2**misses - 1, _LONGEST_REST) * (misses > 1)
        for kind in self._kinds.values() if was_followed else ():
            kind.in_vain *= trace not in kind.traces

    def clear(self) -> None:
        self._kinds.clear()

    def _serves(self, trace: Trace, sizes: tuple[int, ...], memory: Memory) -> bool:
        driver, recording = self._driver, trace.recording
        if trace.capacity > driver.planning.capacity or not _is_like(recording, sizes, memory):
            return False
        return tiers_of_pages(driver.tape) == recording.tiers

    @fewer_collections()
    def _traced(
        self, kind: _Kind, sizes: tuple[int, ...], memory: Memory, others: list[Trace]
    ) -> Trace | None:
        """Returns a new trace for this call, if the last two recordings give one."""
        earlier, last = kind.recordings
        if last.structure != earlier.structure:
            return None
        if any(trace.recording.structure == last.structure for trace in others):
            return None
        planner = TracePlanner(self._driver)
        options = [it for it in planner.options(earlier, last) if _is_like(it, sizes, memory)]
        if not (options and extension.load()):
            return None
        kind.recordings = []
        if isinstance(trace := planner.trace(options), str):
            self._give_up(kind, trace)
            return None
        kind.recordings = [last]  # with one more, a trace for larger calls can be made
        kind.traces.insert(0, trace)
        self._trim()
        _log.info(
            "Calls like this one now follow a trace of %d ops. %s.",
            *(len(trace.recording.ops), described(trace.plan, trace.capacity)),
        )
        return trace

    def _give_up(self, kind: _Kind, obstacle: str) -> None:
        if obstacle != kind.obstacle:
            _log.info("Calls like this one are recorded each time, since %s.", obstacle)
        kind.obstacle, kind.in_vain = obstacle, kind.in_vain + 1

    def _trim(self) -> None:
        room = _MOST_OPS
        for kind in reversed(self._kinds.values()):
            kept = []
            for trace in kind.traces:
                kept += [trace] * (room > 0)
                room -= len(trace.plan.graph.ops)
            kind.traces = kept


def _is_like(recording: Recording, sizes: tuple[int, ...], memory: Memory) -> bool:
    """Whether a call takes no more memory than the recorded one, and is not much smaller."""
    is_covered = all(map(le, (*sizes, *memory), (*recording.sizes, *recording.memory)))
    return is_covered and all(map(le, recording.least_sizes, sizes))
