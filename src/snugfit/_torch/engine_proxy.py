"""Wraps the backward passes that reach a fitted model. Other passes go straight through.

Autograd has no hook before a pass, and none after one that fails. So while a graph of a fitted
model is alive, a proxy stands in for its engine.

A wrapped pass runs on the thread that starts it. The engine would otherwise give each GPU a thread
of its own, where nodes would race with the CPU's on one plan, and cuDNN would choose engines anew.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Variable

from snugfit._torch.modes import is_recording

Pass = Callable[[], Any]
Node = Any

_ENGINE = Variable._execution_engine
_KEY = "snugfit wrapper"  # in a node's metadata
_active: "weakref.WeakSet[Wrapper]" = weakref.WeakSet()


class Reach(NamedTuple):
    """The part of the autograd graph that a backward pass is about to run."""

    leaves: list[Tensor]
    other_nodes: list[Node]  # that no wrapper has marked
    creates_graph: bool


class Wrapper:
    """Has `handle` run each pass that reaches one of its nodes. It lives as long as they do.

    If it `hides_graph`, only the nodes of a call's outputs are marked, and a pass is not searched
    beyond them, once all wrappers have been found.
    """

    def __init__(self, handle: Callable[[Pass, Reach], Any], hides_graph: bool = False) -> None:
        self.handle, self.hides_graph = handle, hides_graph
        _active.add(self)
        Variable._execution_engine = _Proxy()  # type: ignore[assignment]
        weakref.finalize(self, _restore_engine).atexit = False

    def mark(self, node: Node) -> None:
        node.metadata[_KEY] = self

    def close(self) -> None:
        """Lets later passes through, for nodes that outlive their model's `fit`."""
        _active.discard(self)
        _restore_engine()


def _restore_engine() -> None:
    if not list(_active):
        Variable._execution_engine = _ENGINE


class _Proxy:
    def __getattr__(self, name: str) -> Any:
        return getattr(_ENGINE, name)

    def run_backward(self, roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        run: Pass = partial(_ENGINE.run_backward, roots, *args, **kwargs)
        if is_recording():
            return run()
        wrappers, reach = _search(roots, kwargs.get("create_graph", len(args) > 2 and args[2]))
        if not wrappers:
            return run()
        for wrapper in wrappers:
            run = partial(wrapper.handle, run, reach)
        with torch.autograd.set_multithreading_enabled(False):
            return run()


def _search(roots: Sequence[Any], creates_graph: bool) -> tuple[list[Wrapper], Reach]:
    with torch._C.DisableTorchFunction():
        stack: list[Node] = [it.grad_fn if isinstance(it, Tensor) else it.node for it in roots]
    is_shallow = not creates_graph and all(wrapper.hides_graph for wrapper in _active)
    seen: set[Node] = {None}
    wrappers: dict[Wrapper, None] = {}
    reach = Reach([], [], creates_graph)
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        if wrapper := node.metadata.get(_KEY):
            wrappers[wrapper] = None
        elif isinstance(leaf := getattr(node, "variable", None), Tensor):
            reach.leaves.append(leaf)
        else:
            reach.other_nodes.append(node)
        if not (wrapper and is_shallow and len(wrappers) >= len(_active)):
            stack += [target for target, _ in node.next_functions]
    return [wrapper for wrapper in wrappers if wrapper in _active], reach
