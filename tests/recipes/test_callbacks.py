"""`Monitor`, and `UseAverage` with batch normalization or with several optimizers."""

import csv

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import fit, make_data, make_model
from tests.support import assert_close, assert_same, snapshot

FIGURES = {"learning_rate", "gradient_norm", "loss_scale", "skipped_steps"}


def test_monitor_logs_the_figures_wherever_it_stands(tmp_path):
    rate = keras.optimizers.schedules.PolynomialDecay(0.5, 6, 0.2)
    model = make_model(ko.FP16Optimizer(ko.FusedAdam(rate), init_scale=64.0))
    callbacks = [keras.callbacks.CSVLogger(tmp_path / "log.csv"), ko.callbacks.Monitor()]
    history = fit(model, *make_data(spoiled=[1]), epochs=2, callbacks=callbacks)
    assert history["learning_rate"] == pytest.approx([0.35, 0.2])
    assert (history["loss_scale"], history["skipped_steps"]) == ([32, 16], [1, 2])
    assert set(next(csv.reader((tmp_path / "log.csv").read_text().splitlines()))) >= FIGURES


def test_monitor_measures_the_norm_of_a_plain_rule_and_changes_no_step():
    x, y = make_data(1)
    watched, plain = make_model(ko.FusedSGD(1 / 64)), make_model(ko.FusedSGD(1 / 64))
    fit(watched, x, y)
    before = snapshot(watched.weights)
    history = fit(watched, x, y, callbacks=[ko.callbacks.Monitor()])
    moves = [(a - b).ravel() for a, b in zip(before, snapshot(watched.weights), strict=True)]
    assert history["gradient_norm"] == pytest.approx([64 * np.linalg.norm(np.hstack(moves))], 1e-4)
    fit(plain, x, y, epochs=2)
    assert_close(watched.weights, plain.weights)


def normalized(optimizer):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(momentum=0.5)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer, "mse")
    return model


def averaged_adam():
    return ko.ExponentialAverage(ko.FusedAdam(0.1), 0.9)


def test_the_average_is_validated_with_statistics_of_its_own_and_training_keeps_its_own():
    data, refreshed, plain = make_data(), normalized(averaged_adam()), normalized(averaged_adam())
    seen = []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(snapshot(spy.model.weights))
    )
    callbacks = [ko.callbacks.UseAverage(refresh_on=data[0]), spy]
    history = fit(refreshed, *data, epochs=2, validation_data=data, callbacks=callbacks)
    plain.optimizer.use_average = False
    fit(plain, *data, epochs=2)
    assert_same(seen[-1], plain.weights)
    plain.optimizer.assign_average()
    ko.refresh_batch_norm(plain, data[0])
    assert_close(refreshed.weights, plain.weights)
    assert history["val_loss"][-1] == pytest.approx(plain.evaluate(*data, verbose=0), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"optimizer": "adam"}, "must be an optimizer"), ({"refresh_on": iter(())}, "used up")],
)
def test_bad_arguments_of_use_average_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ko.callbacks.UseAverage(**arguments)
