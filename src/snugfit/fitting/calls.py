"""One call of a module: on the eager fast path if it is known to fit, or else under a plan."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from snugfit._torch import autograd
from snugfit.capture import stand_in, tracked
from snugfit.capture.model_state import ModelState
from snugfit.capture.signature import CallGuards
from snugfit.capture.sources import is_source, read_lazily
from snugfit.distributed.parallel.coordinator import RankCoordinator
from snugfit.engine.planned_call import Request, Scope
from snugfit.engine.step_cache import Fit
from snugfit.fitting.active import Args, Function, Kwargs
from snugfit.fitting.work import Work
from snugfit.paging.pager import Pager


class Callee(NamedTuple):
    module: nn.Module
    function: Function  # one of its methods
    model: nn.Module | None = None  # if all of that model's ranks make this call
    unseen: str | None = None  # why more of the step may follow


class Calls:
    def __init__(
        self, scope: Scope, work: Work, pager: Pager, coordinator: RankCoordinator
    ) -> None:
        self._work, self._pager, self._coordinator = work, pager, coordinator
        self._sharding = coordinator.sharding
        self._driver, self._footprint, self._phases = scope.driver, scope.footprint, scope.phases
        self._tape, self._owner, self._call_guards = scope.driver.tape, scope.owner, CallGuards()
        self._lock, self._steps = scope.phases.lock, scope.phases.steps

    def call(self, callee: Callee, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        """Runs one call of a module. `inputs` are the tensors among its arguments."""
        with self._lock, tracked.unmarked(inputs), self._sharding.calling(callee.module):
            self._phases.clear_up()
            if autograd.is_transforming():
                return self._run_transformed(partial(callee.function, *args, **kwargs), inputs)
            given = *args, *kwargs.values()
            if callee.model is None:
                with self._driver.alone():
                    return self._call(callee, args, kwargs, inputs)
            with self._coordinator.calling(callee.model, callee.module, given):
                return self._call(callee, args, kwargs, inputs)

    def _call(self, callee: Callee, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        driver, model, signature = self._driver, ModelState(self._footprint.roots), None
        given, function = (*args, *kwargs.values()), partial(callee.function, *args, **kwargs)
        if self._steps.profiler and self._steps.profiler.begin_call():
            driver.start_log()
        if any(map(is_source, given)):
            function = partial(self._with_sources, callee.function, *args, **kwargs)
        elif not (driver.planning.limit is None or driver.sharing):
            signature = self._call_guards.sign(
                callee.module, model, args, kwargs, self._tape.device.type
            )
            must_plan = self._steps.calls or driver.log or self._pager.is_on
            must_plan = must_plan or any(stand_in.owner_of(it) is self._owner for it in inputs)
            fit = None if must_plan else self._steps.cache.expect(signature)
            if fit and self._phases.eager.admits(fit):
                driver.tracker.stats.expect(peak := self._phases.eager.peak(fit), peak)
                return self._run_eagerly(self._sharding.for_eager_call(fit), function, inputs)
        request = Request(model, signature, callee.unseen, is_sharded=bool(self._sharding))
        with self._work.planned(request, given) as call:
            result = call.run(
                partial(self._sharding.planned, function) if self._sharding else function
            )
        self._call_guards.ignore_counters(call.counters)
        return result

    def _run_eagerly(self, fit: Fit, function: Callable[[], Any], inputs: list[Tensor]) -> Any:
        """Runs a call as plain PyTorch. That cannot be undone, so the ranks agree before it,
        unless it has collectives of its own."""
        if not self._coordinator.exchanges_in_forward:
            self._coordinator.agree()
        result = self._phases.eager.call(fit, function, inputs)
        self._coordinator.agree()
        if self._phases.is_between_steps:
            self._steps.end()
        return result

    def _run_transformed(self, function: Callable[[], Any], inputs: list[Tensor]) -> Any:
        """Runs and measures a call inside a transform of `torch.func` that began outside any scope.
        Its tensors are wrapped, and so cannot be recorded."""
        with self._work.idle():
            self._pager.stop()
            self._driver.count_persistent()
        standing = self._driver.persistent.present
        self._driver.tracker.stats.expect(standing, max(1, standing))
        return self._run_eagerly(Fit(standing, 0, 1), function, inputs)

    def _with_sources(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        def read(item: Any) -> Any:
            return read_lazily(self._tape, item) if is_source(item) else item

        return function(*map(read, args), **{name: read(item) for name, item in kwargs.items()})
