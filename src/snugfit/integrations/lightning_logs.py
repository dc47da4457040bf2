"""Defers a LightningModule's `self.log` until its values are read.

Logging reads data, which would have half of a recorded step run before the rest is known.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from numbers import Number
from typing import Any

from torch import Tensor

from snugfit._torch.modes import is_recording
from snugfit._torch.patches import temporarily
from snugfit.integrations.steps import Function, Override


@contextmanager
def deferred_logs(model: Any) -> Iterator[None]:
    """Defers `model.log` until the end of the block, or until the trainer's metrics are read."""
    waiting: list[Callable[[], None]] = []

    def flush() -> None:
        logs, waiting[:] = waiting[:], []  # each of them reads the connector too
        for log in logs:
            log()

    def later(log: Function, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        is_plain = isinstance(value, Tensor | Number)  # and not a metric, which goes on changing
        if is_recording() and is_plain:
            value = value.detach().clone() if isinstance(value, Tensor) else value
            waiting.append(partial(log, name, value, *args, **kwargs))
        else:
            flush()
            log(name, value, *args, **kwargs)

    trainer = model.trainer
    watched = _Watched(trainer._logger_connector, flush)
    with closing(Override(model, "log", later)), temporarily(trainer, "_logger_connector", watched):
        yield
    flush()


class _Watched:
    """Stands in for an object, and calls a function before each of its attributes is read."""

    def __init__(self, target: object, before: Callable[[], None]) -> None:
        vars(self).update(_target=target, _before=before)

    def __getattr__(self, name: str) -> Any:
        self._before()
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)
