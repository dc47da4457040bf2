"""Holds SIGINT and SIGTERM back, so that the ranks of a job can stop at the same step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Signals:
    def __init__(self) -> None:
        self.received = self.agreed = 0  # by this rank; and by any, as of their last barrier

    @contextmanager
    def held(self) -> Iterator[None]:
        """Defers SIGINT and SIGTERM, unless the user has handlers for them."""
        is_main = threading.current_thread() is threading.main_thread()
        ours = [n for n, usual in _DEFAULTS.items() if is_main and signal.getsignal(n) is usual]
        for number in ours:
            signal.signal(number, self._note)
        try:
            yield
        finally:
            for number in ours:
                signal.signal(number, _DEFAULTS[number])

    def _note(self, number: int, _: Any) -> None:
        name, is_second = signal.Signals(number).name, bool(self.received)
        self.received = number
        if is_second:
            self.deliver()
        # The signal may have come in the middle of a `print`.
        os.write(2, f"snugfit: got {name}; stopping at the end of this step\n".encode())

    def agree(self, number: int) -> None:
        self.agreed = number

    def deliver(self) -> None:
        if (number := self.agreed or self.received) == signal.SIGINT:
            raise KeyboardInterrupt
        if number:
            raise SystemExit(128 + number)


def leave_signal_group() -> None:
    """Takes a loader's worker out of its rank's signal group.

    `torchrun` signals a rank's whole group, and a worker's death would end the step that the rank
    means to finish. A worker still ends when its rank does.
    """
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
