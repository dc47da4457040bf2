"""Stands between autograd and the tensors that it saves, so that a plan can move them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from snugfit._torch import settings
from snugfit._torch.autograd import saved_by_function
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import key_of, storage_key
from snugfit.capture import gathered
from snugfit.capture.backward_inference import Node
from snugfit.capture.op_log import OpLog
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import Layout, is_ordinary, is_plain, is_sparse, version_counter_of
from snugfit.capture.values import Saved, Value


class Saver:
    def __init__(
        self, tape: Tape, fetch: Callable[[Value], None], all_released: Callable[[], None]
    ) -> None:
        self.tape, self._fetch, self._all_released = tape, fetch, all_released
        self.recording = False
        self.log: OpLog | None = None  # of the call that is being recorded
        self._is_inferring = False

    @contextmanager
    def while_recording(self, log: OpLog | None = None, infers: bool = False) -> Iterator[None]:
        """Saves are added to `log`. If it `infers`, they are unpacked as blank placeholders."""
        outer = self.recording, self.log, self._is_inferring
        self.recording, self.log, self._is_inferring = True, log, infers
        try:
            yield
        finally:
            self.recording, self.log, self._is_inferring = outer

    def pack(self, tensor: Tensor) -> Saved:
        self.tape.count_saves(+1)
        with no_torch_function():
            if self.log and not (is_plain(tensor) and is_ordinary(tensor)):
                self.log.obstruct("it saves a tensor of a special kind")
            if not is_ordinary(tensor):
                if is_sparse(tensor):  # no plan can move its parts, but they count
                    with settings.bare():
                        self.tape.hold_inputs([tensor])
                saved = Saved(None, None, self._released)
                saved.tensor = tensor.detach()
                saved.leaf = tensor if tensor.grad_fn is None else None
                saved.attributes = vars(tensor)
                return saved
            with settings.bare():
                slot = self.tape.slot_of(tensor)
                if self.log:
                    self.log.add_save(slot.value)
                saved = Saved(slot, version_counter_of(tensor), self._released)
                is_users = slot.value.external and slot.value.key not in self.tape.lent
                if tensor.grad_fn is None and (is_users or slot.is_page):
                    saved.leaf = tensor
                saved.kind, saved.attributes = type(tensor), vars(tensor)
                if is_users:
                    saved.tensor = tensor.detach()  # or a node that saves its result is a cycle
                    self.tape.saved_externals.add(saved)
                else:
                    saved.layout = Layout.interned(tensor)
                return saved

    def unpack(self, saved: Saved) -> Tensor:
        if self._is_inferring:
            return self.tape.formulas.unpack(saved)
        saved.check_unchanged()
        if saved.slot and key_of(saved.slot.storage) not in self.tape.slots:
            self.tape.restore()
        if self.log:
            self.log.obstruct("it runs a backward pass of its own")
        if (leaf := saved.leaf) is not None and saved.slot:
            with no_torch_function():
                if storage_key(leaf) != key_of(saved.slot.storage):
                    return leaf  # it has been given other `.data`, which autograd would see
        if saved.tensor is not None:
            freed = gathered.stand_in_for(saved) if self.recording else None
            return saved.tensor if freed is None else freed
        assert saved.slot
        assert saved.layout
        with settings.bare():
            if saved.slot.value.external:
                return saved.layout.on(saved.slot.storage)
            if self.recording and saved.slot.anchor is not None:  # a backward pass in the forward
                return saved.layout.within(saved.slot.anchor)
            if saved.slot.value.storage is None:
                self._fetch(saved.slot.value)
            return saved.read()

    def _released(self) -> None:
        if not self.tape.count_saves(-1):
            self._all_released()


def keep_attributes(node: Node) -> None:
    """Lets the `backward` of an autograd function find its saved tensors as it saved them.

    Autograd wraps what a hook unpacks in a new plain tensor, where it would otherwise return the
    very object, with its class, its attributes and its `.grad`.
    """
    if isinstance(node, BackwardCFunction):
        node.__class__ = _restoring(type(node))


def _saved_tensors(node: Any) -> tuple[Tensor | None, ...]:
    tensors = BackwardCFunction.saved_tensors.__get__(node)  # type: ignore[attr-defined]
    packed = (raw and raw.data for raw in saved_by_function(node))
    return tuple(map(_restored, tensors, packed))


def _restored(tensor: Any, saved: Any) -> Any:
    if type(saved) is not Saved:
        return tensor
    if saved.leaf is not None:
        return saved.leaf
    if type(tensor) is Tensor and not hasattr(saved.kind, "snugfit_intercept"):
        kind = vars(saved.kind).get("unmarked", saved.kind)
        tensor.__class__ = kind
    own = {name: it for name, it in saved.attributes.items() if not name.startswith("_snugfit")}
    vars(tensor).update(own)
    return tensor


def _restoring(kind: type) -> type:
    """The subclass lives on its base, since models make autograd functions as they run."""
    if "_snugfit_restoring" not in vars(kind):
        members = {"saved_tensors": property(_saved_tensors), "__module__": kind.__module__}
        kind._snugfit_restoring = type(kind.__name__, (kind,), members)  # type: ignore[attr-defined]
    return kind._snugfit_restoring  # type: ignore[attr-defined, no-any-return]
