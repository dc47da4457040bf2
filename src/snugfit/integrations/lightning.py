"""`Trainer(callbacks=[FitCallback("8GiB")])`, for `lightning` and for `pytorch_lightning`."""

import importlib
import importlib.util
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from snugfit.capture.sources import is_source
from snugfit.checkpoint.streaming import has_pages
from snugfit.engine.options import Size, device_of
from snugfit.errors import UnsupportedError
from snugfit.integrations.lightning_logs import deferred_logs
from snugfit.integrations.settings import Settings, figures
from snugfit.integrations.steps import Function, Override, planned_call

_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError(
        'this callback needs Lightning: pip install "lightning>=2.4"', name="lightning"
    )

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # The two packages are copies of each other, and each accepts only its own callbacks.
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_SHARDING = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")


class FitCallback(Callback):
    """Keeps each step of a `Trainer` within `budget`, and logs the report.

    `options` are those of `snugfit.fit`. The module stays fitted after the run.
    """

    def __init__(self, budget: Size = "auto", **options: Any) -> None:
        self._settings = Settings(budget, options)
        self._overrides: list[Override] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for kind in type(trainer.strategy).__mro__:
            if kind.__name__ in _SHARDING:
                raise UnsupportedError(
                    f"snugfit cannot plan for weights that {kind.__name__} moves. Use one device, "
                    'or strategy="ddp".'
                )
        placing = partial(self._place, trainer.strategy, pl_module)
        self._overrides.append(Override(trainer.strategy, "model_to_device", placing))

    def _place(self, strategy: Any, model: nn.Module, move: Function) -> None:
        """Moves the model for Lightning, and pages what the device has no room for."""
        device = strategy.root_device
        if (device_of(model) or device).type != device.type:
            self._settings.fit(model, device=device)
        move()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        first, *others = trainer.optimizers
        self._remove_overrides()
        combined = _CombinedOptimizer([first, *others]) if others else None
        self._settings.fit(pl_module, combined or first)
        self._overrides += combined.overrides() if combined else []
        self._plan_steps(pl_module)
        ending = partial(_paged_state_first, pl_module)
        self._overrides.append(Override(trainer.strategy, "teardown", ending))

    def _on_evaluation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._remove_overrides()
            if not self._settings.has_fitted(pl_module):
                self._settings.fit(pl_module)
            self._plan_steps(pl_module)

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start

    def _plan_steps(self, model: Any) -> None:
        for name in _STEPS:
            if name != "training_step" or model.automatic_optimization:
                self._overrides.append(Override(model, name, partial(_step, model, name)))
        if not model.automatic_optimization:
            # That step holds backward passes and updates, so each call of a part is planned.
            for path, part in list(model.named_modules())[1:]:
                if type(part).forward is not nn.Module.forward:
                    around = partial(planned_call, model, path)
                    self._overrides.append(Override(part, "forward", around))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if not trainer.barebones:
            pl_module.log_dict(figures(pl_module), on_step=True, on_epoch=False)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._remove_overrides()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._remove_overrides()

    def _remove_overrides(self) -> None:
        while self._overrides:
            self._overrides.pop().close()


def _paged_state_first(model: nn.Module, teardown: Function) -> None:
    """Moves a paged model to the CPU before Lightning's teardown.

    Lightning moves optimizer state to the CPU before the model, which would bring it into RAM.

    The model's own move takes its optimizer's pages along.
    """
    if has_pages(model):
        model.cpu()
    teardown()


def _step(model: nn.Module, name: str, step: Function, *args: Any) -> Any:
    with deferred_logs(model):
        return _planned(model, name, step, *args)


def _planned(model: nn.Module, name: str, step: Function, batch: Any, *indices: Any) -> Any:
    """Runs a step of a `LightningModule` as one planned call. `indices` stay out of the call's
    arguments, or no batch would be like an earlier one."""
    items = batch.values() if type(batch) is dict else batch if type(batch) in (list, tuple) else ()
    if not any(map(is_source, items)):
        return planned_call(model, name, lambda batch: step(batch, *indices), batch)

    def from_items(*items: Any) -> Any:
        parts = zip(batch, items, strict=True) if type(batch) is dict else items
        return step(type(batch)(parts), *indices)

    # A region source is read lazily only if it is an argument itself.
    return planned_call(model, name, from_items, *items)


class _CombinedOptimizer(Optimizer):
    """Shows the parameters and state of several optimizers to `fit`, which takes one."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers, self.defaults = optimizers, {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores the state without the hooks that `Optimizer` would add to `step`: each optimizer
        runs its own."""
        vars(self).update(state)

    # Loading a checkpoint replaces both.
    @property
    def param_groups(self) -> Any:  # type: ignore[override]
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return {w: state for optimizer in self._optimizers for w, state in optimizer.state.items()}

    def step(self, *args: Any, own: Function, **kwargs: Any) -> Any:  # type: ignore[override]
        """Runs one optimizer's own step, in the method that `fit` watches."""
        return own(*args, **kwargs)

    def register_load_state_dict_pre_hook(self, hook: Any, prepend: bool = False) -> Any:
        """Registers the hook on each optimizer, since Lightning loads each by itself."""
        handles = ExitStack()
        for optimizer in self._optimizers:
            handles.callback(optimizer.register_load_state_dict_pre_hook(hook, prepend).remove)
        return SimpleNamespace(remove=handles.close)

    def overrides(self) -> list[Override]:
        def through(own: Function, /, *args: Any, **kwargs: Any) -> Any:
            return self.step(*args, own=own, **kwargs)

        return [Override(optimizer, "step", through) for optimizer in self._optimizers]
