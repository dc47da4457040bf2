"""Decides whether a paged optimizer's step waits for the next forward pass, to overlap with it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.engine.driver import Driver
from snugfit.engine.phases import Phases
from snugfit.engine.planned_call import Request
from snugfit.graph import Phase

_INPUTS_AT_ONCE = 4  # larger inputs may leave an update too little room
# Seconds to record a product and the ops around it. A call with an update in it does not speculate,
# so that much passes before its first kernel starts.
_RECORDING = 1e-3


class DeferralPolicy:
    def __init__(self, driver: Driver, phases: Phases, is_shared: Callable[[], bool]) -> None:
        """`is_shared` says whether other ranks may read the weights during a forward pass."""
        self._driver, self._phases, self._is_shared = driver, phases, is_shared
        self._is_worth_waiting = False  # whether the last call would hide an update

    def note_call(self, request: Request) -> None:
        """Learns from a call whose plan is still the current one."""
        if request.signature and torch.is_grad_enabled() and self._driver.tape.is_paging:
            self._is_worth_waiting = self._seconds_per_product() > _RECORDING

    def may_defer(self) -> bool:
        """Returns whether an update is to wait for the next call, which it cannot in tiles."""
        phases, steps = self._phases, self._phases.steps
        if not self._is_worth_waiting or steps.profiler or self._is_shared():
            return False
        is_untiled = bool(steps.report and steps.report.tiles == 1 and self._driver.planning.limit)
        return is_untiled and phases.is_between_steps and not phases.backward.active

    def overlaps(self, request: Request, inputs: Sequence[Any]) -> bool:
        """Returns whether a deferred update is to run within this call, and not before it."""
        driver = self._driver
        if not (driver.tape.update and request.signature) or driver.tape.update.is_on_tape:
            return False
        nbytes = sum(tensor.nbytes for tensor in tensors_in(inputs) if is_ordinary(tensor))
        is_modest = nbytes * _INPUTS_AT_ONCE <= driver.planning.capacity - driver.off_tape()
        return is_modest and torch.is_grad_enabled() and not request.is_sharded

    def _seconds_per_product(self) -> float:
        """Returns the mean time, by the roofline, of the last plan's ops that do arithmetic."""
        program, device = self._driver.program, self._driver.costs.device(0)
        ops = [op for op in program.graph.ops if op.flops] if program else []
        ops = [op for op in ops if op.phase is Phase.FORWARD]
        return sum(device.roofline(op.flops, 0, op.precision) for op in ops) / max(1, len(ops))
