"""Starts a process group's collectives and waits for them, so that a failure is a `RankError`.

Gloo's `wait` blocks and raises. NCCL's only orders two streams: if a peer is gone, the host hangs
at its next read from the device, until a watchdog thread ends the process. So the host polls such
a collective first, and gives up shortly before the watchdog would.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from snugfit._torch.distributed import backend_of, timeout_of
from snugfit.backends import backend_for
from snugfit.errors import InputError, RankError

_SHARE_OF_TIMEOUT = 0.95  # to stay ahead of the watchdog
_LONGEST_PAUSE = 1e-3  # seconds between two polls of a collective
_LONGEST_RELEASE = 1.0  # seconds, after which something else is taken to hold a tensor
_STORE_PAUSE = 1.0  # seconds between two looks for another rank's abort
_ABORTED = "snugfit/aborted"  # a key in the group's store
_NEVER_SENT = 2**30  # a tag


@dataclass
class _State:
    is_aborted: bool = False
    checked: set[torch.device] = field(default_factory=set)


_STATES: WeakKeyDictionary[Any, _State] = WeakKeyDictionary()  # by process group


class PendingWork(NamedTuple):
    """Collectives or point-to-point messages that have been started."""

    about: str
    works: list[Any]
    deadline: float | None  # by `time.monotonic`; None if their own `wait` times out
    is_released: Callable[[], bool] = lambda: True  # whether the library has let go of the tensors


class Collectives:
    """The connections of one process group. Several instances may stand for the same group."""

    def __init__(self, group: Any) -> None:
        self._group, self._state = group, _STATES.setdefault(group, _State())
        self._libraries = dict(it.split(":") for it in dist.get_backend_config(group).split(","))

    @property
    def message_device(self) -> torch.device:
        """The device on which the group takes small messages: the CPU, if it can."""
        return torch.device("cpu" if "cpu" in self._libraries else next(iter(self._libraries)))

    def runs_on(self, device: torch.device) -> bool:
        """Returns whether an accelerator exchanges its own tensors, in kernels of its own."""
        return not backend_for(device).shares_ram and self._libraries.get(device.type) != "gloo"

    def start(self, about: str, device: torch.device, launch: Callable[[], Any]) -> PendingWork:
        """Calls `launch`, which returns a work or a list of them, for tensors on `device`."""
        with self._failing(about):
            deadline = None
            if self.runs_on(device):
                self._check_exclusive(device)
                deadline = self._deadline(device)
            works = launch()
        return PendingWork(about, works if isinstance(works, list) else [works], deadline)

    def wait(self, pending: PendingWork) -> None:
        with self._failing(pending.about):
            while pending.works:
                if pending.deadline is not None:
                    self._poll(pending.works[0].is_completed, pending.deadline)
                pending.works.pop(0).wait()
        # Gloo's thread lets go after it has reported the end. Until then, no plan can free them.
        patience = time.monotonic() + _LONGEST_RELEASE
        while not pending.is_released() and time.monotonic() < patience:
            time.sleep(_LONGEST_PAUSE / 16)

    def wait_for_stream(self, about: str, device: torch.device) -> None:
        """Waits for the current stream, which may hold collectives that others have started."""
        if self.runs_on(device):
            with self._failing(about):
                event = torch.accelerator.current_stream(device).record_event()
                self._poll(event.query, self._deadline(device))

    def abort(self) -> None:
        """Ends the group, so that the ranks that wait for this one get a `RankError` at once."""
        if self._state.is_aborted:
            return
        self._state.is_aborted = True
        if self._libraries.get("cpu") == "gloo":
            self._close_gloo()
        if set(self._libraries.values()) != {"gloo"}:
            # A kernel does not notice that its peer on the same machine has been aborted.
            with suppress(RuntimeError):
                self._group.get_group_store().set(_ABORTED, "")
            with suppress(RuntimeError):
                self._group.abort()

    @contextmanager
    def _failing(self, about: str) -> Iterator[None]:
        try:
            if self._state.is_aborted:  # an aborted kernel looks like one that has succeeded
                raise dist.DistError("the process group was closed after an earlier error")
            yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            self.abort()
            cause = f" ({error})" if isinstance(error, dist.DistBackendError) else ""
            raise RankError(
                f"rank {self._group.rank()} of {self._group.size()} lost touch with another while "
                f"they exchanged {about}{cause}. That one has died, or did not get there within "
                "the time-out: its own log says why. Restart the job from its last checkpoint."
            ) from error

    def _deadline(self, device: torch.device) -> float:
        backend = backend_of(self._group, device)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG
        timeout: timedelta = timeout_of(backend)
        return time.monotonic() + _SHARE_OF_TIMEOUT * timeout.total_seconds()

    def _poll(self, is_done: Callable[[], bool], deadline: float) -> None:
        began = looked = time.monotonic()
        while not is_done():
            if (now := time.monotonic()) > deadline:
                raise dist.DistError("a collective has timed out")
            if now > looked + _STORE_PAUSE:
                looked = now
                if self._group.get_group_store().check([_ABORTED]):
                    raise dist.DistError("another rank has closed the process group")
            time.sleep(min((now - began) / 16, _LONGEST_PAUSE))

    def _check_exclusive(self, device: torch.device) -> None:
        """Raises on all ranks if two have one card, before the library fails with no reason.

        Indices cannot tell, since a launcher may show each rank only its own card, as number 0.
        """
        if device in self._state.checked:
            return
        store, size = self._group.get_group_store(), self._group.size()
        keys = [f"snugfit/device of {rank}" for rank in range(size)]
        store.set(keys[self._group.rank()], backend_for(device).exclusive_id() or "")
        owners: dict[bytes, int] = {}
        for rank, card in enumerate(map(store.get, keys)):
            if card and owners.setdefault(card, rank) != rank:
                error = InputError(
                    f"ranks {owners[card]} and {rank} have the same GPU, which NCCL refuses. Start "
                    'at most one rank for each GPU, and give each "cuda" or an index of its own. '
                    'Or use "cpu".'
                )
                vars(error)["failed_rank"] = rank
                raise error
        self._state.checked.add(device)

    def _close_gloo(self) -> None:
        """Closes Gloo's connections by letting a wait on each time out, as it has no `abort`."""
        for peer in range(self._group.size()):
            with suppress(RuntimeError):
                if peer != self._group.rank():
                    work = self._group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
                    work.wait(timedelta(milliseconds=1))
