"""Which evaluation is the best, and when to stop."""

import math
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Progress:
    """How far a run has come. All of it goes into a checkpoint."""

    step: int = 0
    position: tuple[int, int] = (0, 0)  # in the training data
    best: dict[str, float] = field(default_factory=dict)  # the metrics of the best evaluation
    since_best: int = 0  # evaluations
    logged: int = 0  # bytes of metrics.csv
    batches: int = 1  # in a step, unless `accumulate` is given: one for each rank that began it


@dataclass(frozen=True)
class EarlyStopping:
    monitor: str
    minimize: bool
    target: float | None
    patience: int | None

    def after_evaluation(self, progress: Progress, metrics: dict[str, float]) -> Progress:
        """Returns the progress with one more evaluation. `since_best` is 0 if that is the best."""
        if not progress.best or self._score(metrics) > self._score(progress.best):
            return replace(progress, best=metrics, since_best=0)
        return replace(progress, since_best=progress.since_best + 1)

    def is_over(self, progress: Progress) -> bool:
        if self.patience is not None and progress.since_best >= self.patience:
            return True
        if self.target is None or not progress.best:
            return False
        return self._signed(progress.best[self.monitor]) >= self._signed(self.target)

    def _score(self, metrics: dict[str, float]) -> tuple[float, float]:
        """Returns a key that is higher for a better evaluation. The loss breaks ties, which an
        accuracy or an AUC on few samples often has."""
        return self._signed(metrics[self.monitor]), -metrics["loss"]

    def _signed(self, value: float) -> float:
        if math.isnan(value):
            return -math.inf
        return -value if self.minimize else value
