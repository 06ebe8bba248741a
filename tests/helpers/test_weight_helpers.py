"""refresh_batch_norm and TargetNetwork."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    BATCH,
    Loop,
    assert_rounded,
    blend,
    draw,
    fit,
    make_data,
    make_model,
    ours,
    predict,
)
from tests.support import assert_close, assert_same, snapshot, tensor

pytestmark = pytest.mark.only(path="fused")


def normalized_model(seed, width=4):
    """A linear layer and a normalization, with arbitrary weights and statistics."""
    model = keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Dense(width, kernel_initializer="zeros", name="dense"),
            keras.layers.BatchNormalization(momentum=0.9, name="norm"),
        ]
    )
    model.set_weights([np.abs(w) for w in draw(seed, [w.shape for w in model.weights])])
    return model


def statistics(model):
    layer = model.get_layer("norm")
    return [layer.moving_mean, layer.moving_variance]


def statistics_of_data(model, x):
    inputs = predict(snapshot(model.get_layer("dense").weights), x)
    return [inputs.mean(axis=0), inputs.var(axis=0)]


def test_refreshed_statistics_are_those_of_the_data_under_the_average():
    model, (x, y) = normalized_model(0), make_data()
    model.compile(optimizer=ko.StochasticWeightAverage(ko.FusedAdam(0.1), start_step=0), loss="mse")
    fit(model, x, y)
    model.optimizer.assign_average()
    trained = snapshot(model.trainable_weights)
    ko.refresh_batch_norm(model, x)
    assert_close(statistics(model), statistics_of_data(model, x))
    assert_same(model.trainable_weights, trained)
    assert model.get_layer("norm").momentum == 0.9


def test_refreshed_statistics_do_not_depend_on_the_batches_or_the_old_values():
    model, x = normalized_model(0), np.sort(make_data()[0], axis=0)[: 3 * BATCH + 3]
    for statistic in statistics(model):
        statistic.assign(tensor(np.full(4, 1e6)))
    ko.refresh_batch_norm(model, x, batch_size=BATCH)
    assert_close(statistics(model), statistics_of_data(model, x))


@pytest.mark.parametrize("with_targets", [False, True])
def test_refreshing_takes_a_list_of_batches(with_targets):
    model, (x, y) = normalized_model(0), make_data(2)
    batches = list(zip(np.split(x, 2), np.split(y, 2), strict=True))
    ko.refresh_batch_norm(model, batches if with_targets else np.split(x, 2))
    assert_close(statistics(model), statistics_of_data(model, x))


def test_refreshing_takes_a_list_with_an_array_for_each_input():
    inner, (x, y) = normalized_model(0), make_data(2)
    inputs = [keras.Input((3,)), keras.Input((3,))]
    model = keras.Model(inputs, inner(inputs[0] + inputs[1]))
    ko.refresh_batch_norm(model, [x, y[:, :3]], batch_size=float(BATCH))
    assert_close(statistics(inner), statistics_of_data(inner, x + y[:, :3]))
    with pytest.raises(ValueError, match=r"one length.*\[8, 16\]"):
        ko.refresh_batch_norm(model, [x[:BATCH], x])


def test_refreshing_reaches_layers_of_nested_models():
    inner, x = normalized_model(0), make_data()[0]
    ko.refresh_batch_norm(keras.Sequential([keras.Input((3,)), inner]), x)
    assert_close(statistics(inner), statistics_of_data(inner, x))


def test_refreshing_leaves_a_frozen_layer_alone():
    inner, x = normalized_model(0), make_data()[0]
    inner.trainable = False
    model = keras.Sequential([keras.Input((3,)), inner, keras.layers.BatchNormalization()])
    before = snapshot(inner.weights)
    ko.refresh_batch_norm(model, x)
    assert_same(inner.weights, before)


def test_the_target_follows_weights_and_statistics():
    online, target = normalized_model(0), normalized_model(1)
    goal, expected = snapshot(online.weights), snapshot(target.weights)
    follower = ko.TargetNetwork(online, target, tau=0.1)
    for _ in range(3):
        follower.update()
        expected = blend(expected, goal, 0.1)
        assert_close(target.weights, expected)
    assert_same(online.weights, goal)


def test_lists_of_weights_are_refused_in_place_of_models():
    with pytest.raises(ValueError, match="two built models"):
        ko.TargetNetwork(make_model().weights, make_model().weights)


def test_the_target_moves_once_in_every_few_calls():
    online, target = normalized_model(0), normalized_model(1)
    goal, expected = snapshot(online.weights), snapshot(target.weights)
    follower = ko.TargetNetwork(online, target, tau=0.5, every=3)
    for call in range(1, 7):
        follower.update()
        if call % 3 == 0:
            expected = blend(expected, goal, 0.5)
        assert_close(target.weights, expected)


def test_a_bfloat16_target_does_not_stall_on_small_moves():
    online, target = make_model(dtype="bfloat16"), make_model(dtype="bfloat16")
    for weight, value in zip(online.weights, draw(0), strict=True):
        weight.assign(tensor(1.25 * value, "bfloat16"))
    follower = ko.TargetNetwork(online, target, tau=0.005)
    for _ in range(40):
        follower.update()
    expected = blend(draw(0), snapshot(online.weights), 1 - 0.995**40)
    assert_rounded(target.weights, expected, "bfloat16")


def test_a_copy_made_during_fit_is_current_and_outlives_further_training():
    def nest(o):
        return o.FusedAdam(0.1)

    online, target, (x, y) = make_model(nest(ours)), make_model(), make_data()
    follower = ko.TargetNetwork(online, target, tau=1.0)

    class Follow(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                follower.update()

    fit(online, x, y, callbacks=[Follow()])
    assert_close(target.weights, Loop(nest).fit(x[: 2 * BATCH], y[: 2 * BATCH]).weights)
    assert_close(online.weights, Loop(nest).fit(x, y).weights)


def test_unlike_shapes_are_refused_with_the_first_variable_that_differs():
    with pytest.raises(ValueError, match=r"(?s)dense/kernel.*\(3, [45]\).*\(3, [45]\)"):
        ko.TargetNetwork(normalized_model(0), normalized_model(1, width=5))


def test_a_target_that_lacks_a_layer_is_refused_with_its_first_variable():
    with pytest.raises(ValueError, match="norm/gamma"):
        ko.TargetNetwork(normalized_model(0), make_model())


@pytest.mark.once
@pytest.mark.parametrize(
    ("argument", "value"), [("tau", 2), ("tau", -0.1), ("tau", float("nan")), ("every", 0)]
)
def test_target_network_arguments_are_checked(argument, value):
    with pytest.raises(ValueError, match=f"{argument}={value}"):
        ko.TargetNetwork(make_model(), make_model(), **{argument: value})


@pytest.mark.once
def test_refreshing_refuses_an_empty_batch_size_and_keeps_the_statistics():
    model = normalized_model(0)
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match="batch_size=0"):
        ko.refresh_batch_norm(model, make_data()[0], batch_size=0)
    assert_same(model.weights, before)


@pytest.mark.parametrize("way", ["refresh", "forward pass"])
def test_leaving_averaged_brings_back_the_statistics(way):
    model, (x, y) = normalized_model(0), make_data()
    model.compile(ko.ExponentialAverage(ko.FusedAdam(0.1), use_average=False), "mse")
    fit(model, x, y)
    before = snapshot(model.weights)
    with model.optimizer.averaged():
        if way == "refresh":
            ko.refresh_batch_norm(model, x)
        else:
            model(x, training=True)
        assert (snapshot(statistics(model))[0] != before[-2]).all()
    assert_same(model.weights, before)
