"""Keeps what is computed from a fitted model's results within its budget.

Results that are large enough to matter are tracked: their ops come here, and so do those of the
ops' results, up to the first op that reads another model's weights.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from snugfit._torch import autograd
from snugfit._torch.dispatch import no_torch_function
from snugfit.capture import paged, stand_in
from snugfit.capture.operators import tensors_among
from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.capture.tracked import Tracker
from snugfit.fitting import active
from snugfit.fitting.active import Args, Function, Kwargs
from snugfit.fitting.session import Session
from snugfit.fitting.tensor_code import is_weight, name_of

_LEAST_GROWTH = 32  # times a result's own size, which a loss is taken to need at least
_NOTABLE = 8  # one part of the capacity in so many
_GIVE_THE_USERS_OWN = {
    "__get__",
    "__deepcopy__",
    "__reduce_ex__",
    "tolist",
    "grad",
}


class Results:
    def __init__(self, session: Session) -> None:
        self._session, self._tape, self._tracker = session, session.driver.tape, Tracker(self)
        self._thread = threading.get_ident()  # that has called the model last
        session.report_results_to(self.track)

    def before_call(self) -> None:
        """What the program keeps from earlier steps is its own from here on."""
        self._thread = threading.get_ident()
        self._session.steps.begin_inference()
        if self._session.begin_step_if_idle():
            self._tape.live.forget(self._tape.live.entries)

    @contextmanager
    def in_method(self) -> Iterator[None]:
        """Wraps a method, which may well be a getter that must not disturb a step under way."""
        session, self._thread = self._session, threading.get_ident()
        if session.is_between_steps:
            self.before_call()
        try:
            yield
        finally:
            session.end_tensor_code()

    def track(self, result: Any, inputs: list[Tensor], only_live: bool = False) -> None:
        """Counts and marks what a call has made. With `only_live`, that is known already."""
        session, tape = self._session, self._tape
        if session.planning.limit is None or session.driver.sharing or autograd.is_transforming():
            return
        given = {*map(id, inputs)}
        with no_torch_function():
            made = [it for it in tensors_in(result) if id(it) not in given and self._matters(it)]
            if only_live:
                made = [it for it in made if tape.is_live(it)]
            tape.live.add(made, inputs)
        for tensor in made:
            self._tracker.mark(tensor)

    def _matters(self, tensor: Tensor) -> bool:
        """Returns False for one so small that even all pairs of its rows would take little room."""
        if stand_in.owner_of(tensor) or paged.owner_of(tensor) or not is_ordinary(tensor):
            return False
        growth = max((_LEAST_GROWTH, *tensor.shape)) if tensor.numel() > 1 else 0
        is_large = _NOTABLE * growth * tensor.nbytes > self._session.planning.capacity
        is_activation = tensor.is_floating_point() or tensor.is_complex()
        is_here = tensor.device == self._tape.device
        return is_large and is_activation and is_here and not self._tape.is_weight(tensor)

    def compute(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        session, tensors = self._session, tensors_among(args, kwargs)
        is_inside = session.is_calling or autograd.current_pass() != -1 or active.thread.mode
        is_traced = autograd.is_transforming() or autograd.is_exporting()
        if is_inside or is_traced or self._thread != threading.get_ident():
            return function(*args, **kwargs)
        with no_torch_function():
            is_foreign = any(is_weight(it) and not self._tape.is_weight(it) for it in tensors)
        if is_foreign or active.thread.block:
            return function(*args, **kwargs)
        result = session.tensor_code.run(function, args, kwargs, must_run=True)
        if name_of(function) not in _GIVE_THE_USERS_OWN:
            self.track(result if isinstance(result, Tensor | tuple | list) else (), tensors)
        return result

    def close(self) -> None:
        self._tracker.close()
