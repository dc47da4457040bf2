"""One recorded call of an operator, which can run later, and run again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch import settings
from snugfit._torch.dispatch import Autocast, OpOverload, autocasting, schema_of
from snugfit._torch.tensors import storage_key, storage_of
from snugfit.capture import randomness
from snugfit.capture.operators import Operator, leaves, mapped
from snugfit.capture.prediction import Prediction, observed, trimmed
from snugfit.capture.tensors import Layout, cloned
from snugfit.capture.values import Ref, Value
from snugfit.errors import UnsupportedError
from snugfit.graph import Site

DROPOUT = "dropout_p"  # the name of that argument of an attention kernel


class OperandGuard(Protocol):
    """Tells whether an operand has changed, unseen, since it was last known to be as recorded."""

    storage: UntypedStorage

    def has_changed(self) -> bool: ...
    def changed_during_replay(self) -> bool: ...


@dataclass(slots=True)
class Change:
    """An in-place write."""

    old: Value
    new: Value
    snapshot: bool  # keep a copy of an external's old bytes, to replay from and to undo

    def claim(self) -> UntypedStorage:
        """Takes the memory to write to from the old value."""
        storage = self.old.as_predicted()
        if not self.snapshot:
            self.old.storage = None
        elif storage is self.old.storage and not self.old.external:
            return cloned(storage)  # a transfer may still be reading it
        elif storage is self.old.storage:
            self.old.storage = cloned(storage)
        return storage

    def take_back(self, snapshot: bool) -> None:
        """Makes it a write that has yet to run. One to an external must have kept a snapshot."""
        self.snapshot = snapshot
        if self.old.external and (memory := self.new.storage) is not None:
            assert self.old.storage is not None
            memory.copy_(self.old.storage)
            self.old.storage, self.new.storage = memory, None


@dataclass(slots=True, eq=False)
class Kernel:
    op: Callable[..., Any]
    operator: Operator
    prediction: Prediction
    args: tuple[Any, ...]  # with a `Ref` for each tensor
    kwargs: dict[str, Any]
    reads: list[Value]
    site: Site
    settings: settings.Settings
    replayable: bool
    generator: torch.Generator | None
    sequence: int  # of the autograd node that was made last
    results: list[Value | None] = field(default_factory=list)  # beside `prediction.results`
    changes: list[Change] = field(default_factory=list)
    draw: randomness.Draw | None = None
    guards: list[OperandGuard] = field(default_factory=list)
    done: bool = False
    backward: bool = False  # part of a backward pass
    paging: bool = False  # of a model whose weights are pages
    autocast: Autocast = ()  # that a custom op's kernel runs under
    parts: "list[Kernel] | None" = None  # what its access rule makes of it; empty if it stays whole

    @property
    def is_attention_without_dropout(self) -> bool:
        """Torch marks such a kernel as random, though its results are not."""
        if not (isinstance(self.op, OpOverload) and self.op.namespace == "aten"):
            return False
        for at, argument in enumerate(schema_of(self.op).arguments):
            if argument.name == DROPOUT:
                rate = self.kwargs.get(argument.name, argument.default_value)
                return bool((self.args[at] if at < len(self.args) else rate) == 0)
        return False

    @property
    def writes(self) -> list[Value]:
        """The activations that it makes."""
        made = [*self.results, *(change.new for change in self.changes)]
        return [value for value in made if value and not value.external]

    def state_bytes(self, device: torch.device) -> int:
        """Returns what the generator states that it keeps for its replays take of a device."""
        if self.generator is None or not (self.replayable or self.draw):
            return 0
        return randomness.draw_bytes(self.op, device)

    def run(self) -> None:
        """Runs the kernel. Its inputs must be in memory, and afterwards so are its results."""
        if self.done:
            self._check_replay()
        targets = {change.old: self._target(change) for change in self.changes}
        inputs: set[int] = set()

        def real(ref: Ref) -> Tensor:
            tensor = ref.layout.on(targets[ref.value]) if ref.value in targets else ref.tensor()
            inputs.add(storage_key(tensor))
            return tensor

        def hollow(layout: Layout) -> Tensor:
            return layout.placeholder(layout.span, complaint=None)  # its data is never read

        args = mapped(real, Ref, self.args)
        if Layout in map(type, args):
            args = mapped(hollow, Layout, args)
        kwargs = {name: mapped(real, Ref, item) for name, item in self.kwargs.items()}
        for change in self.changes:
            if change.new.storage is None and not (change.new.external and self.done):
                change.new.storage = targets[change.old]
        returned = self._call(args, kwargs)
        if (
            self.done
            and self.guards
            and any(guard.changed_during_replay() for guard in self.guards)
        ):
            raise changed_in_place(self.site)
        for index, result in enumerate(leaves(returned)):
            if (value := self.results[index]) and value.storage is None:
                self._keep(index, value, result, inputs)
        self.done = True

    def _target(self, change: Change) -> UntypedStorage:
        """Returns the memory that an in-place write goes to."""
        if change.old.external and self.done:  # the user's tensor has had its update
            return cloned(change.old.as_predicted())
        return change.claim()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, generator = self.op, self.generator
        try:
            with settings.applied(self.settings), autocasting(self.autocast):
                if generator is None or not (self.replayable or self.done):
                    return op(*args, **kwargs)
                run = partial(randomness.call, op, args, kwargs)
                if self.draw:
                    return randomness.run_again(op, run, generator, self.draw)
                # An op that fills its only tensor does not depend on what that held.
                refs = sum(type(item) is Ref for item in leaves([self.args, *self.kwargs.values()]))
                is_repeatable = not self.changes or refs == 1
                result, self.draw = randomness.first_run(op, run, generator, is_repeatable)
                return result
        except Exception as error:
            error.add_note(f"In {self.operator.name} of {describe_site(self.site)}.")
            raise

    def _keep(self, index: int, value: Value, result: Tensor | None, taken: set[int]) -> None:
        if result is None:
            result = torch.empty(0, dtype=value.layout.dtype, device=value.device)
        elif storage_key(result) in taken:
            result = result.clone()
        result = trimmed(result)
        taken.add(storage_key(result))
        value.storage = storage_of(result)
        value.nbytes = value.storage.nbytes()
        actual = observed(result)
        assert actual
        value.actual = None if actual.layout == value.layout else actual.layout
        self.prediction.correct(index, actual)
        if self.autocast and result.dtype != value.layout.dtype:
            raise wrong_dtype(self.op, self.site, result.dtype, value.layout.dtype)

    def _check_replay(self) -> None:
        is_outdated = any(value.external and value.outdated for value in self.reads)
        if is_outdated or any(guard.has_changed() for guard in self.guards):
            raise changed_in_place(self.site)


def describe_site(site: Site) -> str:
    layer = f"layer {site.module!r}" if site.module else "the model's own forward"
    return f"{layer} ({site.source})" if site.source else layer


def changed_in_place(site: Site) -> UnsupportedError:
    return UnsupportedError(
        f"A result of {describe_site(site)} has to be recomputed, but a weight or an input that "
        "it came from was changed in place after the forward pass, and no copy of it could "
        "be kept. Make that change after the backward pass, raise the budget, or fit the model "
        'with methods=("offload",).'
    )


def wrong_dtype(op: object, site: Site, real: torch.dtype, fake: torch.dtype) -> UnsupportedError:
    return UnsupportedError(
        f"Under autocast, {op} in {describe_site(site)} returns {real}, but its fake kernel says "
        f"{fake}. Correct that kernel, or give the op a rule with torch.library.register_autocast."
    )
