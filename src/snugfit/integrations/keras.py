"""`model.fit(..., callbacks=[FitCallback("8GiB")])`, for Keras 3 on its torch back end."""

from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import nn

from snugfit.engine.options import Size
from snugfit.errors import UnsupportedError
from snugfit.integrations.keras_optimizer import KerasOptimizer
from snugfit.integrations.settings import Settings, figures
from snugfit.integrations.steps import Function, Override, planned_call

_HOW_TO_SWITCH = (
    'Set KERAS_BACKEND=torch before Keras is imported, or "backend": "torch" in '
    "~/.keras/keras.json."
)

try:
    import keras
except ModuleNotFoundError as error:
    if error.name == "keras":
        raise ModuleNotFoundError(
            'this callback needs Keras 3: pip install "keras>=3.8"', name="keras"
        ) from None
    if error.name and error.name.partition(".")[0] in ("tensorflow", "jax", "openvino"):
        raise ModuleNotFoundError(
            f"Keras is set to a back end that needs {error.name}, and snugfit needs the torch "
            f"one. {_HOW_TO_SWITCH}",
            name=error.name,
        ) from error
    raise


class FitCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps `fit`, `evaluate` or `predict` within `budget`, and logs the report after each epoch.

    `options` are those of `snugfit.fit`. The model stays fitted after the run.
    """

    def __init__(self, budget: Size = "auto", **options: Any) -> None:
        super().__init__()
        if (backend := keras.backend.backend()) != "torch":
            raise UnsupportedError(
                f"Keras is on its {backend} back end, and snugfit needs the torch one. "
                f"{_HOW_TO_SWITCH}"
            )
        self._settings = Settings(budget, options)
        self._overrides: list[Override] = []
        self._is_training = False

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        self._begin()
        # With a `train_step` of its own, a model may keep its optimizers anywhere.
        optimizer = None if model.optimizer is None else KerasOptimizer(model)
        self._settings.fit(model, optimizer, _Loss())
        self._is_training = True
        self._plan_steps("train_function")
        self._overrides += optimizer.overrides() if optimizer else []

    def on_test_begin(self, logs: Any = None) -> None:
        if self._is_training and self._settings.has_fitted(self.model):
            self._overrides.append(Override(self.model, "test_function", self._with_targets))
        else:
            self.on_predict_begin()
            self._plan_steps("test_function")

    def on_predict_begin(self, logs: Any = None) -> None:
        if not self._settings.has_fitted(self.model):
            self._begin()
            self._settings.fit(self.model, criterion=_Loss())

    def _begin(self) -> None:
        if self.model.jit_compile:
            raise UnsupportedError(
                "a fitted model runs eager kernels. Compile it with jit_compile=False."
            )
        self.on_train_end()

    def _plan_steps(self, function: str) -> None:
        model = self.model
        self._overrides += [
            Override(model, function, self._with_targets),
            Override(model, "compute_loss", partial(planned_call, model, "loss")),
            Override(model, "compute_metrics", partial(_metrics, model)),
        ]

    def _with_targets(self, run: Function, batches: list[Any]) -> Any:
        """Runs a step with its targets counted as inputs, since they are in memory too."""
        targets = [batch[1:] for batch in batches if isinstance(batch, list | tuple)]
        with closing(Override(self.model, "forward", partial(_forward, self.model, targets))):
            return run(batches)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Keras drops the last step's gradients only after the forward pass.
        if type(self.model).train_step is keras.Model.train_step:
            self.model.zero_grad()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs.update(figures(self.model))

    def on_train_end(self, logs: Any = None) -> None:
        self._is_training = False
        while self._overrides:
            self._overrides.pop().close()

    def on_test_end(self, logs: Any = None) -> None:
        if not self._is_training:
            self.on_train_end()


class _Loss(nn.Module):
    """A criterion that tells the model's plans that a planned loss will fill_from_recipes."""


def _forward(
    model: nn.Module, targets: Any, forward: Function, /, *args: Any, **kwargs: Any
) -> Any:
    def run(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return planned_call(model, "forward", run, targets, *args, **kwargs)


def _metrics(model: nn.Module, compute: Function, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return planned_call(model, "metrics", compute, *args, **kwargs)
