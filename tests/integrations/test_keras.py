"""Keras with and without the callback."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from allocator import allocator_peak
from twins import assert_same

import snugfit
from snugfit.integrations.steps import Override
from snugfit.units import MiB

os.environ.update(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE="cpu")

import keras
from keras import layers, optimizers

from snugfit.integrations.keras import FitCallback

UNTILED = {"methods": ("offload", "recompute")}
QUIET = {"verbose": 0, "batch_size": 2048}


def perceptron(optimizer=None, depth=8, width=64, **options):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((16,))
    for _ in range(depth):
        x = layers.Dense(width, activation="gelu", kernel_regularizer="l2")(x)
    x = layers.Dropout(0.2)(layers.BatchNormalization()(x))
    model = keras.Model(inputs, layers.Dense(3, activation="softmax")(x))
    loss = "sparse_categorical_crossentropy"
    model.compile(optimizer or optimizers.Adam(), loss, metrics=["accuracy"], **options)
    return model


def rows(count=4096):
    random = np.random.default_rng(0)
    return random.random((count, 16), np.float32), random.integers(3, size=count)


def segmenter(classes):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((None, None, 1)),
            layers.Conv2D(16, 3, padding="same"),
            layers.BatchNormalization(),
            layers.Conv2D(classes, 3, padding="same", activation="tanh"),
        ]
    )
    model.compile(optimizers.SGD(0.1), "mse", metrics=["mae"])
    return model


def state(model):
    return [v.value.detach().clone() for v in (*model.variables, *model.optimizer.variables)]


def fit_evaluate_predict(model, callbacks):
    x, y = rows()
    options = {**QUIET, "callbacks": callbacks}
    history = model.fit(x, y, epochs=2, validation_data=(x, y), **options).history
    logs = {name: values for name, values in history.items() if "snugfit" not in name}
    predictions = torch.from_numpy(model.predict(x, **options))
    return logs, model.evaluate(x, y, **options), predictions, state(model)


@pytest.mark.parametrize(("budget", "moves"), [("4MiB", True), ("64MiB", False)])
def test_fit_evaluate_and_predict_are_the_same_bit_for_bit(budget, moves):
    want, model = fit_evaluate_predict(perceptron(), []), perceptron()
    assert_same(fit_evaluate_predict(model, [FitCallback(budget, **UNTILED)]), want)
    report, history = snugfit.report(model), model.history.history
    assert bool(report.bytes_offloaded or report.ops_recomputed) == moves
    assert len(history["snugfit/measured_peak"]) == 2
    assert 0 < history["snugfit/measured_peak"][-1] == report.measured_peak <= report.budget
    snugfit.release(model)
    assert not {"forward", "compute_loss", "compute_metrics"} & set(vars(model))


OPTIMIZERS = {
    "nadam": optimizers.Nadam,
    "lamb": optimizers.Lamb,
    "clipped": lambda: optimizers.AdamW(global_clipnorm=0.1, use_ema=True),
    "accumulating": lambda: optimizers.SGD(momentum=0.9, gradient_accumulation_steps=2),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.RMSprop()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_keeps_its_results_and_stays_in_the_planned_peak(name):
    def trained(callbacks):
        model = perceptron(OPTIMIZERS[name](), depth=6, width=512)
        model.fit(*rows(16), verbose=0, batch_size=8, callbacks=callbacks)
        return model

    want, models = state(trained([])), []
    callback = FitCallback("min", methods=["recompute"])  # so that nothing is paged
    peak = allocator_peak(lambda: models.append(trained([callback])))
    assert_same(state(models[0]), want)
    assert 0.7 * snugfit.report(models[0]).budget < peak <= snugfit.report(models[0]).budget


def test_a_mixed_precision_policy_keeps_its_results():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        results = []
        for callbacks in [], [FitCallback("min", **UNTILED)]:
            model = perceptron(depth=3)
            model.fit(*rows(512), verbose=0, batch_size=256, callbacks=callbacks)
            results.append(state(model))
    finally:
        keras.config.set_dtype_policy("float32")
    assert_same(*results)


@pytest.mark.slow
def test_a_tiled_output_its_loss_and_its_metrics_stay_in_the_budget():
    random = np.random.default_rng(0)
    x, y = (torch.from_numpy(random.random((1, 512, 512, n), np.float32)) for n in (1, 16))
    plain, model, histories = segmenter(16), segmenter(16), []

    def run(model, *callbacks):
        data = torch.utils.data.DataLoader([(x, y)] * 2, None)
        options = {"validation_data": data, "callbacks": list(callbacks), "shuffle": False}
        histories.append(model.fit(data, verbose=0, **options).history)

    assert allocator_peak(lambda: run(plain), x, y) > 100 * MiB
    assert allocator_peak(lambda: run(model, FitCallback("36MiB")), x, y) <= 36 * MiB
    assert histories[1]["snugfit/tiles"][0] > 1
    for name, values in histories[0].items():
        assert histories[1][name] == pytest.approx(values, rel=1e-4)
    torch.testing.assert_close(state(model), state(plain), rtol=1e-3, atol=1e-4)


def test_a_checkpoint_loads_as_a_plain_model_and_resumes_exactly(tmp_path):
    def resumed(name, *callbacks):
        path = tmp_path / name
        saving = keras.callbacks.ModelCheckpoint(path)
        perceptron().fit(*rows(), callbacks=[*callbacks, saving], **QUIET)
        model = keras.saving.load_model(path)
        assert "forward" not in vars(model)
        model.fit(*rows(), initial_epoch=1, epochs=2, callbacks=list(callbacks), **QUIET)
        return model

    want, model = resumed("plain.keras"), resumed("fitted.keras", FitCallback("4MiB", **UNTILED))
    assert model.optimizer.iterations == 4
    for copy in model, pickle.loads(pickle.dumps(model)):
        assert_same(copy.get_weights()[0].tolist(), want.get_weights()[0].tolist())
    assert_same(state(model), state(want))


def test_a_fitted_model_can_be_a_layer_of_another():
    x, model = rows(8)[0], perceptron(depth=1)
    want = model.predict(x, verbose=0, callbacks=[FitCallback("4MiB")])
    inputs = keras.Input((16,))
    assert (keras.Model(inputs, model(inputs)).predict(x, verbose=0) == want).all()


def test_after_a_budget_error_the_budget_that_it_names_works():
    model = perceptron()
    with pytest.raises(snugfit.BudgetError) as caught:
        model.fit(*rows(), callbacks=[FitCallback("1MiB", **UNTILED)], **QUIET)
    assert caught.value.lower_bound  # dropout reads its seed
    model.fit(*rows(), callbacks=[FitCallback(3 * caught.value.needed, **UNTILED)], **QUIET)
    assert model.optimizer.iterations == 2
    assert not isinstance(model.compute_loss, Override)


def test_what_cannot_work_is_refused_by_name(monkeypatch):
    with pytest.raises(NotImplementedError, match="jit_compile=False"):
        perceptron(depth=1, jit_compile=True).fit(*rows(), callbacks=[FitCallback()], **QUIET)
    with pytest.raises(ValueError, match="8G"):
        FitCallback("8G")
    with pytest.raises(TypeError, match=r"no optimizer.*framework's own"):
        FitCallback(optimizer=None)
    with pytest.raises(TypeError, match=r"no method, only.*methods"):
        FitCallback(method="tile")
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(NotImplementedError, match=r"jax back end.*KERAS_BACKEND=torch"):
        FitCallback()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "remedy"), [("keras", "keras>=3.8"), ("tensorflow", "KERAS_BACKEND=torch")]
)
def test_a_missing_library_comes_with_its_remedy(missing, remedy):
    program = f"import sys; sys.modules['{missing}'] = None; import snugfit.integrations.keras"
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert remedy in done.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "clipped"])
def test_weights_and_state_over_the_budget_are_paged_saved_and_resumed(tmp_path, name):
    def resumed(path, *callbacks):
        options = {"verbose": 0, "batch_size": 8, "callbacks": list(callbacks)}
        first = perceptron(OPTIMIZERS.get(name, optimizers.Adam)(), depth=12, width=512)
        first.fit(*rows(16), **options)
        first.save(path)
        model = keras.saving.load_model(path)
        model.fit(*rows(16), validation_data=rows(8), **options)
        return model

    want = resumed(tmp_path / "plain.keras")
    model = resumed(tmp_path / "paged.keras", FitCallback("10MiB", **UNTILED))
    weights = sum(weight.nbytes for weight in model.parameters())
    assert snugfit.report(model).measured_peak <= 10 * MiB < weights
    snugfit.release(model)
    assert_same(state(model), state(want))
