"""`Monitor`: its figures by epoch, by batch and by layer, what they cost, and its picture."""

import csv

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._step.partition_step import PartitionStep
from tests.models import BATCH, fit, make_data, make_model
from tests.support import assert_same, snapshot

FIGURES = {"learning_rate", "gradient_norm", "loss_scale", "skipped_steps"}
RATE = 1 / 64


def two_layers(optimizer, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, "tanh", name="first"), keras.layers.Dense(4, name="last")]
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def norm(arrays):
    return np.linalg.norm(np.hstack([array.ravel() for array in arrays]))


def test_it_logs_the_figures_wherever_it_stands(tmp_path):
    rate = keras.optimizers.schedules.PolynomialDecay(0.5, 6, 0.2)
    model = make_model(ko.FP16Optimizer(ko.FusedAdam(rate), init_scale=64.0))
    callbacks = [keras.callbacks.CSVLogger(tmp_path / "log.csv"), ko.callbacks.Monitor()]
    history = fit(model, *make_data(spoiled=[1]), epochs=2, callbacks=callbacks)
    assert history["learning_rate"] == pytest.approx([0.35, 0.2])
    assert (history["loss_scale"], history["skipped_steps"]) == ([32, 16], [1, 2])
    assert set(next(csv.reader((tmp_path / "log.csv").read_text().splitlines()))) >= FIGURES


@pytest.mark.parametrize(
    ("make", "figures"),
    [
        (ko.optimizers.Adam, {"gradient_norm"}),
        (keras.optimizers.Adam, set()),
        (lambda: ko.FusedAdam(clipnorm=1.0), {"gradient_norm", "skipped_steps"}),
        (
            lambda: keras.optimizers.LossScaleOptimizer(ko.FusedAdam()),
            {"gradient_norm", "loss_scale"},
        ),
    ],
)
def test_it_logs_no_figure_that_does_not_apply(make, figures):
    history = fit(make_model(make()), *make_data(1), callbacks=[ko.callbacks.Monitor()])
    assert set(history) == {"loss", "learning_rate", *figures}


@pytest.mark.unsampled
@pytest.mark.parametrize(("every", "period"), [("epoch", None), (3, None), (1, 2), ("epoch", 3)])
def test_each_sample_has_the_figures_of_the_last_update_and_no_number_changes(every, period):
    watched, plain = (
        two_layers(ko.FusedSGD(RATE, gradient_accumulation_steps=period)) for _ in "ab"
    )
    path, in_logs = [snapshot(plain.weights)], []

    def after_each_batch(action):
        return keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: action(logs))

    recorder = after_each_batch(lambda _: path.append(snapshot(recorder.model.weights)))
    fit(plain, *make_data(), epochs=2, callbacks=[recorder])
    monitor, reader = (
        ko.callbacks.Monitor(every=every),
        after_each_batch(lambda x: in_logs.append({**x})),
    )
    history = fit(watched, *make_data(), epochs=2, callbacks=[reader, monitor])
    assert_same(
        [*watched.weights, *watched.optimizer.variables],
        [*plain.weights, *plain.optimizer.variables],
    )

    spacing = 4 if every == "epoch" else every
    assert [sample["batch"] for sample in monitor.history] == [*range(spacing, 9, spacing)]
    for sample in monitor.history:
        at = sample["batch"] - sample["batch"] % (period or 1)
        if every == 1 and at != sample["batch"]:
            assert ("gradient_norm" in sample, sample["layer_updates"]) == (False, {})
            continue
        old, moves = path[at - 1], [a - b for a, b in zip(path[at], path[at - 1], strict=True)]
        assert sample["gradient_norm"] == pytest.approx(norm(moves) / RATE, 1e-3)
        for layer, own in (("net/first", slice(2)), ("net/last", slice(2, 4))):
            assert sample["layer_gradient_norms"][layer] == pytest.approx(
                norm(moves[own]) / RATE, 1e-3
            )
            assert sample["layer_updates"][layer] == pytest.approx(
                norm(moves[own]) / norm(old[own])
            )
    by_batch = [i for i, logs in enumerate(in_logs, 1) if "learning_rate" in logs]
    assert by_batch == ([] if every == "epoch" else [*range(every, 9, every)])
    assert history["gradient_norm"][-1] == monitor.history[-1]["gradient_norm"]
    assert float(watched.optimizer.gradient_norm) == pytest.approx(history["gradient_norm"][-1])


@pytest.mark.only("torch")
def test_only_a_sampled_step_measures(monkeypatch):
    measured, measure = [], PartitionStep._measure
    monkeypatch.setattr(PartitionStep, "_measure", lambda x: measured.append(x) or measure(x))
    model = make_model(ko.FusedAdam())
    fit(model, *make_data(10), callbacks=[ko.callbacks.Monitor(every=4)])
    fit(model, *make_data(10))
    assert len(measured) == 2


def test_it_samples_data_of_unknown_length_and_several_steps_at_once():
    x, y = make_data(6)
    model, monitor = two_layers(ko.FusedAdam(), steps_per_execution=2), ko.callbacks.Monitor()
    batches = ((x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH))
    history = model.fit(batches, verbose=0, shuffle=False, callbacks=[monitor]).history
    assert history["gradient_norm"][0] > 0
    fit(model, x, y, callbacks=[monitor])
    assert monitor.history[-1]["batch"] == 12


def test_the_update_of_a_large_variable_is_estimated():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2**16), keras.layers.Dense(4)])
    model.compile(ko.FusedAdam(), "mse")
    before, monitor = snapshot(model.weights[2:]), ko.callbacks.Monitor()
    fit(model, *make_data(1), callbacks=[monitor])
    moves = [a - b for a, b in zip(snapshot(model.weights[2:]), before, strict=True)]
    *_, last = monitor.history[0]["layer_updates"].values()
    assert last == pytest.approx(norm(moves) / norm(before), 0.02)


@pytest.mark.once
def test_the_picture_has_the_curves_and_a_row_for_each_layer(tmp_path):
    monitor = ko.callbacks.Monitor(every=2)
    with pytest.raises(ValueError, match="no samples"):
        monitor.plot()
    fit(two_layers(ko.FusedAdam()), *make_data(6), callbacks=[monitor])
    (figure := monitor.plot()).savefig(tmp_path / "run.png")
    curves = [line.get_ydata().tolist() for axes in figure.axes for line in axes.lines]
    names = "loss", "learning_rate", "gradient_norm"
    assert curves == [[sample[name] for sample in monitor.history] for name in names]
    labels = [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()]
    assert labels.count("net/first") == labels.count("net/last") == 2


@pytest.mark.once
@pytest.mark.parametrize("every", [0, 1.5, "step", None])
def test_a_bad_spacing_is_refused(every):
    with pytest.raises(ValueError, match="every"):
        ko.callbacks.Monitor(every=every)


@pytest.mark.unsampled
def test_files_and_state_trees_from_a_watched_run_are_as_any_other(tmp_path):
    model, other = (two_layers(ko.ExponentialAverage(ko.FusedAdam())) for _ in "ab")
    trees, path = [], tmp_path / "run.weights.h5"
    callbacks = [
        ko.callbacks.Monitor(every=1),
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: trees.append(model.get_state_tree())
        ),
    ]
    fit(model, *make_data(2), callbacks=callbacks)
    other.set_state_tree(trees[0])
    other.load_weights(path)
    for each in (model, other):
        fit(each, *make_data(2))
    assert_same(other.optimizer.variables, model.optimizer.variables)
