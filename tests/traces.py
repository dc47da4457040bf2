"""Tells which steps have followed a trace."""

import logging
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from snugfit.engine.plan_cache import CachedPlan
from snugfit.engine.warm import extension
from snugfit.engine.warm.cache import TraceCache


@dataclass
class Traces:
    followed: int = 0  # steps, to their end
    left: list = field(default_factory=list)  # why, for each step that has left its trace
    untraced: list = field(default_factory=list)  # why calls are recorded each time
    speculations: Counter = field(default_factory=Counter)  # confirmed, and squashed


def without_compiler():
    return mock.patch.object(extension, "_loaded", [None])


@contextmanager
def watched_traces():
    seen, note, logger = Traces(), TraceCache.note, logging.getLogger("snugfit")

    def noted(cache, trace, was_followed):
        seen.followed += was_followed
        note(cache, trace, was_followed)

    def speculated(plan, has_held, note=CachedPlan.note_speculation):
        seen.speculations["confirmed" if has_held else "squashed"] += 1
        note(plan, has_held)

    def said(message, *arguments):
        if "leaves its trace" in message:
            seen.left.append(arguments[-1])
        elif "recorded each time" in message:
            seen.untraced.append(arguments[-1])

    with (
        mock.patch.object(TraceCache, "note", noted),
        mock.patch.object(logger, "info", said),
        mock.patch.object(CachedPlan, "note_speculation", speculated),
    ):
        yield seen
