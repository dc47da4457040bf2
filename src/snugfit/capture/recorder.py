"""Runs the model's own Python, and records its kernels in place of running them.

The code gets placeholders: plain tensors with the right shapes and no data. Autograd builds its
usual graph over them. When the code needs real data, the recorder asks its owner to flush the tape.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from snugfit._torch import autograd, profiling, settings
from snugfit._torch.dispatch import (
    Args,
    Autocast,
    Kwargs,
    OpOverload,
    autocast_inside,
    autocasting,
    no_autocast,
    no_torch_function,
)
from snugfit._torch.modes import ThreadMode, without_modes
from snugfit._torch.patches import temporarily
from snugfit._torch.tensors import (
    key_of,
    storage_key,
    storage_of,
)
from snugfit.backends import backend_for
from snugfit.capture import (
    barriers,
    causal_masks,
    compiled_regions,
    estimates,
    experts,
    interrupts,
    lists,
)
from snugfit.capture.backward_inference import Origins
from snugfit.capture.barriers import Use
from snugfit.capture.exposure import Exposure
from snugfit.capture.kernel import Change, Kernel
from snugfit.capture.library_ops import by_name, has_unknown_dtype, library_op
from snugfit.capture.op_log import LoggedOp, OpLog
from snugfit.capture.operands import adopt, placeholders, references
from snugfit.capture.operators import (
    Operator,
    Treatment,
    decompose,
    describe,
    is_replayable,
    leaves,
    mapped,
    tensors_among,
    written,
)
from snugfit.capture.prediction import Prediction, signature_of
from snugfit.capture.regions import region_of
from snugfit.capture.rules.attention_dropout import moves_generator
from snugfit.capture.rules.table import rule_for
from snugfit.capture.sites import Locator
from snugfit.capture.survey import raise_if_misused
from snugfit.capture.tape import SMALL, SyncPoint, Tape
from snugfit.capture.tensors import Layout, bytes_by_storage, is_ordinary, is_sparse, tensors_in
from snugfit.capture.values import Ref
from snugfit.errors import UnsupportedError
from snugfit.garbage_collector import fewer_collections, usual_collections
from snugfit.graph import Site
from snugfit.units import KiB

_LONGEST_LIST = 32 * KiB  # of numbers that C++ writes straight into a new tensor
# Their results are quantised, which fake tensors do not say.
_QUANTISING = "quantize_per_", "_make_per_", "_empty_affine_", "_empty_per_", "empty_quantized"


class Warm(Protocol):
    """A call that runs its ops at once, for as long as they are those of a trace."""

    is_following: bool
    pack: Any
    unpack: Any

    def following(self) -> AbstractContextManager[None]: ...
    def finish(self, result: Any) -> None: ...
    def before_reading(self, tensor: Tensor, may_write: bool) -> None: ...
    def deoptimize(self, why: str) -> None: ...


class Speculator(Protocol):
    """Runs the kernels of a cached plan as they are recorded."""

    def run_ahead(self) -> None: ...
    def reserve_copies(self, refs: list[Ref]) -> None: ...
    def squash(self, why: str) -> None: ...


class Recorder(ThreadMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        tape: Tape,
        sites: Locator,
        flush: Callable[[SyncPoint], None],
        pack: Callable[[Tensor], Any],
        backward: bool = False,
        warm: Warm | None = None,
        log: OpLog | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """With `warm`, it only stands by until the call leaves its trace."""
        super().__init__()
        self._warm, self._log, self.began_warm = warm, log, bool(warm)
        self._tape, self._sites, self._run_to, self._pack = tape, sites, flush, pack
        self._busy, self._backward, self._speculator = False, backward, speculator
        self.is_dry = not tape.guards.space
        self._has_flushed = False
        self._is_live = False  # the user's code runs between its ops
        self._exposure = Exposure(tape)
        self.origins = Origins(autograd.next_sequence())

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Spans a recording. Ops are recorded only while the recorder itself is entered too."""
        self._is_live = True
        try:
            # A backward pass in here must not move to autograd's threads, which have no barriers.
            with (
                torch.autograd.set_multithreading_enabled(False),
                nullcontext() if self.began_warm else fewer_collections(),
                profiling.hidden(),
                barriers.guarded(self),
            ):
                yield
        finally:
            self._exposure.forget_arrays()
            self._tape.lent_pages.end_call()
            self._tape.guards.before_running(thoroughly=True)
        self._tape.reclaim()

    @contextmanager
    def taking_over(self) -> Iterator[list[tuple[Ref, bool]]]:
        """Wraps the work that puts a warm call on the tape. That adds the shared memory that its
        kernels have read to the list, each with whether it is to be copied."""
        with self._working():
            watched: list[tuple[Ref, bool]] = []
            yield watched
            with settings.bare():
                for ref, with_copy in watched:
                    self._tape.guards.watch(ref, with_copy)
                self.watch_earlier_calls()

    def watch_earlier_calls(self) -> None:
        """This call's code may write to shared memory that their kernels will read again."""
        slots = (slot for slot in self._tape.slots.values() if slot.value.external and slot.read)
        shared = filter(self._exposure.is_shared, slots)
        self._tape.guards.watch_recipes({slot.value for slot in shared})
        self._tape.copy_sources()

    def _obstruct(self, why: str) -> None:
        if self._log:
            self._log.obstruct(why)

    def _flush(self, sync_point: SyncPoint) -> None:
        self._obstruct(f"it needs data in the middle of the call, for {sync_point.name}")
        self._has_flushed = True
        if not self._is_live:
            return self._run_to(sync_point)
        self._tape.guards.before_running(thoroughly=False)
        self._tape.reclaim()
        with profiling.shown(), usual_collections():
            self._run_to(sync_point)
        return self._tape.copy_sources()

    def records_on(self, tape: Tape) -> bool:
        return tape is self._tape

    def run_until(self, sync_point: SyncPoint) -> None:
        """Runs what has been recorded, for code that is about to work with no op."""
        with self._working(), settings.bare():
            self._flush(sync_point)

    def awaits(self, tensor: Tensor) -> bool:
        """Whether it is a placeholder, or has a recorded change to come."""
        return is_ordinary(tensor) and not self._tape.is_ready(tensor)

    def before_reading(self, tensor: Tensor, use: Use = Use.READ) -> None:
        if self._warm and self._warm.is_following:
            self._warm.before_reading(tensor, may_write=use is not Use.READ)
        if not (self._busy or (self._warm and self._warm.is_following)):
            with self._working(), settings.bare():
                if is_ordinary(tensor):
                    self._settle("a read from Python", [tensor])
                    if use is not Use.READ:
                        self._expose(tensor, use)

    def _expose(self, tensor: Tensor, use: Use) -> None:
        """Notes that code which no recorder sees may write to the tensor from here on."""
        tape, storage = self._tape, storage_of(tensor)
        self._obstruct("it takes the address of a tensor")
        if self._speculator:
            self._speculator.squash("it takes the address of a tensor")
        if use is Use.STORAGE:
            tape.lent.pop(key_of(storage), None)
        # A launcher asks for the address at each launch. On an accelerator that is relied on,
        # unless the number is kept, since the host would have to wait for each comparison.
        is_for_now = use is not Use.ALIAS and not tensor.is_cpu
        if not is_for_now:
            tape.exposed[key_of(storage)] = StorageWeakRef(storage)
        if slot := tape.slots.get(key_of(storage)):
            slot.known = None
        if slot and slot.read:
            (tape.guards.detach_readers if is_for_now else tape.guards.watch_readers)(slot.value)

    def before_random_state(self, generator: torch.Generator) -> None:
        if self._busy:
            return
        device, pending = generator.device, self._tape.pending()
        if waiting := [it for it in pending if it.generator and it.generator.device == device]:
            with self._working(), settings.bare():
                if any(map(moves_generator, waiting)):
                    self._flush(SyncPoint("a use of the random state", self._sites.here()))

    def run_compiled(self, region: Any, inputs: list[Any], whole: Callable[..., Any]) -> Any:
        """Records the kernels of a compiled region, or else runs it `whole`, on real tensors."""
        if self._busy:
            return whole(region, inputs)
        if self._warm and self._warm.is_following:
            self._warm.deoptimize("it calls a compiled region")
        self._obstruct("it calls a compiled region")
        if call := compiled_regions.recordable(region):
            if not self._backward:
                self._tape.note_split_region()
            return call(inputs)
        for tensor in tensors_in(inputs):
            barriers.read(tensor, Use.ADDRESS)
        with self._working(), without_modes():
            self._settle("a compiled region", [], always=True)  # it may draw random numbers
            return whole(region, inputs)

    def track(self, tensor: Tensor) -> None:
        with no_torch_function():
            if is_ordinary(tensor):
                self._tape.track(tensor)

    def _working(self) -> AbstractContextManager[None]:
        return temporarily(self, "_busy", True)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        interrupts.deliver()
        if types and any(
            kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types
        ):
            self._note_op(None)
            return NotImplemented  # the subclass turns it into ops on ordinary tensors
        operator = describe(op, self._tape.device.type) if isinstance(op, OpOverload) else None
        if self._warm and self._warm.is_following:
            if operator:
                return op(*args, **kwargs)  # the warm step sees it next
            self._warm.deoptimize(f"it calls {op.name()}")
        if operator and operator.treatment is Treatment.COMPOSITE:
            with self:
                return decompose(op, args, kwargs)
        was_busy, self._busy = self._busy, True
        try:
            with no_torch_function():
                if operator:
                    return self._dispatch(op, operator, args, kwargs)
                # A higher-order op runs code of its own, which may touch any tensor.
                self._tape.catch_up()
                pages = filter(None, map(self._tape.page_of, tensors_in((args, kwargs))))
                slots = (*self._tape.visible(), *dict.fromkeys(pages))
                self._flush(SyncPoint(op.name(), self._sites.here(), (), slots))
                return op(*args, **kwargs)
        finally:
            self._busy = was_busy

    def _dispatch(self, op: OpOverload, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        if not self._backward and autograd.pack_hook() != self._pack:
            self._obstruct("it has saved-tensor hooks of its own, as activation checkpointing does")
            self.origins.foreign.update((autograd.next_sequence() - 1, autograd.next_sequence()))
        tensors = tensors_among(args, kwargs)
        self._tape.catch_up(tensors)
        is_set_to_itself = op is torch.ops.aten.set_.source_Tensor and args[0] is args[1]
        if is_set_to_itself and self._tape.page_of(args[0]):  # by `register_parametrization`
            self._obstruct("it sets the memory of a weight")
            return args[0]
        is_opaque = operator.treatment is Treatment.OPAQUE or operator.name.startswith(_QUANTISING)
        autocast = autocast_inside(op)
        if is_opaque or not all(map(is_ordinary, tensors)) or has_unknown_dtype(op, args, autocast):
            self._note_op(None)
            return self._run_opaque(op, operator, args, kwargs, tensors)
        if self._log and any(tensor.is_conj() or tensor.is_neg() for tensor in tensors):
            self._log.obstruct("it has a conjugate view")
        if operator.name == "lift_fresh":  # of what `torch.tensor` has just filled
            self._exposure.note_made(tensors, [])
        if operator.treatment is Treatment.METADATA:
            self._note_op((op, signature_of([*args[1:], *kwargs.values()])))
            return self._view(op(*args, **kwargs))
        if self._tape.is_paging and lists.is_elementwise(operator.name, args):
            self._obstruct("it has an op on a list of paged tensors")
            return lists.one_by_one(partial(self._dispatch, op, operator), args, kwargs)
        if self._tape.is_paging and (fewer := self._with_used_experts(op, operator, args)):
            args, tensors = fewer, tensors_among(fewer, kwargs)
            self._note_op(None)
        if operator.name in causal_masks.ATTENTION and (
            leaner := causal_masks.without_square_mask(self._tape, op, args, kwargs)
        ):
            (args, kwargs), tensors = leaner, tensors_among(*leaner)
            self._note_op(None)
        result = self._compute(op, operator, args, kwargs, tensors, autocast)
        if operator.name in causal_masks.FOLLOWED and not (operator.writes or "alpha" in kwargs):
            again = partial(self._for_the_last_row, op, operator, kwargs)
            causal_masks.follow(self._tape, operator.name, args, result, again)
        return result

    def _for_the_last_row(
        self, op: OpOverload, operator: Operator, kwargs: Kwargs, args: Args
    ) -> Any:
        self._obstruct("it makes a causal mask for a long context")
        self._note_op(None)
        return self._compute(op, operator, args, kwargs, tensors_among(args, kwargs), ())

    def _compute(
        self,
        op: OpOverload,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        tensors: list[Tensor],
        autocast: Autocast,
    ) -> Any:
        """Records a kernel, or runs it at once if it is trifling or has no prediction."""
        prediction = self._tape.predictor.predict(op, args, kwargs)
        self._note_op(prediction)
        targets = written(operator, args, kwargs)
        sources = tensors[operator.ignores_data :]
        if autocast and prediction and self._may_try_out(op):
            # A fake kernel knows nothing of autocast, so it is believed once it has been right.
            kind = op, autocast, *(tensor.dtype for tensor in tensors)
            if kind not in self._tape.predictor.confirmed:
                result = self._run_opaque(op, operator, args, kwargs, tensors)
                types = [it.dtype for it in leaves(result) if isinstance(it, Tensor)]
                if types == [it.layout.dtype for it in prediction.fresh]:
                    self._tape.predictor.confirmed.add(kind)
                return result
        if prediction:
            made = [result.layout for result in prediction.fresh] + list(map(Layout.of, targets))
            is_blank = operator.name in ("empty", "empty_strided")
            # A weight may be unpacked into it, and then it would stay in memory for the whole call.
            may_be_direct = not (operator.random or (is_blank and self._tape.is_paging))
            is_list = op is torch.ops.aten.empty.memory_format and _may_be_a_list(made[0])
            if is_list or (may_be_direct and self._is_bookkeeping(made, sources, targets)):
                self._tape.guards.take_room(sum(result.nbytes for result in prediction.fresh))
                return self._run_directly(op, args, kwargs, targets)
            if any(layout.device == self._tape.device for layout in made):
                return self._record(op, operator, prediction, args, kwargs, tensors, targets)
        if targets or operator.ignores_data:
            return self._run_opaque(op, operator, args, kwargs, sources)
        return self._run_on_data(op, operator, args, kwargs, tensors)

    def _with_used_experts(self, op: OpOverload, operator: Operator, args: Args) -> Args | None:
        def numbers(indices: Tensor) -> list[int]:
            self._obstruct("it chooses experts by its data")
            self._settle(operator.name, [indices])
            return indices.flatten().tolist()

        if operator.writes or operator.ignores_data:
            return None
        fewer = experts.compacted(self._tape, op, args, numbers)
        if fewer is args and self._has_flushed:  # or else a plan can read the whole stack ahead
            fewer = experts.with_single_matrices(self._tape, args)
        if fewer is not args and self._speculator:
            self._speculator.squash("it chooses experts by its data")
        return None if fewer is args else fewer

    def _may_try_out(self, op: OpOverload) -> bool:
        """Whether kernels really run, and this one is neither known nor perhaps too large."""
        return bool(self._tape.guards.space) and not (library_op(op) or rule_for(op))

    def _note_op(self, description: Hashable) -> None:
        """Notes an op for the latest autograd node, so that equal nodes can share their formula."""
        if not (self._backward or self.began_warm) and torch.is_grad_enabled():
            self.origins.ops.setdefault(autograd.next_sequence() - 1, []).append(description)

    def _view(self, result: Any) -> Any:
        for item in leaves(result):
            if isinstance(item, Tensor):
                self._tape.track(item)
        return result

    def _is_bookkeeping(
        self, made: list[Layout], sources: list[Tensor], targets: list[Tensor]
    ) -> bool:
        """Small masks, positions and counters: models branch on them, and they cost nothing."""
        return (
            all(map(self._is_trifle, made))
            and all(map(self._tape.is_ready, sources))
            and all(self._tape.slot_of(target).value.nbytes <= SMALL for target in targets)
        )

    def _is_trifle(self, result: Layout) -> bool:
        return not (
            result.dtype.is_floating_point or result.dtype.is_complex or result.span > SMALL
        )

    def _record(
        self,
        op: OpOverload,
        operator: Operator,
        prediction: Prediction,
        args: Args,
        kwargs: Kwargs,
        tensors: list[Tensor],
        targets: list[Tensor],
    ) -> Any:
        tape = self._tape
        self._watch(tensors[operator.ignores_data :])
        slots = dict.fromkeys(map(tape.slot_of, targets))
        if lists.counts_as_it_runs(operator.name):
            torch.autograd.graph.increment_version(targets)
        kernel = self._kernel(op, operator, prediction, args, kwargs)
        is_final = self._backward and not prediction.fresh and all(s.value.external for s in slots)
        kernel.changes = [tape.overwrite(slot, kernel.site, is_final) for slot in slots]
        for slot in map(tape.slot_of, tensors[operator.ignores_data :]):
            slot.read, slot.feeds = True, slot.feeds or not is_final
        results = placeholders(tape, kernel, tensors)
        tape.kernels.append(kernel)
        tape.lent_pages.end_launch()
        if self._log:
            self._log.add_op(LoggedOp(op, kernel.args, kernel.kwargs, kernel.changes, kernel))
        if (
            targets
            and self._is_live
            and any(self._is_read_unseen(target, operator) for target in targets)
        ):
            self._flush(SyncPoint(operator.name, kernel.site))
        elif self._speculator:
            self._speculator.run_ahead()
        return prediction.nested(results)

    def _is_read_unseen(self, target: Tensor, operator: Operator) -> bool:
        """Whether a write to it has to run at once, since Python may read it next with no op."""
        slot = self._tape.slots[storage_key(target)]
        if not slot.value.external:
            return False
        return self._exposure.is_exposed(slot) or (
            not self._backward and self._exposure.is_read_through_array(target, slot, operator)
        )

    def _watch(self, tensors: list[Tensor], may_flush: bool = True) -> None:
        """Guards the operands that Python may write to, with no op, before their kernel runs."""
        if not (self._is_live and (found := self._exposure.to_guard(tensors))):
            return
        tape = self._tape
        refs = [(ref, is_likely and not self._backward) for ref, is_likely in found]
        if self._speculator:
            self._speculator.reserve_copies([ref for ref, _ in refs])
        for ref, with_copy in refs if self._log else ():
            self._log.watch(ref, with_copy)  # type: ignore[union-attr]
        lacking = [ref for ref, with_copy in refs if not tape.guards.watch(ref, with_copy)]
        room = sum(region_of(ref.layout).nbytes for ref in lacking)
        if lacking and may_flush and tape.guards.can_make_room(room):
            self._flush(SyncPoint("a copy of shared memory", self._sites.here(), workspace=room))
            tape.guards.grant(room)
            self._watch(tensors, may_flush=False)

    def _kernel(
        self, op: OpOverload, operator: Operator, prediction: Prediction, args: Args, kwargs: Kwargs
    ) -> Kernel:
        refs, keywords, reads = references(self._tape, operator, args, kwargs)
        site, sequence = self._sites.here(), autograd.next_sequence() - 1
        self.origins.sites.setdefault(sequence, site)
        generator = None
        if operator.random:
            own = (item for item in (*args, *kwargs.values()) if isinstance(item, torch.Generator))
            device = next((made.layout.device for made in prediction.fresh), self._tape.device)
            generator = next(own, None) or backend_for(device).generator()
        return Kernel(
            *(op, operator, prediction, refs, keywords, reads, site, settings.current()),
            *(is_replayable(operator, args), generator, sequence),
            backward=self._backward,
            paging=self._tape.is_paging,
            autocast=autocast_inside(op),
        )

    def _run_directly(
        self, op: OpOverload, args: Args, kwargs: Kwargs, targets: list[Tensor]
    ) -> Any:
        slots = dict.fromkeys(self._tape.slot_of(t) for t in targets if is_ordinary(t))
        logged = self._log_directly(op, args, kwargs, targets)
        for slot in slots:
            logged.append(change := self._tape.overwrite(slot, Site()))
            change.new.storage = change.claim()
        with profiling.shown(), autocasting(autocast_inside(op)):
            result = op(*args, **kwargs)
        for slot in slots:
            slot.value.nbytes = slot.storage.nbytes()
        return self._exposure.note_made(result, [args, *kwargs.values()])

    def _log_directly(
        self, op: OpOverload, args: Args, kwargs: Kwargs, targets: list[Tensor]
    ) -> list[Change]:
        """Returns the list that the op's changes are to be added to."""
        if not self._log or self._log.obstacle:
            return []

        def logged(tensor: Tensor) -> Ref | Layout:
            is_target, layout = any(tensor is target for target in targets), Layout.interned(tensor)
            return Ref(self._tape.slot_of(tensor).value, layout) if is_target else layout

        keywords = {name: mapped(logged, Tensor, item) for name, item in kwargs.items()}
        self._log.add_op(made := LoggedOp(op, mapped(logged, Tensor, args), keywords, [], None))
        return made.changes

    def _run_opaque(
        self, op: OpOverload, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor]
    ) -> Any:
        self._obstruct(f"it calls {op.name()}, which snugfit cannot see into")
        if tensors or op.namespace == "aten":
            ordinary = list(filter(is_ordinary, tensors))
            # Beside its result, a sparse kernel often makes a dense copy of an operand.
            copies = 2 if any(map(is_sparse, tensors)) else 1
            self._settle(operator.name, ordinary, operator.random, copies)
        if self._speculator:
            self._speculator.squash(f"no plan has room for {op.name()}")
        result = self._run_directly(op, args, kwargs, written(operator, args, kwargs))
        given = bytes_by_storage(tensors_among(args, kwargs), self._tape.device)
        for item in leaves(result):
            if isinstance(item, Tensor) and is_ordinary(item) and storage_key(item) not in given:
                self._tape.lend(storage_of(item))
        return result

    def _settle(
        self, name: str, tensors: list[Tensor], always: bool = False, copies: int = 0
    ) -> None:
        """Makes the tensors real, with no recorded kernel still waiting to use them, and with room
        for so many `copies` of them."""
        self._tape.catch_up(tensors)
        known = (self._tape.slots.get(storage_key(tensor)) for tensor in tensors)
        slots = list(dict.fromkeys(filter(None, known)))
        lazy = tuple(slot for slot in slots if not slot.value.external)
        activations = [slot for slot in lazy if not (slot.is_page or slot.deferred)]
        pages = [slot for slot in lazy if slot.is_page]
        if lazy or ((always or any(slot.read for slot in slots)) and self._tape.pending()):
            guess = sum(slot.value.nbytes for slot in lazy) * copies
            self._flush(SyncPoint(name, self._sites.here(), (), lazy, workspace=guess))
        for slot in activations:
            self._tape.lend(slot.storage)
        for slot in pages:
            self._tape.lent_pages.add(slot.storage)

    def _run_on_data(
        self, op: OpOverload, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor]
    ) -> Any:
        """For ops whose results cannot be predicted: `item`, `nonzero`, a boolean index."""
        nbytes = sum(Layout.of(tensor).nbytes for tensor in tensors)
        if nbytes <= SMALL and not operator.random and all(map(self._tape.is_ready, tensors)):
            self._log_directly(op, args, kwargs, [])
            with autocasting(autocast_inside(op)):
                return self._exposure.note_made(op(*args, **kwargs), tensors)
        key = hash((op, *map(Layout.of, tensors)))
        kernel = self._kernel(op, operator, Prediction(key, [], None, 0, nbytes, 0), args, kwargs)
        # Results other than indices take at most a copy of the operands.
        indices = estimates.indices(operator.name, map(Layout.of, tensors))
        if known := library_op(op):
            nbytes += known.workspace(by_name(op, mapped(Layout.of, Tensor, args)))
        try:
            self._flush(
                SyncPoint(operator.name, kernel.site, (*kernel.reads,), (), nbytes + indices)
            )
        except UnsupportedError:
            raise_if_misused(op, args, kwargs)  # that says more than a lack of data
            raise
        # Catching up has dropped the slots of operands that no kernel on the tape reads.
        kernel = self._kernel(op, operator, kernel.prediction, args, kwargs)
        real = mapped(Ref.tensor, Ref, kernel.args)
        keywords = {name: mapped(Ref.tensor, Ref, item) for name, item in kernel.kwargs.items()}
        with no_autocast(), autocasting(kernel.autocast), profiling.shown():
            returned = op(*real, **keywords)
        made = [item for item in leaves(returned) if isinstance(item, Tensor)]
        inputs = {key_of(value.storage) for value in kernel.reads if value.storage is not None}
        if not all(is_ordinary(result) and storage_key(result) not in inputs for result in made):
            return self._run_opaque(op, operator, args, kwargs, tensors)
        if made:
            returned = adopt(self._tape, kernel, self._exposure.note_made(returned, []))
            for tensor in tensors:
                slot = self._tape.slot_of(tensor)
                slot.read = slot.feeds = True
            self._watch(tensors, may_flush=False)
        return returned


class UpdateRecorder(Recorder):
    """Records work on pages that builds no graph, such as an optimizer's step."""

    def _is_trifle(self, result: Layout) -> bool:
        """Optimizers count their steps in floats, and read them for each weight. Bytes are
        quantised state."""
        is_state = result.dtype in (torch.uint8, torch.int8)
        return result.numel == 1 or (super()._is_trifle(result) and not is_state)

    def _is_read_unseen(self, target: Tensor, operator: Operator) -> bool:
        slot = self._tape.slots[storage_key(target)]
        return slot.value.external and self._exposure.is_exposed(slot)


def _may_be_a_list(result: Layout) -> bool:
    """Whether C++ may be making a tensor of a list of numbers, as `ctc_loss` does of lengths."""
    return result.device.type == "cpu" and len(result.shape) == 1 and result.span <= _LONGEST_LIST
