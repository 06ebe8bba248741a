"""Lookahead, and what all wrappers share: nesting, the learning rate and the clocks."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    BATCH,
    Loop,
    Pair,
    averages,
    draw,
    fit,
    gradients,
    levels,
    make_data,
    make_model,
    make_variables,
    number,
    ours,
    overwrite,
    train,
)
from tests.support import assert_close, assert_same, snapshot, tensor

fused_only = pytest.mark.only(path="fused")

WRAPPERS = {
    "Lookahead": {"k": 2, "alpha": 0.25},
    "ExponentialAverage": {"decay": 0.5},
    "StochasticWeightAverage": {},
    "ModelAverage": {"min_average_window": 2, "max_average_window": 2},
    "FP16Optimizer": {"scale_window": 3},
}
RULES = {
    "ours": lambda o, **options: o.FusedAdam(0.05, epsilon=0.1, **options),
    "stock": lambda o, **options: o.SGD(0.05, momentum=0.5, **options),
}


def nesting(*wrappers, rule="ours", **rule_options):
    def nest(o):
        optimizer = RULES[rule](o, **rule_options)
        for name in reversed(wrappers):
            optimizer = getattr(o, name)(optimizer, **WRAPPERS[name])
        return optimizer

    return nest


@pytest.mark.parametrize("slow_start", ["before_first_step", "after_first_step"])
@pytest.mark.parametrize(("k", "alpha"), [(1, 0.5), (3, 0.25), (2, 1.0), (2, 0.0)])
def test_lookahead_pulls_back_every_k_updates(k, alpha, slow_start):
    pair = Pair(lambda o: o.Lookahead(o.FusedAdam(0.1), alpha=alpha, k=k, slow_start=slow_start))
    for grads in gradients(6):
        pair.train([grads]).check()


def test_lookahead_by_default_goes_half_way_after_five_updates():
    weight = make_variables()[1]
    train(ko.Lookahead(keras.optimizers.SGD(0.125)), [weight], [[np.ones(4)]] * 6)
    assert_same([weight], [draw(0)[1] - 0.125 * (5 / 2 + 1)])


def test_lookahead_does_not_read_its_slow_weights_between_pulls():
    optimizer, variables = ko.Lookahead(keras.optimizers.SGD(0.1), k=4), make_variables()
    train(optimizer, variables, gradients(1))
    (slow,) = (v for v in optimizer.variables if tuple(v.shape) == (3, 4))
    slow.assign(tensor(np.full((3, 4), np.nan)))
    train(optimizer, variables, gradients(2, start=2))
    assert_close(variables, Loop(lambda o: o.SGD(0.1)).train(gradients(3)).weights)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_acts_on_updates_and_not_on_accumulating_calls(wrapper, rule):
    pair = Pair(nesting(wrapper, rule=rule, gradient_accumulation_steps=2))
    pair.train(gradients(7)).check()
    assert [number(level.iterations) for level in levels(pair.optimizer)] == [3, 3]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "wrappers",
    [
        ("ExponentialAverage", "Lookahead"),
        ("Lookahead", "ExponentialAverage"),
        ("Lookahead", "ModelAverage", "Lookahead"),
        ("ModelAverage", "FP16Optimizer", "Lookahead", "StochasticWeightAverage"),
    ],
    ids="-".join,
)
def test_wrappers_act_from_the_inside_out(wrappers, rule):
    Pair(nesting(*wrappers, rule=rule)).train(gradients(5)).check()


def test_wrappers_act_on_a_variable_that_has_no_gradient():
    steps = gradients(4)
    steps[1][0] = steps[2][0] = steps[0][1] = None
    pair = Pair(nesting("StochasticWeightAverage", "Lookahead"))
    for grads in steps:
        pair.train([grads]).check()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_written_after_build_are_where_wrappers_start(dtype):
    pair = Pair(nesting("ExponentialAverage", "Lookahead"), dtype)
    pair.optimizer.build(pair.variables)
    for target, value in zip(pair.variables, draw(50), strict=True):
        target.assign(tensor(value, dtype))
    overwrite(pair.loop.weights, draw(50))
    pair.train(gradients(3)).check()


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop"])
def test_a_stock_rule_under_an_average_and_a_scaler_trains_as_it_does_alone(name):
    def stock():
        return getattr(keras.optimizers, name)(0.05, clipnorm=1.0)

    wrapped, alone, bare = make_variables(), make_variables(), stock()
    optimizer = ko.FP16Optimizer(ko.StochasticWeightAverage(stock(), start_step=0))
    samples = []
    for grads in gradients(2):
        train(optimizer, wrapped, [grads])
        bare.apply([tensor(g) for g in grads], alone)
        samples.append(snapshot(alone))
    assert_close(wrapped, alone)
    expected = [np.mean(sample, axis=0) for sample in zip(*samples, strict=True)]
    assert_close(averages(optimizer, wrapped), expected)


@pytest.mark.parametrize("rule", RULES)
def test_a_wrapper_forwards_the_loss_scale_factor_of_its_rule(rule):
    pair = Pair(nesting("ExponentialAverage", "Lookahead", rule=rule, loss_scale_factor=16.0))
    assert number(pair.optimizer.scale_loss(tensor(2.0))) == 32
    pair.train(gradients(2)).check()


@fused_only
@pytest.mark.parametrize("rule", RULES)
def test_the_learning_rate_is_one_value_at_every_level(rule):
    nest = levels(nesting("ModelAverage", "FP16Optimizer", "Lookahead", rule=rule)(ours))
    for level, rate in zip(nest, [0.5, 0.25, 0.125, 2.0], strict=True):
        level.learning_rate = rate
        assert [number(other.learning_rate) for other in nest] == [rate] * 4
    assert not hasattr(nest[0], "optimizers")


def test_reduce_lr_on_plateau_reaches_the_compiled_step():
    def nest(o):
        return o.FP16Optimizer(o.ExponentialAverage(o.Lookahead(o.FusedAdam(0.01)), decay=0.5))

    model, loop, (x, y) = make_model(nest(ours)), Loop(nest), make_data()
    # No epoch improves by `min_delta`, so it fires after the third and the fifth.
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=2, min_delta=1e9)
    history = fit(model, x, y, epochs=6, callbacks=[plateau])
    rates = [0.01, 0.01, 0.01, 0.005, 0.005, 0.0025]
    assert history["learning_rate"] == pytest.approx(rates)
    for level in levels(model.optimizer):
        assert number(level.learning_rate) == pytest.approx(0.0025)
    for loop.rule.learning_rate in rates:
        loop.fit(x, y)
    loop.check(model.optimizer, model.weights)


@fused_only
def test_learning_rate_scheduler_reaches_a_stock_rule():
    nest, rates = nesting("StochasticWeightAverage", "Lookahead", rule="stock"), [0.1, 0.01]
    model, loop, (x, y) = make_model(nest(ours)), Loop(nest), make_data()
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, _: rates[epoch])
    fit(model, x, y, epochs=2, callbacks=[scheduler])
    for loop.rule.learning_rate in rates:
        loop.fit(x, y)
    loop.check(model.optimizer, model.weights)


def test_four_accumulated_batches_equal_one_of_four_times_the_size():
    def nest(o, **options):
        rule = o.FusedAdam(0.05, epsilon=0.1, **options)
        return o.ExponentialAverage(o.Lookahead(rule, k=5), decay=0.8)

    model, (x, y) = make_model(nest(ours, gradient_accumulation_steps=4)), make_data(24)
    fit(model, x, y)
    Loop(nest).fit(x, y, batch_size=4 * BATCH).check(model.optimizer, model.weights)


def by_variable(kernel_optimizer, bias_optimizer):
    routes = keras.optimizers.OptimizerMap(kernel_optimizer, {".*(bias|w1)": bias_optimizer})
    return keras.optimizers.MultiOptimizer(routes)


def slower_bias(o):
    return RULES["ours"](o, groups=[ko.Group("w1", learning_rate_scale=0.2)])


@fused_only
def test_ours_train_save_and_resume_inside_a_multi_optimizer(tmp_path):
    halves = [ko.Lookahead(ko.FusedAdam(rate, epsilon=0.1), k=3) for rate in (0.05, 0.01)]
    model, (x, y) = make_model(by_variable(*halves)), make_data()
    fit(model, x, y)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    fit(model, x, y)
    loop = Loop(lambda o: o.Lookahead(slower_bias(o), k=3)).fit(x, y, epochs=2)
    assert_close(model.weights, loop.weights)


@fused_only
def test_wrappers_go_around_a_multi_optimizer_and_show_its_parts():
    def nest(o, inner):
        return o.FP16Optimizer(o.Lookahead(inner, k=2))

    halves = [ko.FusedAdam(rate, epsilon=0.1) for rate in (0.05, 0.01)]
    optimizer = nest(ours, by_variable(*halves))
    assert set(map(id, optimizer.optimizers)) == set(map(id, halves))
    model, (x, y) = make_model(optimizer), make_data(spoiled=[1])
    fit(model, x, y)
    assert_close(model.weights, Loop(lambda o: nest(o, slower_bias(o))).fit(x, y).weights)
