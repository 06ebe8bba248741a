"""A rule with an `average` of its own, and one with numbers that all variables share."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests import models
from tests.models import Loop, Pair, averages, draw, gradients, train
from tests.rules.table import RULES
from tests.support import assert_close, assert_same, snapshot

once, only = pytest.mark.once, pytest.mark.only


def schedule_free(o):
    return o.rule(RULES["schedulefreeadamw"], warmup_steps=2)


def average_of(loop):
    return [loop.rule.state[i].average for i in range(2)]


@only("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_average_is_shown_and_training_goes_on_as_if_it_had_not_been(dtype):
    pair = Pair(lambda o: o.FP16Optimizer(schedule_free(o)), dtype).train(gradients(4))
    before = snapshot([*pair.variables, *pair.optimizer.variables])
    models.assert_rounded(averages(pair.optimizer, pair.variables), average_of(pair.loop), dtype)
    assert_same([*pair.variables, *pair.optimizer.variables], before)
    pair.train(gradients(2, start=5)).check()


@once
def test_a_variable_with_no_update_is_its_own_average():
    pair = Pair(schedule_free).train([[g, None] for g, _ in gradients(3)])
    expected = [pair.loop.rule.state[0].average, draw(0)[1]]
    assert_close(averages(pair.optimizer, pair.variables), expected)


@once
def test_weights_that_are_assigned_after_the_build_are_the_start():
    pair = Pair(schedule_free)
    pair.optimizer.build(pair.variables)
    pair.loop.weights = draw(7)
    for each, value in zip(pair.variables, draw(7), strict=True):
        each.assign(value)
    pair.train(gradients(3)).check()


@pytest.mark.parametrize("is_shown", [False, pytest.param(True, marks=once)])
def test_an_assigned_average_is_where_training_starts_again(is_shown):
    pair = Pair(schedule_free).train(gradients(4))
    if is_shown:
        with pair.optimizer.averaged():
            pair.optimizer.assign_average()
    else:
        pair.optimizer.assign_average()
    expected = average_of(pair.loop)
    assert_close(pair.variables, expected)
    assert_close(averages(pair.optimizer, pair.variables), expected)
    for i, value in enumerate(expected):
        pair.loop.weights[i], pair.loop.rule.state[i].z = value.copy(), value.copy()
    pair.train(gradients(3, start=5)).check()


@only(path="fused")
def test_fit_ends_with_the_average_and_a_loaded_model_trains_on(tmp_path):
    model, data = models.make_model(schedule_free(models.ours)), models.make_data()
    models.fit(model, *data, callbacks=[ko.callbacks.UseAverage()])
    loop = Loop(schedule_free).fit(*data)
    assert_close(model.weights, average_of(loop))
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert_same(loaded.weights, model.weights)
    models.fit(loaded, *data, callbacks=[ko.callbacks.UseAverage()])
    assert_close(loaded.weights, average_of(loop.fit(*data)))


def fitted_and_shown():
    model, data = models.make_model(schedule_free(models.ours)), models.make_data()
    models.fit(model, *data, callbacks=[ko.callbacks.UseAverage()])
    return model, data, Loop(schedule_free).fit(*data)


@once
def test_a_shown_average_is_carried_with_its_training_weights():
    model, data, loop = fitted_and_shown()
    shown, new = snapshot(model.weights), schedule_free(models.ours)
    ko.carry_state(model.optimizer, new, model.weights)
    assert_same(model.weights, shown)
    model.compile(new, "mse")
    models.fit(model, *data, callbacks=[ko.callbacks.UseAverage()])
    assert_close(model.weights, average_of(loop.fit(*data)))


@once
def test_a_setting_that_the_average_reads_does_not_cost_the_training_weights():
    model, data, loop = fitted_and_shown()
    model.optimizer.beta_1 = 0.5
    model.optimizer.beta_1 = 0.9
    models.fit(model, *data, callbacks=[ko.callbacks.UseAverage()])
    assert_close(model.weights, average_of(loop.fit(*data)))


@once
def test_weights_that_early_stopping_puts_back_are_the_average():
    model, _, _ = fitted_and_shown()
    model.set_weights(draw(7))
    assert_close(averages(model.optimizer, model.weights), draw(7))


@once
def test_weights_loaded_without_state_are_not_pulled_back_to_the_old(tmp_path):
    models.make_model().save_weights(tmp_path / "plain.weights.h5")
    model = models.make_model(schedule_free(models.ours))
    train(model.optimizer, model.weights, gradients(4))
    with pytest.warns(UserWarning, match="holds no state"):
        model.load_weights(tmp_path / "plain.weights.h5")
    assert_close(averages(model.optimizer, model.weights), draw(0))


@only("torch")
def test_prodigy_waits_through_a_rate_of_zero_and_through_gradients_of_zero():
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0, 3, 4], [0.5, 0.5, 0.0, 0.5])
    steps = [[0 * g for g in draw(1)], *[draw(2)] * 8]
    pair = Pair(lambda o: o.rule(RULES["prodigy"], learning_rate=schedule, bias_correction=True))
    pair.train(steps).check()
    distance, *_, count = pair.loop.rule.shared.numbers
    assert distance > 2 * pair.optimizer.d0
    assert count == 8


@once
def test_prodigy_finds_a_rate_from_its_default_start():
    model, (x, _) = models.make_model(ko.Prodigy()), models.make_data()
    losses = models.fit(model, x, models.predict(draw(5), x), epochs=40)["loss"]
    assert losses[-1] < losses[0] / 1000
    assert np.isfinite(losses).all()


@once
def test_prodigys_groups_cannot_differ_in_the_estimate():
    with pytest.raises(ValueError, match="not to a group"):
        ko.Prodigy(groups=[ko.Group("w1", d_coef=2.0)]).build(models.make_variables())
