"""Ops on lists of tensors, such as `_foreach_add_`, which would need every page at once."""

from collections.abc import Callable
from typing import Any

from snugfit.capture.kernel import Kernel
from snugfit.capture.values import Value
from snugfit.garbage_collector import fewer_collections

_PREFIXES = "_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"
_SCALARS_IN_A_TENSOR = "_foreach_addcdiv", "_foreach_addcmul"


def counts_as_it_runs(name: str) -> bool:
    """Returns whether an op's own kernel raises its targets' versions. A fused one never does."""
    return name.startswith(_PREFIXES) and not name.startswith("_fused_")


def is_elementwise(name: str, args: tuple[Any, ...]) -> bool:
    """Returns whether an op acts independently on each of several items of its lists."""
    if not (name.startswith(_PREFIXES) and _count(args) > 1):
        return False
    return not (name.startswith(_SCALARS_IN_A_TENSOR) and hasattr(args[-1], "shape"))


def one_by_one(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def item(argument: Any, at: int) -> Any:
        return argument[at : at + 1] if isinstance(argument, list | tuple) else argument

    results = [
        call(tuple(item(a, at) for a in args), {name: item(a, at) for name, a in kwargs.items()})
        for at in range(_count(args))
    ]
    return None if results[0] is None else [tensor for result in results for tensor in result]


def _count(args: tuple[Any, ...]) -> int:
    return next((len(item) for item in args if isinstance(item, list | tuple)), 0)


@fewer_collections()
def in_chains(kernels: list[Kernel]) -> list[Kernel]:
    """Orders kernels so that all work on one item is done before the next begins."""
    needs = _dependencies(kernels)
    needed = set().union(*needs)
    order: dict[int, None] = {}
    for goal in (at for at in range(len(kernels)) if at not in needed):
        stack = [goal]
        while stack:
            if missing := sorted(needs[stack[-1]].difference(order), reverse=True):
                stack += missing
            else:
                order[stack.pop()] = None
    return [kernels[at] for at in order]


def _dependencies(kernels: list[Kernel]) -> list[set[int]]:
    writer: dict[Value | None, int] = {}
    readers: dict[Value, list[int]] = {}
    needs, last_draw = [], list[int]()
    for at, kernel in enumerate(kernels):
        earlier = {writer[value] for value in kernel.reads if value in writer}
        earlier.update(op for change in kernel.changes for op in readers.get(change.old, ()))
        if kernel.operator.random:
            earlier.update(last_draw)
            last_draw = [at]
        needs.append(earlier)
        for value in kernel.reads:
            readers.setdefault(value, []).append(at)
        writer.update(dict.fromkeys((*kernel.results, *(c.new for c in kernel.changes)), at))
    return needs
