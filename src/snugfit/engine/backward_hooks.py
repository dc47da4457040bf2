"""Follows autograd through a backward pass, and has each node's saved tensors ready for it.

Autograd's own nodes do the work, in its own order. When it strays from the plan, because some
outputs were not used or the graph is kept, the rest of the pass is planned again.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor

from snugfit._torch import autograd
from snugfit._torch.engine_proxy import Pass, Reach, Wrapper
from snugfit.capture import interrupts
from snugfit.capture.backward_inference import Node
from snugfit.capture.derivatives import Derivative, Elsewhere
from snugfit.capture.kernel import Kernel
from snugfit.capture.program import PlanRequest
from snugfit.capture.saving import Saver
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import bytes_by_storage
from snugfit.engine.costs import Work
from snugfit.engine.driver import Driver, PlanMode
from snugfit.garbage_collector import fewer_collections
from snugfit.graph import Phase, Run

Gradients = Sequence[Tensor | None]


class BackwardHooks:
    def __init__(
        self, driver: Driver, saver: Saver, resume: Callable[[], None], ended: Callable[[], None]
    ) -> None:
        """`resume` is called before each node, ahead of any replay."""
        self._driver, self._saver, self._resume, self._ended = driver, saver, resume, ended
        self._pass: int | None = None
        self._visited: list[Derivative] = []  # in this pass, the running one last
        self._last_pass: set[int] = set()  # the sequence numbers of its nodes
        self._planned: list[Derivative] = []  # still to come, the next one last
        self._planned_by: object = None
        self._measuring: Derivative | None = None
        self._wrapper: Callable[[], Wrapper | None] = lambda: None

    @property
    def active(self) -> bool:
        return self._pass is not None

    @property
    def interrupted(self) -> bool:
        """Autograd tells nobody when an exception ends a pass."""
        return self.active and autograd.current_pass() == -1

    def replays(self) -> list[Kernel]:
        """Returns the kernels that the rest of the plan counts on running."""
        program, executor = self._driver.program, self._driver.executor
        if not (program and executor):
            return []
        if any(op.phase is Phase.LATER for op in program.graph.ops):  # it has no steps for those
            return program.kernels
        steps, kernels = executor.plan.steps[executor.cursor :], program.kernels
        return [kernels[s.op] for s in steps if isinstance(s, Run) and s.op < len(kernels)]

    @fewer_collections()
    def attach(self, nodes: list[tuple[Node, Derivative]], running: Node = None) -> None:
        """Autograd is going through the hooks of the `running` node, so it gets its own later."""
        if not nodes:
            return
        wrapper = self._wrapper() or Wrapper(self._run_pass)
        self._wrapper = weakref.ref(wrapper)
        self._driver.wrappers.add(wrapper)
        is_recorded = self._driver.tape.is_paging or self._driver.is_tiling
        before_any, afters = self._before, [partial(self._after, it) for it in (False, True)]
        for number, (node, derivative) in enumerate(nodes, 1):
            wrapper.mark(node)
            if is_recorded:
                continue  # its pass is recorded, and not followed node by node
            before = MethodType(before_any, derivative)  # a quarter of the size of a partial
            _add_prehook_later(node, before) if node is running else node.register_prehook(before)
            # What runs after these may be the user's own.
            leaves = number == len(nodes) or any(
                isinstance(flow.target, Elsewhere) for flow in derivative.flows
            )
            # Ctrl-C is raised in the first Python after a kernel. Without a hook, that would be
            # the `__del__` of a saved tensor, where it would be lost.
            if leaves or derivative.saves or self._driver.costs.wants(derivative.formula.key):
                node.register_hook(MethodType(afters[leaves], derivative))

    def join(
        self, nodes: list[tuple[Node, Derivative]], running: Node, gradients: Gradients
    ) -> None:
        """Takes up a pass that is about to run a node, after `attach` has left that one out."""
        current = next(derivative for node, derivative in nodes if node is running)
        self._begin()
        earlier = (it for it in nodes if it[1].sequence > current.sequence)
        self._visited = [derivative for node, derivative in earlier if autograd.will_run(node)]
        self._before(current, gradients)

    def _run_pass(self, run: Pass, reach: Reach) -> Any:
        """Records the pass if the step is tiled or paged. However it ends, the cap is lifted."""
        driver = self._driver
        if reach.creates_graph:
            return driver.record_pass(run, reach)
        if driver.tape.archive:
            driver.restore_calls()
        backward_capture = next(
            (node.backward_capture for node in driver.tape.derivatives() if node.backward_capture),
            None,
        )
        try:
            with driver.learning_from_refusals():
                return backward_capture.handle(run, reach.leaves) if backward_capture else run()
        except BaseException:
            driver.tracker.close()
            raise

    @interrupts.held()
    def _before(self, node: Derivative, gradients: Gradients) -> None:
        self._resume()
        if self._saver.recording:
            return
        driver = self._driver
        if self._pass != autograd.current_pass():
            self._begin()
        if not driver.tracker.is_open:
            arriving = [gradient for gradient in gradients if gradient is not None]
            driver.reopen_tracker(sum(bytes_by_storage(arriving, driver.tape.device).values()))
        self._visited.append(node)
        if not self._is_planned(node):
            self.replan()
        assert driver.program
        driver.advance(driver.program.derivatives[node])
        if driver.costs.wants((formula := node.formula).key):
            self._measuring = node
            work = Work(formula.key, node.name, formula.flops, formula.traffic, formula.workspace)
            driver.costs.begin(work, sum(formula.made))

    def _after(self, leaves: bool, node: Derivative, *_: Any) -> None:
        if self._measuring is node:
            self._measuring = None
            self._driver.costs.end()
        if leaves and not self._saver.recording:
            self._driver.tracker.close()

    def _begin(self) -> None:
        driver = self._driver
        driver.note_backward()
        is_misled = driver.program and driver.program.drops_outputs and not driver.drops_outputs
        is_misled = is_misled or (driver.program and driver.has_outgrown(driver.planned_beside))
        if self._pass is not None or autograd.keeps_graph() or is_misled:
            driver.stop()
        self._pass, self._visited = autograd.current_pass(), []
        autograd.after_this_pass(self._end)

    def _is_planned(self, node: Derivative) -> bool:
        """A plan may pass over nodes that autograd skips, unless it would drop what they saved."""
        program, executor = self._driver.program, self._driver.executor
        if not (program and executor and program.derivatives.get(node, -1) > executor.reached):
            return False
        if self._planned_by is not executor:
            self._planned_by, self._planned = executor, list(reversed(program.derivatives))
        while (skipped := self._planned.pop()) is not node:
            if any(saved.layout for saved in skipped.saved()):
                return False
        return True

    def replan(self, sync_point: SyncPoint | None = None) -> None:
        """Plans from the start of the running node."""
        driver, current = self._driver, self._visited[-1]
        driver.stop()
        self._planned, self._planned_by, self._measuring = [], None, None
        expected = list(driver.tape.expected())
        if current.sequence in self._last_pass:  # a kept graph is likely to be run as it was before
            expected += (it for it in driver.tape.derivatives() if it.sequence in self._last_pass)
        coming = {node for node in expected if node.sequence < current.sequence}
        stack = [*self._visited, *coming]
        while stack:
            for target, *_ in stack.pop().flows:
                if isinstance(target, Derivative) and target not in coming:
                    coming.add(target)
                    stack.append(target)
        rest = sorted(coming.difference(self._visited), key=lambda node: -node.sequence)
        request = PlanRequest(
            sync_point, self._visited + rest, len(self._visited) - 1, autograd.keeps_graph()
        )
        # To stop now would leave half of the gradients; there is a warning if this goes over.
        driver.start(request, PlanMode.FORCED_WHOLE)
        assert driver.program
        self._planned_by, self._planned = driver.executor, rest[::-1]

    def _end(self) -> None:
        if self._pass is not None:
            self.abandon()
            self._ended()

    def abandon(self) -> None:
        """Nodes that a pass has left out are not expected to run in the next one either."""
        self._last_pass = {node.sequence for node in self._visited}
        self._pass, self._visited, self._planned = None, [], []
        self._planned_by = self._measuring = None
        self._driver.stop()
        for node in self._driver.tape.derivatives():
            node.spent = True


def _add_prehook_later(node: Node, hook: Callable[..., Any]) -> None:
    def add(*_: Any) -> None:
        if waiting:
            autograd.current_node().register_prehook(waiting.pop())

    waiting = [hook]
    node.register_hook(add)
