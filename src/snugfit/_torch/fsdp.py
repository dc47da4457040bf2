"""Private parts of `fully_shard` (FSDP2): its groups of parameters, their buffers and actions."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.modes import thread, without_modes
from snugfit._torch.patches import Patches, temporarily

_RECORD = "_snugfit_unit"


class Action(Enum):
    """What FSDP is about to do with one unit."""

    GATHER = auto()  # starts the all-gather of its shards
    UNSHARD = auto()  # copies the result of that into the unsharded weights
    RETURN = auto()  # ends its forward pass
    RESHARD = auto()  # frees the unsharded weights
    REDUCE = auto()  # ends its backward pass, and reduce-scatters the gradients


class Listener(Protocol):
    def around(self, unit: "Unit", action: Action, output: Any) -> AbstractContextManager[None]:
        """Wraps an action. `output` is that of the unit's forward pass, for `RETURN`."""


class Sizes(NamedTuple):
    """The bytes of a unit's tensors on one rank, whether or not they exist now."""

    weights: int  # unsharded
    gradients: int  # unsharded
    reduced: int  # the same, in the type in which they are summed
    sharded_gradients: int


class Unit:
    """The parameters that FSDP gathers, frees and reduces together."""

    def __init__(self, state: Any, group: Any) -> None:
        self._state, self._group = state, group
        self._listeners = weakref.WeakKeyDictionary[Listener, Callable[[], object]]()
        self._patches = Patches()

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return tuple(self._group.modules)

    @property
    def device(self) -> torch.device:
        return self._group.device  # type: ignore[no-any-return]

    @property
    def mesh(self) -> Any:
        return self._group.mesh_info.mesh

    @property
    def ranks(self) -> int:
        """The number of shards of each weight."""
        return int(getattr(self._group.mesh_info, "shard_mesh_size", 1))

    @property
    def is_unsharded(self) -> bool:
        return bool(self._group.is_unsharded)

    @property
    def ranks_after_forward(self) -> int:
        """The number of shards of each weight between the passes; 0 if it stays unsharded."""
        after = self._group.post_forward_mesh_info
        return int(after.shard_mesh_size) if after else 0

    @property
    def reshards_after_backward(self) -> bool:
        return bool(self._group.reshard_after_backward)

    @property
    def reduces_gradients(self) -> bool:
        return bool(self._group.reduce_grads)

    @property
    def prefetches(self) -> int:
        """How many other units' all-gathers may be under way while this one runs."""
        state = self._state
        return max(
            1, *map(len, (state._states_to_forward_prefetch, state._states_to_backward_prefetch))
        )

    @property
    def reductions_in_flight(self) -> int:
        return int(getattr(self._group, "reduce_scatter_max_input_buffers", 1))

    def sizes(self) -> Sizes:
        policy, ranks = self._group.mp_policy, self.ranks
        weights = gradients = reduced = sharded = 0
        for parameter in self._group.fsdp_params:
            shard, count = parameter.sharded_param, parameter.padded_sharded_param_size.numel()
            dtype = (shard.dtype.is_floating_point and policy.param_dtype) or shard.dtype
            weights += ranks * count * dtype.itemsize
            if shard.requires_grad:
                gradients += ranks * count * dtype.itemsize
                reduced += ranks * count * (policy.reduce_dtype or dtype).itemsize
                sharded += count * shard.dtype.itemsize * (not parameter.offload_to_cpu)
        return Sizes(weights, gradients, reduced, sharded)

    def shards(self) -> list[Tensor]:
        """Returns the parameters that an optimizer has."""
        return [parameter.sharded_param for parameter in self._group.fsdp_params]

    def substitutes(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each parameter that FSDP puts in the place of a shard, with that shard."""
        for parameter in self._group.fsdp_params:
            for name in "_unsharded_param", "_sharded_post_forward_param":
                if (substitute := getattr(parameter, name, None)) is not None:
                    yield substitute, parameter.sharded_param

    def gathered(self) -> list[Tensor]:
        """Returns the tensors whose storages FSDP fills and frees."""
        parameters = self._group.fsdp_params
        return [t for p in parameters for t in (*p.all_gather_outputs, *p._unsharded_inner_tensors)]

    def unsharded_gradients(self) -> list[Tensor]:
        found: list[Tensor | None] = []
        for parameter in self._group.fsdp_params:
            weight = getattr(parameter, "_unsharded_param", None)
            found += parameter.unsharded_accumulated_grad, None if weight is None else weight.grad
        return [gradient for gradient in found if gradient is not None]

    def buffers(self) -> list[Tensor]:
        """Returns the other tensors that it holds now. Units may share them."""
        group, shared = self._group, vars(self._group.comm_ctx)
        lingering = shared.get("all_gather_state")
        results = group._all_gather_result, lingering and lingering.all_gather_result
        reductions = shared.get("reduce_scatter_states") or [shared.get("reduce_scatter_state")]
        found = [it.all_gather_output for it in results if it]
        found += [it[0] for it in (*reductions, group._all_reduce_state) if it]
        found += [vars(it).get("_sharded_post_forward_param_data") for it in group.fsdp_params]
        return [tensor for tensor in (*found, group._partial_reduce_output) if tensor is not None]

    def beside_compute(self) -> AbstractContextManager[Any]:
        """Makes the stream of the all-gathers the current one, so that no kernel is waited for."""
        stream = vars(self._group.comm_ctx).get("all_gather_stream")
        return nullcontext() if stream is None else self._group.device_handle.stream(stream)

    def abandon_forward(self) -> None:
        """Puts it as it is between steps, after an exception has skipped FSDP's forward hooks."""
        state, group = self._state, self._group
        state._training_state = group._training_state = type(group._training_state).IDLE
        state._state_ctx.iter_forward_root = None
        state._modules_to_run_forward.clear()
        if group._all_gather_result is not None:
            group.wait_for_unshard()
        group._to_sharded()
        for parameter in group.fsdp_params:
            parameter._setattr_on_modules(parameter.sharded_param)

    def add_listener(self, listener: Listener) -> None:
        group = self._group
        if _RECORD not in vars(group):
            self._patches.replace(group, _RECORD, self)
            self._wrap("unshard", Action.GATHER, self._will_gather)
            self._wrap("wait_for_unshard", Action.UNSHARD, lambda: group._all_gather_result)
            self._wrap("post_forward", Action.RETURN, lambda: True)
            self._wrap("_to_sharded", Action.RESHARD, lambda: not group.is_sharded)
            self._wrap("_to_sharded_post_forward", Action.RESHARD, lambda: group.is_unsharded)
            self._wrap("post_backward", Action.REDUCE, lambda: True)
        self._listeners[listener] = weakref.finalize(listener, _unwrap_if_unused, weakref.ref(self))

    def remove_listener(self, listener: Listener) -> None:
        if finalizer := self._listeners.pop(listener, None):
            finalizer()

    def unwrap_if_unused(self) -> None:
        if not list(self._listeners):
            self._patches.uninstall()

    def _will_gather(self) -> bool:
        return self._group._all_gather_result is None and not self._group.is_unsharded

    def _wrap(self, name: str, action: Action, is_due: Callable[[], object]) -> None:
        method = partial(getattr(type(self._group), name), self._group)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not is_due():
                return method(*args, **kwargs)
            with no_torch_function(), ExitStack() as stack:
                for listener in list(self._listeners):
                    output = args[-1] if action is Action.RETURN else None
                    stack.enter_context(listener.around(self, action, output))
                # A return only reshards, and that has a wrapper of its own.
                with nullcontext() if action is Action.RETURN else _unrecorded():
                    return method(*args, **kwargs)

        self._patches.replace(self._group, name, wrapper)


def _unwrap_if_unused(unit: Callable[[], Unit | None]) -> None:
    if found := unit():
        found.unwrap_if_unused()


@contextmanager
def _unrecorded() -> Iterator[None]:
    """FSDP's work has to run at once, on its own streams and in the same order on all ranks."""
    with (
        without_modes() if thread.recorders else nullcontext(),
        temporarily(thread, "recorders", ()),
    ):
        yield


def is_in_use() -> bool:
    """Returns quickly whether any module of this process may be sharded."""
    states = sys.modules.get("torch.distributed._composable_state")
    return bool(states and states._module_state_mapping)


def compute_device(model: nn.Module) -> torch.device | None:
    """Returns where a sharded model computes, which its shards may be offloaded from."""
    return next((unit.device for unit in units_of(model.modules())), None) if is_in_use() else None


def units_of(modules: Iterable[nn.Module]) -> list[Unit]:
    """Returns the units that these very modules are the roots of."""
    from torch.distributed.fsdp import FSDPModule  # importing it takes a second

    states = dict.fromkeys(it._get_fsdp_state() for it in modules if isinstance(it, FSDPModule))
    return [
        vars(group).get(_RECORD) or Unit(state, group)
        for state in states
        for group in vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
        if group
    ]
