"""`Runner`: a training loop with evaluation, checkpoints and early stopping."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from tqdm import tqdm

from snugfit.backends import backend_for
from snugfit.distributed.group.process_group import TIMEOUT, check_timeout
from snugfit.engine.options import Size, read_options
from snugfit.planner import Plan
from snugfit.runner import folder as folders
from snugfit.runner import randomness
from snugfit.runner.arguments import copied, decoded, is_one_input, moved, on_host
from snugfit.runner.checkpoints import Checkpoint
from snugfit.runner.data_parallel import DataParallelTraining
from snugfit.runner.evaluation import Metrics, evaluate
from snugfit.runner.loader import BatchLoader, Position, RankSampler, ShardingDetector
from snugfit.runner.metrics import AsyncWriter, MetricsLogger
from snugfit.runner.model_context import ModelContext
from snugfit.runner.signals import Signals
from snugfit.runner.step import take_step
from snugfit.runner.stopping import EarlyStopping, Progress

PathName = str | os.PathLike[str]


class Event(NamedTuple):
    kind: str  # "step" or "evaluation"
    step: int
    metrics: dict[str, float]
    is_best: bool = False  # of the evaluations so far


class Prediction(NamedTuple):
    output: Any  # on the CPU
    seconds: list[float]  # of each repeat


class Runner:
    """Trains, evaluates and predicts within a budget. Use it in a `with` statement.

    Under `torchrun`, the ranks share the batches of training and of evaluations.

    Args:
        model: a module, or the path of a file from `torch.export.save`.
        budget: as for `fit`, like `device`, `spill_dir`, `host_budget` and `disk_budget`.
        criterion: called with the model's output and the target.
        scheduler: steps after the optimizer; a `ReduceLROnPlateau` after each evaluation.
        folder: for checkpoints and metrics. With none, nothing is written.
        resume: goes on from the folder's last checkpoint, if it has one.
        precision: "float32", or "bfloat16" for autocast.
        seed: of the order of the data, and of all random draws in training.
        workers: processes that index a dataset ahead of compute; 0 for none.
        timeout: the seconds to wait for a rank that does not answer.
    """

    def __init__(
        self,
        model: nn.Module | PathName,
        budget: Size = "auto",
        *,
        criterion: Callable[[Any, Any], Tensor] | None = None,
        optimizer: Optimizer | None = None,
        scheduler: LRScheduler | None = None,
        folder: PathName | None = None,
        resume: bool = False,
        precision: str = "float32",
        seed: int = 0,
        workers: int = 1,
        device: str | int | torch.device | None = None,
        spill_dir: PathName | None = None,
        host_budget: Size | None = None,
        disk_budget: Size | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        _check_counts(0, seed=seed, workers=workers)
        check_timeout(timeout)
        if resume and folder is None:
            raise ValueError("resume=True needs the folder of the run")
        options = read_options(budget, None, spill_dir, host_budget, disk_budget)
        self._context = ModelContext(model, criterion, optimizer, options, device, precision)
        self._scheduler, self._resume, self._seed, self._workers = scheduler, resume, seed, workers
        self._folder = None if folder is None else Path(folder)
        self._progress, self._random = Progress(), dict[str, Any]()
        # One that can only predict needs no other rank, so a rank may open it alone.
        self._timeout = None if (criterion, optimizer, folder) == (None,) * 3 else timeout
        self._open: tuple[ExitStack, AsyncWriter] | None = None

    @property
    def model(self) -> nn.Module:
        return self._context.given

    @property
    def limits(self) -> dict[str, Any]:
        """The `budget`, `host_budget` and `disk_budget`. Once entered, they are in bytes."""
        return self._context.limits

    def __enter__(self) -> Self:
        if self._open:
            raise RuntimeError("this Runner has been entered already")
        self._parallel = parallel = DataParallelTraining(self.model, self._timeout)
        self._world = world = parallel.world
        with ExitStack() as stack:
            with world.sharing_errors("the start of a Runner"):
                world.check_same(use_of_a_folder=bool(self._folder))
                last = None
                if self._folder:
                    last = stack.enter_context(
                        folders.open_folder(self._folder, self._resume, world)
                    )
                before = folders.context_state(last, world) if last else None
                stack.enter_context(self._context.running(before))
                stack.enter_context(parallel.joined(self._context.optimizer))
                if last:
                    folders.load(last, self._stateful())
                    self._progress, self._random = Progress(**last["standing"]), last["random"]
                    if before and before["ranks"] == world.size:
                        self._update(position=before.get("position", self._progress.position))
                elif not self._progress.step:
                    self._update(batches=parallel.sampler().batches)
            writer = stack.enter_context(closing(AsyncWriter()))
            self._open = stack.pop_all(), writer
        return self

    def __exit__(self, *_: object) -> None:
        if self._open:
            stack, self._open = self._open[0], None
            stack.close()

    def train(
        self,
        data: Any,
        valid: Any = None,
        *,
        steps: int,
        evaluate_every: int | None = None,
        batch_size: int | None = None,
        accumulate: int | None = None,
        metrics: Metrics | None = None,
        monitor: str = "loss",
        minimize: bool | None = None,
        target: float | None = None,
        patience: int | None = None,
        callbacks: Iterable[Callable[[Event], object]] = (),
        checkpoint_seconds: float = 120,
    ) -> dict[str, float]:
        """Trains until the run has taken `steps`, and returns the best evaluation's metrics.

        Args:
            data: a dataset or an iterable of `(inputs, target)`, like `valid`.
            evaluate_every: steps. There is always an evaluation after the last.
            batch_size: of a dataset. With none, each item is a batch.
            accumulate: the batches in a step, on all ranks together. By default, one for each.
            metrics: functions of all outputs and all targets of `valid`, by name.
            monitor: the metric that decides which evaluation is the best.
            minimize: whether lower is better. By default, only for "loss".
            target: stops once `monitor` has reached this.
            patience: stops after this many evaluations in a row that are not the best.
            callbacks: called after each step and evaluation. One that returns True stops the run.
            checkpoint_seconds: between checkpoints, apart from those at evaluations.
        """
        self._writer()
        _check_counts(1, steps=steps, evaluate_every=evaluate_every, accumulate=accumulate)
        _check_counts(1, batch_size=batch_size, patience=patience)
        if self._context.optimizer is None or self._context.criterion is None:
            raise ValueError("to train, give the Runner a criterion and an optimizer")
        if monitor not in (names := ["loss", *(metrics or ())]):
            raise ValueError(f"monitor={monitor!r} is not one of the metrics: {', '.join(names)}")
        if valid is None and (target, patience) != (None, None):
            raise ValueError("target and patience need data to evaluate on: pass `valid`")
        minimize = monitor == "loss" if minimize is None else minimize
        stopping = EarlyStopping(monitor, minimize, target, patience)
        callbacks, signals, world = list(callbacks), Signals(), self._world

        def is_stopped(kind: str, figures: Callable[[], dict[str, float]], *best: bool) -> bool:
            step = self._progress.step
            wishes = [it(Event(kind, step, figures(), *best)) is True for it in callbacks]
            wish, signal = world.barrier("a wish to stop", any(wishes), signals.received)
            signals.agree(signal)
            return bool(wish)

        with ExitStack() as stack:
            stack.enter_context(signals.held() if world.ranks else nullcontext())
            stack.enter_context(world.sharing_errors("the end of training"))
            loader = self._loader(data, batch_size, self._sampler(accumulate), shuffle=True)
            world.check_same(steps=steps, evaluate_every=evaluate_every, accumulate=accumulate)
            world.check_same(**asdict(stopping), use_of_valid=valid is not None)
            step, position = self._progress.step, Position(*self._progress.position)
            batches = stack.enter_context(closing(loader.forever(position)))
            logger = stack.enter_context(self._logger())
            stack.enter_context(self._own_random_state())
            bar = stack.enter_context(_progress_bar(step, steps, world.is_main_rank))
            stop, saved_at = False, time.monotonic()
            while step < steps and not (stop or signals.agreed or stopping.is_over(self._progress)):
                stop = is_stopped("step", self._step(batches, loader, logger))
                bar.update()
                step, is_best = self._progress.step, False
                is_due = stop or step % (evaluate_every or steps) == 0 or step == steps
                if is_due and valid is not None:
                    found = self.evaluate(valid, batch_size=batch_size, metrics=metrics)
                    bar.set_postfix(logger.record(step, "valid", found), refresh=False)
                    self._progress = stopping.after_evaluation(self._progress, found)
                    is_best = not self._progress.since_best
                    if isinstance(self._scheduler, ReduceLROnPlateau):
                        self._scheduler.step(found[monitor])
                    stop |= is_stopped("evaluation", found.copy, is_best)
                is_late = time.monotonic() - saved_at >= checkpoint_seconds
                if is_due or signals.agreed or any(world.barrier("the time", is_late)):
                    self._save(logger, is_best)
                    saved_at = time.monotonic()
        signals.deliver()
        return dict(self._progress.best)

    def evaluate(
        self, data: Any, *, batch_size: int | None = None, metrics: Metrics | None = None
    ) -> dict[str, float]:
        """Returns the mean loss, and `metrics`, on `(inputs, target)` pairs."""
        writer, parallel = self._writer(), self._parallel
        with (
            self._world.sharing_errors("the end of an evaluation"),
            closing(self._loader(data, batch_size, parallel.sampler()).once()) as batches,
        ):
            return evaluate(self._context, parallel, writer, batches, metrics or {})

    def predict(self, inputs: Any, *, repeat: int = 1) -> list[Prediction]:
        """Returns a prediction for one input, or for each of a list or another iterable.

        An input is an array, a tensor, a region source, an encoded image or its path; or several
        arguments, as a tuple or a dictionary. `repeat` runs each that many times, for timing.
        """
        writer, context, results = self._writer(), self._context, []
        _check_counts(1, repeat=repeat)
        loader = BatchLoader(iter([inputs] if is_one_input(inputs) else inputs), self._seed)
        with context.evaluating(), self._parallel.predicting(), closing(loader.once()) as items:
            for item in items:
                arguments, seconds = moved(decoded(item), context.device), []
                for _ in range(repeat):
                    output, began = None, time.perf_counter()
                    output = copied(context.call(arguments))
                    context.synchronize()
                    seconds.append(time.perf_counter() - began)
                results.append((writer.submit(on_host, output), seconds))
        writer.flush()
        return [Prediction(future.result(), seconds) for future, seconds in results]

    def load(self, checkpoint: PathName) -> None:
        """Gives the model the weights in a checkpoint."""
        folders.load(Checkpoint(Path(checkpoint)), {"model": self._context.model})

    def plan(self, inputs: Any, *, accumulate: int = 1) -> Plan:
        """Plans a training step on `inputs`, with the optimizer's state, and runs nothing."""
        self._writer()
        _check_counts(1, accumulate=accumulate)
        return self._context.plan(inputs, accumulates=accumulate > 1)

    def _update(self, **progress: Any) -> None:
        self._progress = replace(self._progress, **progress)

    def _writer(self) -> AsyncWriter:
        if not self._open:
            raise RuntimeError("use the Runner in a `with` statement")
        return self._open[1]

    def _sampler(self, accumulate: int | None) -> RankSampler:
        sampler = self._parallel.sampler(accumulate or self._progress.batches)
        if sampler.batches < sampler.size and self._world.is_main_rank:
            why = "as `accumulate` says" if accumulate else "as when this run began"
            warnings.warn(
                f"only {sampler.batches} of the {sampler.size} ranks get a batch in a step, {why}. "
                f"To use them all, set accumulate to {sampler.size}.",
                RuntimeWarning,
                stacklevel=3,
            )
        return sampler

    def _loader(
        self, data: Any, batch_size: int | None, sampler: RankSampler, shuffle: bool = False
    ) -> BatchLoader:
        pinned = not backend_for(self._context.device).shares_ram
        is_in_a_job = self._world.size > 1
        loader = BatchLoader(
            data, self._seed, shuffle, batch_size, self._workers, pinned, sampler, is_in_a_job
        )
        if is_in_a_job:
            self._world.check_same(**loader.fingerprint)
        if sampler.size > 1 and loader.is_iterated:
            return replace(loader, detector=ShardingDetector(self._world))
        return loader

    def _step(
        self, batches: Iterator[tuple[Any, Position]], loader: BatchLoader, logger: MetricsLogger
    ) -> Callable[[], dict[str, float]]:
        """Takes a step, and returns a function that waits for its figures."""
        figures, position = take_step(self._context, self._parallel, batches, loader)
        if self._scheduler and not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()
        self._update(step=self._progress.step + 1, position=position)
        logged = self._writer().submit(logger.record, self._progress.step, "train", figures)
        if self._world.ranks:  # so that all ranks see a bad loss at the same step
            logged.result()
        return logged.result

    def _stateful(self) -> dict[str, Any]:
        context = self._context
        parts: dict[str, Any] = {"model": context.model, "optimizer": context.optimizer}
        parts["scheduler"] = self._scheduler
        parts["criterion"] = context.criterion if isinstance(context.criterion, nn.Module) else None
        return {name: part for name, part in parts.items() if part is not None}

    def _save(self, logger: MetricsLogger, is_best: bool) -> None:
        self._writer().flush()  # a loss that is not finite stops the run here
        if not self._folder:
            return
        self._update(logged=logger.sync())
        own = self._context.state() | {"position": tuple(self._progress.position)}
        contexts = self._world.gather("what they have learnt", own)
        plain = {"standing": asdict(self._progress), "rig": contexts[0], "other_rigs": contexts[1:]}
        plain["random"] = randomness.get_state(self._context.device)
        folders.save(self._folder, self._stateful(), plain, is_best, self._world)

    @contextmanager
    def _logger(self) -> Iterator[MetricsLogger]:
        progress, folder = self._progress, self._folder if self._world.is_main_rank else None
        with closing(MetricsLogger(folder, progress.step, progress.logged)) as logger:
            try:
                yield logger
            finally:
                self._update(logged=self._writer().after_all(logger.sync))

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        if self._random:
            randomness.set_state(self._random, self._context.device)
        else:
            randomness.reseed(self._seed, device=self._context.device)
        try:
            yield
        finally:
            self._random = randomness.get_state(self._context.device)


def _progress_bar(done: int, total: int, is_shown: bool) -> Any:
    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    seconds = 0.1 if is_terminal else 60  # a log file keeps every update
    intervals = {"mininterval": seconds, "maxinterval": seconds}
    return tqdm(initial=done, total=total, unit="step", disable=not is_shown, **intervals)


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (hasattr(count, "__index__") and count >= least):
            raise ValueError(f"{name}={count!r}: it must be a whole number, {least} or more")
