"""What snugfit asks of autograd's engine and of torch's compilers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import _C

# The sequence number of the next node, and of a given one. Autograd runs high numbers first.
next_sequence: Callable[[], int] = _C._autograd._get_sequence_nr
sequence_of: Callable[[Any], int] = methodcaller("_sequence_nr")
current_pass: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass
current_node: Callable[[], Any] = _C._current_autograd_node
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
will_run: Callable[[Any], bool] = _C._will_engine_execute_node  # in the pass that is running
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active  # as by `vmap` or `grad`
# The shape and the type of the gradient that each port of a node takes.
expected_gradients: Callable[[Any], Any] = attrgetter("_input_metadata")
# What an autograd function has saved. The `data` of each is what a hook packed.
saved_by_function: Callable[[Any], Any] = attrgetter("_raw_saved_tensors")


def pack_hook() -> Callable[..., Any] | None:
    """Returns the hook that packs the tensors that autograd saves, if there is one."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_checkpointing() -> bool:
    """Returns whether the caller is inside `torch.utils.checkpoint` with `use_reentrant=False`."""
    return getattr(pack_hook(), "__module__", None) == "torch.utils.checkpoint"


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Turns the innermost hooks off."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    if hooks:
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        if hooks:
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def reaches_all_leaves() -> bool:
    """Returns whether the running backward pass was started without `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def after_this_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_exporting() -> bool:
    """Returns whether the model is being traced or exported, which bypasses snugfit."""
    return _C._is_tracing() or torch.compiler.is_exporting()


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module that `torch.compile` wrapped, or else `module` itself."""
    return dict(module.named_children()).get("_orig_mod", module)


def is_in_function() -> bool:
    """Returns whether the caller is in an autograd function, which turns forward gradients off."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def may_be_replayed() -> bool:
    """Returns whether the caller is inside `torch.utils.checkpoint`, of either kind."""
    return is_in_function() or is_checkpointing()


def module_of_function(node: Any) -> str:
    """Returns the Python module that defines the autograd function of a node."""
    return str(node._forward_cls.__module__)


def packed_by(node: Any) -> list[Any]:
    """Returns what the hooks have packed of the tensors that any node has saved."""
    kind: Any = type(node)
    found = []
    for name in _saved_names(kind):
        saved = getattr(node, name)
        found += [it and it.data for it in (saved if type(saved) is tuple else (saved,))]
    return found


@lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
