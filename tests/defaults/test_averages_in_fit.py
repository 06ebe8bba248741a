"""With no callback, `fit` validates, saves and ends with the average, and trains on without it."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import averages, fit, make_data, make_model, mean_squared_error, training_weights
from tests.support import assert_close, assert_same, snapshot, tensor, variable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KINDS = {
    "exponential": lambda **x: ko.ExponentialAverage(ko.FusedAdam(0.1), **x),
    "swa": lambda **x: ko.StochasticWeightAverage(keras.optimizers.SGD(0.1), start_step=2, **x),
    "window": lambda **x: ko.Lookahead(ko.ModelAverage(ko.FusedAdam(0.1), 0.5, **x), k=3),
    "schedule_free": lambda **x: ko.ScheduleFreeAdamW(0.1, **x),
    "in_keras_scaler": lambda **x: keras.optimizers.LossScaleOptimizer(KINDS["exponential"](**x)),
}
X, Y = make_data()


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_the_average_is_used_and_changes_no_step(make, tmp_path):
    model, plain = make_model(make()), make_model(make(use_average=False))
    saves = keras.callbacks.ModelCheckpoint(tmp_path / "last.keras")
    logs = fit(model, X, Y, epochs=2, validation_data=(X, Y), callbacks=[saves])
    assert logs["loss"] == fit(plain, X, Y, epochs=2)["loss"]
    ours = (
        plain.optimizer if hasattr(plain.optimizer, "averaged") else plain.optimizer.inner_optimizer
    )
    average, loaded = averages(ours, plain.weights), keras.saving.load_model(saves.filepath)
    assert np.abs(average[0] - snapshot(plain.weights)[0]).max() > 1e-3
    assert logs["val_loss"][-1] == pytest.approx(mean_squared_error(average, X, Y), rel=1e-5)
    for each in (model, loaded):
        assert_same(each.weights, average)
    for each in (model, loaded, plain):
        each.train_on_batch(X[:8], Y[:8])
    for each in (model, loaded):
        assert_same(each.weights, plain.weights)


def test_a_step_of_ones_own_after_fit_starts_from_the_training_weights():
    model = make_model(ko.ExponentialAverage(ko.FusedSGD(0.1)))
    fit(model, X, Y)
    expected = training_weights(model.optimizer, model.weights)
    model.optimizer.apply([keras.ops.zeros(v.shape) for v in model.weights], model.weights)
    assert_same(model.weights, expected)


@pytest.mark.once
def test_a_list_of_callbacks_that_the_user_made_is_left_as_it_was():
    model = make_model(KINDS["exponential"]())
    given = keras.callbacks.CallbackList(add_history=True, model=model)
    before = list(given.callbacks)
    fit(model, X, Y, callbacks=given)
    assert given.callbacks == before
    assert (
        snapshot(model.weights)[0][0, 0]
        != training_weights(model.optimizer, model.weights)[0][0, 0]
    )


@pytest.mark.once
def test_a_run_that_was_saved_without_these_defaults_keeps_its_own():
    config = ko.ExponentialAverage(ko.FusedAdam(global_clipnorm=1.0)).get_config()
    rule = config["inner_optimizer"]["config"]
    del config["use_average"], rule["skip_nonfinite"]
    config["format_version"] = rule["format_version"] = 2
    optimizer = ko.ExponentialAverage.from_config(config)
    assert (optimizer.use_average, optimizer.skip_nonfinite) == (False, False)


@pytest.mark.once
@pytest.mark.parametrize("steps", [20, 400])
@pytest.mark.parametrize("wrap", [ko.ExponentialAverage, ko.ModelAverage])
def test_a_default_average_forgets_the_start_of_a_run_of_any_length(wrap, steps):
    weight, optimizer = variable([1.0]), wrap(ko.FusedSGD(8 / steps))
    for _ in range(steps):
        optimizer.apply([tensor(weight.numpy())], [weight])
    assert averages(optimizer, [weight])[0] < 0.01


@pytest.mark.once
def test_a_mean_of_all_updates_must_be_asked_for():
    with pytest.raises(TypeError, match="start_step"):
        ko.StochasticWeightAverage(ko.FusedAdam())


def test_an_average_obeys_a_constraint_that_is_not_convex():
    model = make_model(ko.ExponentialAverage(ko.FusedAdam(0.5), 0.9))
    model.weights[0].constraint = keras.constraints.UnitNorm()
    fit(model, X, Y)
    assert_close([np.linalg.norm(model.get_weights()[0], axis=0)], [np.ones(4)])


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("is_by_hand", [False, True])
def test_schedule_free_finds_an_optimum_on_its_boundary(is_by_hand):
    weight, optimizer = variable([0.0, 0.0]), ko.ScheduleFreeAdamW(0.1)
    weight.constraint = None if is_by_hand else keras.constraints.NonNeg()
    for _ in range(80):
        optimizer.apply([tensor(weight.numpy() - [1, -1])], [weight])
        if is_by_hand:
            weight.assign(np.maximum(weight.numpy(), 0))
    assert_close(averages(optimizer, [weight]), [np.array([1.0, 0.0])], 0, 0.03)


def normalized():
    layers = keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(4)
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(ko.ExponentialAverage(ko.FusedAdam(0.1)), "mse")
    return model


class Batches(keras.utils.PyDataset):
    num_batches = 4

    def __getitem__(self, i):
        return np.split(X, 4)[i], np.split(Y, 4)[i]


@pytest.mark.parametrize("form", ["arrays", "split", "dataset", "generator"])
def test_the_average_gets_statistics_of_its_own(form):
    data = {
        "arrays": {"x": X, "y": Y},
        "split": {"x": np.r_[X, 9 + X], "y": np.r_[Y, Y], "validation_split": 0.5},
        "dataset": {"x": Batches()},
        "generator": {"x": (Batches()[i] for i in range(4)), "steps_per_epoch": 4},
    }[form]
    (model := normalized()).fit(**data, shuffle=False, verbose=0)
    hidden, norm = X @ model.get_weights()[0] + model.get_weights()[1], model.layers[1]
    assert_close([norm.moving_mean, norm.moving_variance], [hidden.mean(0), hidden.var(0)], 1e-4)
    assert int(model.optimizer.iterations) == (1 if form in ("arrays", "split") else 4)


@pytest.mark.only("torch")
def test_a_model_that_cannot_be_called_trains_but_is_refused_refresh_on():
    class Pretrainer(keras.Model):
        def train_step(self, data):
            self.zero_grad()
            sum(part(data[0], training=True).square().mean() for part in self.parts).backward()
            self.optimizer.apply([v.value.grad for v in self.trainable_weights])
            return {}

    model = Pretrainer()
    model.parts, model.built = [normalized(), make_model()], True
    model.compile(ko.ExponentialAverage(ko.FusedAdam()))
    with pytest.raises(ValueError, match="has no `call`"):
        fit(model, X, Y, callbacks=[ko.callbacks.UseAverage(refresh_on=X)])
    assert int(model.optimizer.iterations) == 0
    with pytest.warns(UserWarning, match="statistics of the training weights"):
        fit(model, X, Y)
