"""Training and averages go on from weights that the user has written."""

import copy
import pickle

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    averages,
    draw,
    fit,
    gradients,
    make_data,
    make_model,
    train,
    training_weights,
)
from tests.support import assert_close, assert_same, snapshot, tensor, variable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KINDS = {
    "lookahead": lambda: ko.Lookahead(ko.FusedAdam(0.1), k=3),
    "around_stock": lambda: ko.ExponentialAverage(ko.Lookahead(keras.optimizers.SGD(0.1), k=3)),
    "window": lambda: ko.ModelAverage(ko.FusedAdam(0.1), 0.15, 3),
    "schedule_free": lambda: ko.ScheduleFreeAdamW(0.1),
    "prodigy": lambda: ko.Prodigy(d0=0.1),
    "ensemble": lambda: ko.EnsembleRowwiseAdagrad(0.1, step_ema=2, step_swap=3),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
X, Y = make_data()


def write(model, values, way, folder):
    if way == "set_weights":
        model.set_weights(values)
    elif way == "assign":
        for weight, value in zip(model.weights, values, strict=True):
            weight.assign(value)
    elif way == "part":
        (donor := make_model()).set_weights(values)
        donor.save_weights(folder / "part.weights.h5")
        keras.Model(model.input, model.output).load_weights(folder / "part.weights.h5")
    else:  # the framework's own
        for weight, value in zip(model.weights, values, strict=True):
            keras.Variable.assign(weight, value)


@each_kind
@pytest.mark.parametrize("way", ["set_weights", "assign", "part", "native"])
def test_a_run_at_rest_stays_at_what_was_written(make, way, tmp_path):
    fit(model := make_model(make()), X, Y)
    write(model, new := draw(7), way, tmp_path)
    model.optimizer.learning_rate = 0.0
    fit(model, X, Y)
    assert_close([*model.weights, *training_weights(model.optimizer, model.weights)], new * 2)


@each_kind
def test_a_write_in_the_middle_of_an_epoch_is_followed(make):
    class Writes(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                self.model.set_weights(draw(7))
                self.model.optimizer.learning_rate = 0.0

    fit(model := make_model(make()), X, Y, callbacks=[Writes()])
    assert_close([*model.weights, *training_weights(model.optimizer, model.weights)], draw(7) * 2)


@each_kind
def test_a_write_before_saving_is_in_the_file(make, tmp_path):
    model = make_model(make())
    train(model.optimizer, model.weights, gradients(4))
    model.set_weights(draw(7))
    model.save(tmp_path / "run.keras")
    model = keras.saving.load_model(tmp_path / "run.keras")
    model.optimizer.learning_rate = 0.0
    train(model.optimizer, model.weights, gradients(3))
    assert_close(model.weights, draw(7))


@each_kind
@pytest.mark.parametrize("order", ["weights_first", "state_first", "set_weights_first"])
@pytest.mark.parametrize("is_new", [False, True])
def test_restoring_by_hand_resumes_exactly(make, order, is_new):
    model, later = make_model(make()), gradients(4, start=9)
    train(model.optimizer, model.weights, gradients(4))
    weights, state = model.get_weights(), snapshot(model.optimizer.variables)
    train(model.optimizer, model.weights, later)
    expected = snapshot(model.weights + model.optimizer.variables)
    if is_new:
        (model := make_model(make())).optimizer.build(model.weights)
    if order == "weights_first":
        model.set_weights(weights)
    if order == "set_weights_first":
        model.optimizer.set_weights(state)
    else:
        for each, value in zip(model.optimizer.variables, state, strict=True):
            each.assign(value)
    if order != "weights_first":
        model.set_weights(weights)
    train(model.optimizer, model.weights, later)
    assert_same(model.weights + model.optimizer.variables, expected)


def test_weights_that_are_swapped_and_swapped_back_keep_the_average():
    model = make_model(KINDS["around_stock"]())
    train(model.optimizer, model.weights, gradients(4))
    expected, own = averages(model.optimizer, model.weights), model.get_weights()
    model.set_weights(draw(7))
    model.set_weights(own)
    assert_same(averages(model.optimizer, model.weights), expected)


def test_one_new_row_restarts_only_that_row():
    weight, optimizer = variable(np.zeros((200, 2))), ko.ExponentialAverage(ko.FusedSGD(0.1))
    for _ in range(5):
        optimizer.apply([tensor(np.ones((200, 2)))], [weight])
    (expected,), new = averages(optimizer, [weight]), weight.numpy()
    expected[3] = new[3] = 0.25
    weight.assign(new)
    assert_same(averages(optimizer, [weight]), [expected])


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("change", [lambda w: np.clip(w, -1, 1), lambda w: 0.999 * w])
def test_small_writes_after_each_step_keep_the_average(change):
    rng, best = np.random.default_rng(0), np.linspace(-2, 2, 100)
    weight, optimizer = variable(np.zeros(100)), ko.ExponentialAverage(ko.FusedSGD(0.3))
    expected = np.zeros(100)
    for n in range(120):
        optimizer.apply([tensor(weight.numpy() - best + rng.normal(size=100) / 2)], [weight])
        expected += (9 / (10 + n) if n else 1) * (weight.numpy() - expected)
        weight.assign(change(weight.numpy()))
    assert_close([averages(optimizer, [weight])[0][40:60]], [expected[40:60]], 0, 1e-3)


@pytest.mark.only("tensorflow")
def test_a_write_between_two_calls_of_the_users_own_function_is_followed():
    import tensorflow as tf

    weight, optimizer = variable([0.0]), ko.Lookahead(ko.FusedSGD(1.0), k=2)
    step = tf.function(lambda gradient: optimizer.apply([gradient], [weight]))
    step(tensor([1.0]))
    weight.assign([8.0])
    step(tensor([0.0]))
    assert_same([weight], [np.array([8.0])])


@pytest.mark.only("torch", "jax")
def test_a_copy_of_a_watched_variable_is_its_own():
    weight, optimizer = variable([1.0]), ko.Lookahead(ko.FusedSGD(0.0))
    optimizer.apply([tensor([0.0])], [weight])
    for other in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        other.assign([2.0])
        assert_same([weight, other], [np.array([1.0]), np.array([2.0])])
