"""Lightning with and without the callback."""

import copy
import csv
import importlib
import pickle
import sys

import lightning.pytorch as lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
import torchmetrics
from allocator import allocator_peak
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from twins import assert_same, batch, stack

import snugfit
from snugfit.integrations.lightning import FitCallback
from snugfit.integrations.steps import Override
from snugfit.units import MiB

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning"),
]
UNTILED = {"methods": ("offload", "recompute")}


class Steps:
    """Has no `forward`, and much of its memory is in the loss."""

    def __init__(self, body=None):
        super().__init__()
        self.body = body or stack(nn.Dropout(0.1), depth=8)
        self.recorded = []

    def loss(self, batch, name):
        x, y = batch
        self.recorded.append(torch.utils._python_dispatch.is_in_torch_dispatch_mode())
        loss = (self.body(x).float().sin().cos().exp().tanh() - y).square().mean()
        self.log(name, loss, on_epoch=True, batch_size=len(x))
        return loss

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch, "train")}

    def validation_step(self, batch):
        self.loss(batch, "valid")

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.loss(batch, "test")

    def predict_step(self, batch, batch_idx):
        return self.body(batch[0]) + batch_idx

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Module(Steps, lightning.LightningModule):
    pass


class OldModule(Steps, pytorch_lightning.LightningModule):
    pass


class Adversaries(lightning.LightningModule):
    def __init__(self, body=None):
        super().__init__()
        body = body or stack(depth=16)
        self.automatic_optimization = False
        self.parts = nn.ModuleDict(
            {"maker": body[: len(body) // 2], "judge": body[len(body) // 2 :]}
        )

    def training_step(self, batch):
        maker, judge = self.parts.values()
        made = maker(batch[0])
        losses = lambda: judge(made).var(), lambda: (judge(batch[1]) - judge(made.detach())).var()
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss())
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in self.parts.values()]


def trainer_with(*callbacks, package=lightning, **options):
    torch.manual_seed(0)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = dict.fromkeys(quiet, False) | {"max_epochs": 2, "accelerator": "cpu"}
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


def loader(count=2):
    return DataLoader([(batch(), batch()) for _ in range(count)], None)


def state(trainer):
    optimizers = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
    logs = {k: v for k, v in trainer.callback_metrics.items() if "snugfit" not in k}
    return copy.deepcopy((dict(trainer.lightning_module.state_dict()), optimizers, logs))


def test_a_step_sees_what_it_has_logged_and_a_metric_is_logged_as_it_was():
    class Reading(Module):
        def __init__(self):
            super().__init__(stack())
            self.total = torchmetrics.SumMetric(nan_strategy="disable")

        def training_step(self, batch):
            loss = self.loss(batch, "train")
            loss = loss / self.trainer.callback_metrics["train"]
            for name, value in ("first", loss), ("second", 2 * loss):
                self.total(value.detach())
                self.log(name, self.total)
            return loss

    def run(*callbacks):
        (trainer := trainer_with(*callbacks, max_epochs=1)).fit(Reading(), loader())
        return state(trainer)

    assert_same(run(FitCallback("3MiB", **UNTILED)), run())


def moved(model):
    report = snugfit.report(model)
    assert report.measured_peak <= report.budget
    return bool(report.bytes_offloaded or report.ops_recomputed)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Module, {}),
        (Module, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}),
        (Module, {"precision": "bf16-mixed"}),
        (OldModule, {"package": pytorch_lightning}),
    ],
)
def test_all_four_stages_are_the_same_bit_for_bit(kind, options):
    def run(*callbacks):
        trainer, model, data = trainer_with(*callbacks, **options), kind(), loader()
        trainer.fit(model, data, data)
        trained, tested = state(trainer), trainer.test(model, [data, data], verbose=False)
        return model, (trained, tested, trainer.predict(model, data))

    (_, want), (model, got) = run(), run(FitCallback("3MiB", **UNTILED))
    assert_same(got, want)
    assert moved(model)
    snugfit.release(model)
    assert not any(name.endswith(("_step", "forward")) for name in vars(model))


def test_the_whole_step_stays_in_the_budget_and_the_report_is_logged(tmp_path):
    def peak(*callbacks):
        logger = lightning.loggers.CSVLogger(tmp_path, version=len(callbacks))
        trainer = trainer_with(*callbacks, logger=logger, log_every_n_steps=1)
        model, data = Module(), loader(1)
        return allocator_peak(lambda: trainer.fit(model, data, data), model, *data.dataset[0])

    assert peak(FitCallback("2.5MiB")) <= 2.5 * MiB < peak() / 3
    with (tmp_path / "lightning_logs/version_1/metrics.csv").open() as file:
        peaks = [row["snugfit/measured_peak"] for row in csv.DictReader(file)]
    assert [MiB < float(peak) <= 2.5 * MiB for peak in peaks if peak] == [True, True]


def test_steps_that_fit_are_left_alone_whatever_their_index():
    model = Module()
    trainer_with(FitCallback("64MiB"), max_epochs=1).fit(model, loader(4))
    assert model.recorded == [True, True, False, False]  # the second starts with gradients


@pytest.mark.parametrize(("budget", "moves"), [("4MiB", True), ("64MiB", False)])
def test_manual_optimisation_with_two_optimizers_is_the_same(budget, moves):
    def run(*callbacks):
        trainer = trainer_with(*callbacks)
        trainer.fit(Adversaries(), loader())
        return trainer

    want, trainer = state(run()), run(FitCallback(budget, **UNTILED))
    assert_same(state(trainer), want)
    assert moved(trainer.lightning_module) == moves


def test_a_checkpoint_resumes_exactly_and_copies_made_on_the_way_are_plain(tmp_path):
    copies = []

    class Copier(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            copies.append(copy.deepcopy(model))

    def resumed(*callbacks):
        first, data = trainer_with(*callbacks, max_epochs=1), loader()
        first.fit(Module(), data)
        first.save_checkpoint(tmp_path / "last.ckpt")
        second = trainer_with(*callbacks)
        second.fit(Module(), data, ckpt_path=tmp_path / "last.ckpt")
        assert second.global_step == 4
        return state(second)

    callback = FitCallback("3MiB", **UNTILED)
    assert_same(resumed(callback, Copier()), resumed())
    assert [it.training_step.__self__ for it in copies] == copies
    assert isinstance(pickle.loads(pickle.dumps(callback)), FitCallback)


@pytest.mark.slow
@pytest.mark.parametrize("lazily", [False, True])
def test_a_tiled_step_is_close_and_reads_a_region_source_lazily(tmp_path, lazily):
    class Classifier(Module):
        def training_step(self, batch):
            return F.cross_entropy(self.body(batch["image"]).mean((2, 3)), batch["label"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    image = np.memmap(tmp_path / "image", np.float32, "w+", shape=(1, 1, 640, 640))
    image[:] = np.random.default_rng(0).random(image.shape)

    def run(image, *callbacks):
        trainer = trainer_with(*callbacks)
        body = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 3)
        )
        data = DataLoader([{"image": image, "label": torch.tensor([1])}], None, collate_fn=dict)
        trainer.fit(Classifier(body), data)
        return trainer

    tensor = torch.tensor(image)
    want, trainer = run(tensor), run(image if lazily else tensor, FitCallback("24MiB"))
    torch.testing.assert_close(state(trainer), state(want), rtol=1e-3, atol=1e-4)
    assert trainer.callback_metrics["snugfit/tiles"] > 1


def test_after_a_budget_error_the_budget_that_it_names_works():
    model, data = Module(), loader(1)
    with pytest.raises(snugfit.BudgetError) as caught:
        trainer_with(FitCallback("600KiB")).fit(model, data)
    assert not isinstance(model.training_step, Override)
    trainer_with(FitCallback(caught.value.needed)).fit(model, data)
    assert moved(model)


def test_a_sharding_strategy_is_refused_by_name():
    class FSDPStrategy(lightning.strategies.SingleDeviceStrategy):
        """The real one needs a GPU."""

        strategy_name = "sharded"

    with pytest.raises(NotImplementedError, match="FSDPStrategy"):
        trainer_with(FitCallback(), strategy=FSDPStrategy()).fit(Module(), loader())


def test_without_lightning_the_extra_is_named(monkeypatch):
    for name in "lightning", "pytorch_lightning":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "snugfit.integrations.lightning")
    with pytest.raises(ModuleNotFoundError, match=r"lightning>=2\.4"):
        importlib.import_module("snugfit.integrations.lightning")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Module, Adversaries])
def test_weights_and_state_over_the_budget_are_paged_saved_and_resumed(tmp_path, kind):
    def build():
        return kind(stack(depth=12, width=512))

    def resumed(*callbacks):
        first = trainer_with(*callbacks, max_epochs=1)
        data = DataLoader([(batch(8, 512), batch(8, 512))] * 2, None)
        first.fit(build(), data)
        first.save_checkpoint(tmp_path / "last.ckpt")
        second = trainer_with(*callbacks)
        second.fit(build(), data, ckpt_path=tmp_path / "last.ckpt")
        return second

    want, trainer = state(resumed()), resumed(FitCallback("10MiB", **UNTILED))
    weights = sum(weight.nbytes for weight in trainer.lightning_module.parameters())
    assert snugfit.report(trainer.lightning_module).measured_peak <= 10 * MiB < weights
    assert_same(state(trainer), want)
