"""`FitCallback`, for `Trainer`."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback
from transformers.utils import logging

from snugfit.api import fit, report
from snugfit.checkpoint.streaming import has_pages
from snugfit.engine.options import Size, device_of, read_options
from snugfit.errors import UnsupportedError
from snugfit.fitting.fitted import fitting_of
from snugfit.integrations.settings import figures
from snugfit.integrations.steps import Function, Override
from snugfit.integrations.transformers.checkpoints import stream_checkpoints
from snugfit.integrations.transformers.placement import calling_trainer, place_models_with
from snugfit.integrations.transformers.saving import stream_saves

_LOG = logging.get_logger("transformers.trainer")
_OPTIONS = ("methods", "spill_dir", "host_budget", "disk_budget", "write_price")


class FitCallback(TrainerCallback):
    """Keeps a `Trainer` within `budget`. The model stays fitted afterwards.

    Args:
        budget: as for `snugfit.fit`. By default, the model's present one, or else "auto".
        options: `methods`, `spill_dir`, `host_budget`, `disk_budget` and `write_price`, as for
            `snugfit.fit`. The device and the optimizer are Trainer's.
    """

    def __init__(self, budget: Size | None = None, **options: Any) -> None:
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(
                f"FitCallback takes no {', '.join(sorted(unknown))}. It takes budget, "
                f"{', '.join(_OPTIONS)}; the device and the optimizer are Trainer's."
            )
        read_options("auto" if budget is None else budget, **options)
        self._options = options if budget is None else options | {"budget": budget}
        self._checkpointed: list[Any] = []
        self._has_placed = self._has_fitted = False

    def place(self, args: Any, model: nn.Module, device: torch.device) -> None:
        """Moves the model for Trainer, and pages what the device has no room for."""
        if (device_of(model) or device).type != device.type:
            _refuse_sharding(args)
            self._fit(model, device=device)
            self._has_placed = True

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Fits the model early, for a Trainer that only evaluates and for one that resumes."""
        trainer = self._attach(args)
        if trainer and trainer.is_fsdp_enabled:  # it is fitted once it has been sharded
            _refuse_pages(given["model"])
            Override(trainer, "prediction_step", partial(self._predict, trainer))
        elif not self._has_placed:  # fitting again would copy the pages in host memory
            self._fit(given["model"])
        self._has_placed = False

    def _predict(self, trainer: Any, plain: Function, *args: Any, **kwargs: Any) -> Any:
        """Fits a model that Trainer has sharded only to evaluate it. No event comes in time."""
        if not self._has_fitted:
            self._fit(trainer.model)
        return plain(*args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._attach(args)
        model, self._has_placed = given["model"], False
        self._fit(model, given["optimizer"])
        parts = model.modules()
        # A run that failed has left its own switched off.
        self._checkpointed += [m for m in parts if vars(m).get("gradient_checkpointing") is True]
        for part in self._checkpointed:
            part.gradient_checkpointing = False
        if self._checkpointed:
            _LOG.warning(
                "snugfit: gradient checkpointing is off for this run. snugfit recomputes what the "
                "budget needs, with the same results."
            )

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs = given["logs"]
        if "loss" in logs or "train_loss" in logs:
            logs.update(entries := figures(given["model"]))
            state.log_history[-1].update(entries)  # a copy, made before callbacks run

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        while self._checkpointed:
            self._checkpointed.pop().gradient_checkpointing = True
        if figures(model := given["model"]):
            _LOG.info("snugfit's last step:\n%s", report(model))

    def _attach(self, args: Any) -> Any:
        """Returns the Trainer, if it is found."""
        _refuse_sharding(args)
        if trainer := calling_trainer():
            _refuse_other_fsdp(trainer)
            if not trainer.is_fsdp_enabled:  # shards are never paged, and accelerate loads them
                stream_checkpoints(trainer, self._fit)
            # First, so that TensorBoard's callback and its like see what `on_log` adds.
            handler = trainer.callback_handler
            handler.callbacks = sorted(handler.callbacks, key=lambda other: other is not self)
        return trainer

    def _fit(
        self, model: nn.Module, optimizer: Any = None, device: torch.device | None = None
    ) -> None:
        # peft wraps a model that may have a budget already.
        earlier = next(filter(None, map(fitting_of, model.modules())), None)
        names = ("budget", *_OPTIONS)
        kept = {name: getattr(earlier.options, name) for name in names} if earlier else {}
        while hasattr(optimizer, "accelerator_state"):
            optimizer = optimizer.optimizer
        criterion = earlier.roots[-1] if earlier and len(earlier.roots) > 1 else None
        fit(model, **kept | self._options, device=device, optimizer=optimizer, criterion=criterion)
        stream_saves(model)
        self._has_fitted = True


def _refuse_sharding(args: Any) -> None:
    if args.n_gpu > 1:
        raise UnsupportedError(
            f"Trainer sees {args.n_gpu} GPUs and would use nn.DataParallel, which snugfit does "
            "not support. Choose one with CUDA_VISIBLE_DEVICES."
        )
    if args.deepspeed:
        raise UnsupportedError(
            "DeepSpeed and snugfit would both manage the weights. Use one of them."
        )


def _refuse_other_fsdp(trainer: Any) -> None:
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_fsdp_xla_enabled or (plugin and plugin.fsdp_version != 2):
        raise UnsupportedError(
            'snugfit works with version 2 of PyTorch\'s FSDP. Pass fsdp_config={"version": 2}, or '
            "set fsdp_version: 2 in accelerate's config."
        )


def _refuse_pages(model: nn.Module) -> None:
    if has_pages(model):
        raise UnsupportedError(
            "FSDP cannot shard paged weights. Load the model with transformers' own "
            "from_pretrained, and give the budget to FitCallback."
        )


place_models_with(FitCallback)
