"""Metrics, as CSV and for TensorBoard, written on a thread behind the training loop."""

import csv
import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, SupportsFloat

from torch.utils.tensorboard import SummaryWriter

_MOST_BEHIND = 8


class AsyncWriter:
    """Turns results into numbers, which waits for the device, while the device goes on."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "snugfit-metrics")
        self._pending: deque[Future[Any]] = deque()

    def submit(self, work: Callable[..., Any], *args: Any) -> Future[Any]:
        """Queues `work`, and raises the errors of earlier work."""
        while self._pending and (self._pending[0].done() or len(self._pending) > _MOST_BEHIND):
            self._pending.popleft().result()
        self._pending.append(self._thread.submit(work, *args))
        return self._pending[-1]

    def flush(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def after_all(self, work: Callable[[], int]) -> int:
        """Runs `work` last, and drops the errors of earlier work: one is being raised already."""
        self._pending.clear()
        return self._thread.submit(work).result()

    def close(self) -> None:
        self._thread.shutdown()


class MetricsLogger:
    def __init__(self, folder: Path | None, step: int, length: int) -> None:
        """Goes on from a `step` at which the CSV file had this `length`, and forgets the rest."""
        self._file = self._board = None
        if folder:
            self._file = (folder / "metrics.csv").open("a", newline="", encoding="utf-8")
            self._file.truncate(kept := min(length, self._file.tell()))
            if not kept:
                csv.writer(self._file).writerow(["step", "metric", "value"])
            # TensorBoard reads files by name, and names are in order only from second to second.
            if any(folder.glob(f"tensorboard/*.tfevents.{int(time.time())}.*")):
                time.sleep(1)
            self._board = SummaryWriter(folder / "tensorboard", purge_step=step + 1)

    def record(self, step: int, split: str, given: Mapping[str, SupportsFloat]) -> dict[str, float]:
        metrics = {name: float(value) for name, value in given.items()}
        if split == "train" and not math.isfinite(metrics["loss"]):
            raise FloatingPointError(
                f"the loss is {metrics['loss']} at step {step}. No checkpoint has been written "
                "since. A lower learning rate may help."
            )
        if self._file and self._board:
            for name, value in metrics.items():
                csv.writer(self._file).writerow([step, f"{split}/{name}", value])
                self._board.add_scalar(f"{split}/{name}", value, step)
            self._file.flush()
        return metrics

    def sync(self) -> int:
        """Flushes the files to the disk, and returns the length of the CSV file."""
        if not (self._file and self._board):
            return 0
        self._board.flush()
        self._file.flush()
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        if self._file and self._board:
            self._file.close()
            self._board.close()
