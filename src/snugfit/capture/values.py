"""What tensors hold, apart from where that is at the moment."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from snugfit._torch.tensors import key_of, storage_of, storage_users, version_of
from snugfit.capture.tensors import Layout, new_storage
from snugfit.errors import ExactnessWarning
from snugfit.graph import Kind, Site

_NOWHERE = Site()
_ACTIVATION, _PAGED = Kind.ACTIVATION, Kind.PAGED  # an enum is slow to look its members up


class Value:
    """One version of one storage's bytes. It becomes a `Buffer` of the graph.

    An activation is snugfit's to move: it may be in memory, in a slower tier, in both or in
    neither. So is a *page*, which holds a weight, a gradient or optimizer state from step to step.
    Any other value is *external*: the user's tensors point at its memory.
    """

    __slots__ = (
        *("nbytes", "kind", "layout", "site", "key", "storage", "copy", "actual"),
        *("gone", "version_counter", "version", "blocks", "relaid", "shares"),
    )  # fmt: skip

    def __init__(
        self, nbytes: int, kind: Kind, layout: Layout, site: Site = _NOWHERE, key: int = 0
    ) -> None:
        self.nbytes, self.kind, self.layout, self.site = nbytes, kind, layout, site
        self.key = key  # shared by all versions of one external storage
        self.storage: UntypedStorage | None = None
        self.copy: Any = None  # the runtime's record of a copy in a slower tier
        self.actual: Layout | None = None  # if its kernel did not use the predicted layout
        self.blocks: Any = None  # the runtime's record of its tiles, if a loop has streamed them
        self.relaid: Layout | None = None  # if a loop has stored it in a layout of its own
        self.shares: Any = None  # which rank has which box of it, if each has only some
        self.gone = False  # a page that was overwritten, or an external with no snapshot
        self.version_counter: Tensor | None = None
        self.version: int | None = None

    @property
    def external(self) -> bool:
        return self.kind is not _ACTIVATION and self.kind is not _PAGED

    @property
    def is_kept(self) -> bool:
        """Whether its bytes are in any tier."""
        return self.storage is not None or self.copy is not None or self.blocks is not None

    @property
    def device(self) -> Any:
        return (self.actual or self.layout).device

    @property
    def outdated(self) -> bool:
        """Whether an external no longer holds what the recorded kernels read."""
        if self.version_counter is None or self.version is None:
            return self.gone
        return self.gone or version_of(self.version_counter) != self.version

    def take_bytes(self, other: "Value") -> None:
        """Takes over the memory or the offloaded copy of another value."""
        self.storage, self.copy = other.storage, other.copy

    def as_predicted(self) -> UntypedStorage:
        """Returns the bytes, laid out as the model's Python code was told that they would be."""
        if self.blocks is not None or self.relaid:
            return self._gathered()
        assert self.storage is not None
        if self.actual is None or self.actual.same_addresses(self.layout):
            return self.storage
        warnings.warn(
            f"{self.site.module or 'the model'} ({self.site.source}) made a tensor with strides "
            f"{self.actual.stride} where torch predicts {self.layout.stride}. The values are "
            "right, but sums over them may round differently in this step. Later steps are exact.",
            ExactnessWarning,
            stacklevel=1,
        )
        storage = new_storage(self.layout.span, self.device)
        self.layout.on(storage).copy_(self.actual.on(self.storage))
        return storage

    def _gathered(self) -> UntypedStorage:
        storage = new_storage(self.nbytes, self.device)
        if self.relaid:
            assert self.storage is not None
            self.layout.on(storage).copy_(self.relaid.on(self.storage))
        else:
            self.blocks.copy_to(self.layout.on(storage))
        return storage


class Ref(NamedTuple):
    """A tensor argument: one view of one value."""

    value: Value
    layout: Layout

    def tensor(self) -> Tensor:
        value = self.value
        if value.actual is not None and value.storage is not None and self.layout == value.layout:
            return value.actual.on(value.storage)
        return self.layout.on(value.as_predicted())


class Slot:
    """One storage that the model's code has seen, and the value that it holds now."""

    __slots__ = (
        *("anchor", "deferred", "feeds", "read", "saves", "storage", "tensors", "value", "known"),
    )

    def __init__(self, value: Value, storage: UntypedStorage, anchor: Tensor | None = None) -> None:
        self.value, self.storage = value, storage
        self.anchor = anchor  # of a placeholder: a tensor to take new views from
        self.tensors: list[weakref.ref[Tensor]] = []
        self.saves = 0  # how many `Saved` refer to it
        self.read = False
        self.feeds = False  # it was read by a kernel that may run again
        self.deferred = False  # its placeholders are stand-ins
        self.known: tuple[Value, object] | None = None  # a value, and what `causal_masks` knows

    @staticmethod
    def behind(placeholder: Tensor, value: Value) -> "Slot":
        slot = Slot(value, storage_of(placeholder), placeholder.data)
        slot.tensors.append(weakref.ref(placeholder))
        return slot

    @property
    def visible(self) -> bool:
        """Whether any placeholder is left, besides the two references that this slot holds."""
        return self.anchor is not None and storage_users(key_of(self.storage)) > 2

    @property
    def is_page(self) -> bool:
        return self.value.kind is _PAGED

    def placeholders(self) -> list[Tensor]:
        return [tensor for ref in self.tensors if (tensor := ref()) is not None]


class Saved:
    """What autograd keeps in place of a tensor that it saves for the backward pass."""

    __slots__ = (
        *("__weakref__", "layout", "released", "slot", "tensor", "version", "version_counter"),
        *("leaf", "kind", "attributes"),
    )  # fmt: skip

    def __init__(
        self, slot: Slot | None, version_counter: Tensor | None, released: Callable[[], None]
    ) -> None:
        self.slot, self.version_counter, self.released = slot, version_counter, released
        self.version = None if version_counter is None else version_of(version_counter)
        self.tensor: Tensor | None = None  # of an external
        self.layout: Layout | None = None  # of an activation
        self.leaf: Tensor | None = None  # the user's own object, if autograd would keep that
        self.kind: type[Tensor] = Tensor
        self.attributes: dict[str, Any] = {}
        if slot:
            slot.saves += 1

    def __del__(self) -> None:
        if self.slot:
            self.slot.saves -= 1
        self.released()

    @property
    def has_changed(self) -> bool:
        return self.version_counter is not None and version_of(self.version_counter) != self.version

    def check_unchanged(self) -> None:
        """Raises if the tensor was changed in place. Autograd leaves this check to pack hooks."""
        if self.version_counter is not None and self.has_changed:
            raise changed_after_saving(version_of(self.version_counter), self.version)

    def read(self) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        assert self.slot
        assert self.layout
        return Ref(self.slot.value, self.layout).tensor()


def changed_after_saving(version: int, saved_at: int | None) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: it is at version {version}; expected version {saved_at} instead."
    )
