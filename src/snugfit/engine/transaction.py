"""Work that is recorded on a tape, and taken back unless it is committed."""

import traceback
from typing import Any, Self

from snugfit._torch import settings
from snugfit.capture.rollback import Rollback
from snugfit.engine.driver import Driver
from snugfit.errors import SourceError, SpillError


class Transaction:
    """One call of a model, one recorded backward pass, or one update.

    `rollback` has the Python state to restore. If it `ends_step`, an input that cannot be read
    also takes back what the step's earlier calls did to the weights.
    """

    def __init__(
        self,
        driver: Driver,
        *inputs: Any,
        rollback: Rollback | None = None,
        ends_step: bool = False,
    ) -> None:
        self._driver, self._rollback, self._ends_step = driver, rollback, ends_step
        self._is_open = True
        driver.tape.begin_call(*inputs)

    def commit(self) -> None:
        self._driver.tape.end_call()
        self._is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        self._driver.expect(None)
        if self._is_open:
            self._driver.stop()
            with settings.bare():
                self._driver.tape.undo_call(self._ends_step and isinstance(error, SourceError))
            if self._rollback:
                self._rollback.restore()
        # Its frames would keep the failed step's room in the tier that is short of it.
        error = error if isinstance(error, SpillError) else None
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__
