"""The arguments that every Keras optimizer takes, and `groups`."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    Loop,
    Pair,
    draw,
    fit,
    gradients,
    make_data,
    make_model,
    make_variables,
    mean_squared_error,
    norm,
    number,
    ours,
    overflowing,
    overwrite,
    scaled,
    train,
)
from tests.support import assert_close, assert_same, snapshot, tensor, variable


def adam(learning_rate=0.05, **options):
    """Adam with an epsilon so large that a wrongly scaled gradient shows in the weights."""
    return lambda o: o.FusedAdam(learning_rate, epsilon=0.5, **options)


def halving():
    return keras.optimizers.schedules.ExponentialDecay(0.2, decay_steps=1, decay_rate=0.5)


# The bias's norm is near 2 and the kernel's near 4, so 3 clips only one of them.
@pytest.mark.parametrize(
    ("argument", "limit"),
    [
        ("clipvalue", 0.75),
        ("clipnorm", 0.5),
        ("clipnorm", 3.0),
        ("global_clipnorm", 0.5),
        ("global_clipnorm", 100.0),
    ],
)
def test_clipping_acts_on_the_gradient_and_not_on_the_decay(argument, limit):
    nest = adam(weight_decay=0.3, adam_w_mode=False, **{argument: limit})
    steps = gradients(4)
    steps[2][0] = None
    Pair(nest).train(steps).check()


@pytest.mark.parametrize("argument", ["clipnorm", "global_clipnorm"])
def test_clipping_a_zero_gradient_gives_no_nan(argument):
    zeros = [np.zeros_like(g) for g in draw(1)]
    pair = Pair(adam(**{argument: 1.0})).train([zeros])
    assert_same(pair.variables, draw(0))


def test_gradient_norm_is_the_last_norm_before_clipping_and_after_unscaling():
    steps = gradients(2)
    pair = Pair(adam(global_clipnorm=0.5, loss_scale_factor=64.0)).train(steps)
    assert number(pair.optimizer.gradient_norm) == pytest.approx(norm(steps[-1]), rel=1e-6)


@pytest.mark.parametrize(
    "clipping",
    [{}, {"clipvalue": 0.5}, {"clipnorm": 1.0}, {"global_clipnorm": 1.0}],
    ids=lambda clipping: "".join(clipping) or "unclipped",
)
def test_accumulation_unscales_then_averages_then_clips(clipping):
    pair = Pair(adam(gradient_accumulation_steps=3, loss_scale_factor=8.0, **clipping))
    for grads in gradients(7):
        pair.train([grads]).check()


def test_accumulation_keeps_a_gradient_that_the_last_call_lacks():
    steps = gradients(6)
    steps[1][0] = None
    steps[2][1] = steps[3][1] = None
    steps[4] = [None, steps[4][1]]
    Pair(adam(gradient_accumulation_steps=2, weight_decay=0.1)).train(steps).check()


def test_loss_scale_factor_scales_the_loss_and_unscales_the_gradients():
    pair = Pair(adam(loss_scale_factor=64.0))
    assert number(pair.optimizer.scale_loss(tensor(0.5))) == 32
    assert number(pair.optimizer.loss_scale) == 64
    pair.train(gradients(3)).check()


@pytest.mark.parametrize("accumulation", [None, 2])
def test_a_schedule_starts_at_zero_and_counts_calls(accumulation):
    steps = gradients(6)
    steps[0][1] = steps[1][1] = None
    Pair(adam(halving(), gradient_accumulation_steps=accumulation)).train(steps).check()


def test_learning_rate_reads_the_schedule_and_cannot_be_set():
    optimizer = Pair(adam(halving())).train(gradients(2)).optimizer
    assert number(optimizer.learning_rate) == pytest.approx(0.05)
    with pytest.raises(TypeError, match="schedule"):
        optimizer.learning_rate = 0.1


def test_a_callable_rate_is_asked_at_every_step_with_no_argument():
    rate = variable(0.0)
    optimizer, variables, loop = adam(lambda: rate * 1.0)(ours), make_variables(), Loop(adam())
    for value, grads in zip([0.1, 0.02, 0.3], gradients(3), strict=True):
        rate.assign(value)
        loop.rule.learning_rate = value
        train(optimizer, variables, [grads])
        loop.train([grads])
    loop.check(optimizer, variables)


@pytest.mark.parametrize("rate", [0, 1])
def test_the_rate_may_be_an_int(rate):
    Pair(adam(rate)).train(gradients(2)).check()


@pytest.mark.parametrize("make_rate", [lambda: 0.2, halving], ids=["number", "schedule"])
def test_the_rate_can_be_replaced_in_mid_run(make_rate):
    pair = Pair(lambda o: o.Lookahead(adam()(o), k=2)).train(gradients(2))
    pair.optimizer.learning_rate = pair.loop.rule.learning_rate = make_rate()
    pair.train(gradients(3, start=3)).check()


@pytest.mark.parametrize("adam_w_mode", [True, False])
@pytest.mark.parametrize("by", ["var_list", "var_names"])
def test_exclude_from_weight_decay_reaches_the_rule_through_a_wrapper(by, adam_w_mode):
    options = {"weight_decay": 0.3, "adam_w_mode": adam_w_mode}
    optimizer, variables = ko.Lookahead(adam(**options)(ours)), make_variables()
    optimizer.exclude_from_weight_decay(**{by: variables[1:] if by == "var_list" else ["w1"]})
    train(optimizer, variables, gradients(3))
    spared = adam(groups=[ko.Group("w1", weight_decay=0.0)], **options)
    Loop(spared).train(gradients(3)).check(optimizer, variables)


def test_exclusion_beats_a_group():
    model = make_model()
    optimizer = adam(groups=[ko.Group("dense/", weight_decay=0.3)])(ours)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma"])
    train(optimizer, model.weights, gradients(3))
    loop = Loop(adam(groups=[ko.Group("w0", weight_decay=0.3)]))
    loop.train(gradients(3)).check(optimizer, model.weights)


@pytest.mark.parametrize(
    "groups",
    [
        [ko.Group("w1", learning_rate_scale=0.1)],
        [ko.Group("0$", weight_decay=0.0)],
        [ko.Group("w0", learning_rate_scale=0.0)],
        [ko.Group("w1", weight_decay=0.5), ko.Group("w", learning_rate_scale=3.0)],
    ],
    ids=["rate_only", "decay_only", "frozen", "first_match_wins"],
)
def test_groups_set_rate_and_decay_under_one_global_norm(groups):
    Pair(adam(weight_decay=0.1, global_clipnorm=1.0, groups=groups)).train(gradients(3)).check()


def test_groups_match_the_path_of_the_variable_and_not_of_its_master():
    groups = [ko.Group("^w1$", learning_rate_scale=4.0)]
    Pair(lambda o: o.FP16Optimizer(adam(groups=groups)(o)), "bfloat16").train(gradients(3)).check()


def constrained(nest, dtype="float32"):
    pair = Pair(nest, dtype)
    pair.variables[0].constraint = keras.constraints.NonNeg()
    pair.loop.rule.constraints[0] = lambda w: np.maximum(w, 0)
    return pair


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_constraint_comes_after_the_rule_and_before_the_wrappers(dtype):
    pair = constrained(
        lambda o: o.ExponentialAverage(o.Lookahead(adam()(o), k=2), decay=0.5), dtype
    )
    for grads in gradients(4):
        pair.train([grads]).check()


def test_a_constraint_waits_for_an_update():
    pair = constrained(lambda o: o.FP16Optimizer(adam(gradient_accumulation_steps=2)(o)))
    pair.train([draw(1), overflowing()])
    assert_same(pair.variables, draw(0))
    pair.train([draw(2)]).check()


def test_use_ema_averages_constrained_weights():
    pair = constrained(adam(use_ema=True, ema_momentum=0.5)).train(gradients(3))
    pair.optimizer.finalize_variable_values(pair.variables)
    assert_close(pair.variables, pair.loop.rule.ema)


def with_overwritten(nest):
    """A pair on the first variable, and a second variable that takes its gradient as its value."""
    pair = Pair(nest, shapes=[(3, 4)])
    statistic = variable(np.ones(4), name="statistic")
    statistic.overwrite_with_gradient = True

    def step(grad, value):
        grads = [*scaled(pair.optimizer, [grad], pair.variables), tensor(value)]
        pair.optimizer.apply(grads, [*pair.variables, statistic])
        pair.loop.train([[grad]])

    return pair, statistic, step


def test_an_overwritten_variable_is_not_unscaled_clipped_or_averaged():
    def nest(o):
        rule = adam(global_clipnorm=1.0, weight_decay=0.1)(o)
        return o.FP16Optimizer(o.ExponentialAverage(o.Lookahead(rule, k=2), decay=0.5))

    pair, statistic, step = with_overwritten(nest)
    for grad, value in gradients(2):
        step(grad, 1000 * value)
        assert_same([statistic], [1000 * value])
    pair.check()
    with pair.optimizer.averaged():
        assert_same([statistic], [1000 * value])


def test_an_overwritten_variable_is_held_back_by_a_skipped_step():
    pair, statistic, step = with_overwritten(lambda o: o.FP16Optimizer(adam()(o)))
    step(np.full((3, 4), np.inf), np.full(4, 7.0))
    assert_same([statistic], [np.ones(4)])
    pair.check()


def test_an_overwritten_variable_takes_the_maximum_when_accumulating():
    pair, statistic, step = with_overwritten(adam(gradient_accumulation_steps=2))
    values = [[1, 5, 2, 8], [4, 3, 6, 7], [2, 1, 1, 1], [1, 1, 3, 1]]
    expected = [[1, 1, 1, 1], [4, 5, 6, 8], [4, 5, 6, 8], [2, 1, 3, 1]]
    for (grad, _), value, shown in zip(gradients(4), values, expected, strict=True):
        step(grad, value)
        assert_same([statistic], [np.array(shown)])
    pair.check()


@pytest.mark.parametrize(
    "options",
    [{}, {"ema_overwrite_frequency": 3}, {"gradient_accumulation_steps": 2}],
    ids=["plain", "overwrite_frequency", "accumulation"],
)
def test_use_ema_follows_updates_and_is_written_when_training_ends(options):
    pair = Pair(adam(use_ema=True, ema_momentum=0.7, **options))
    for grads in gradients(7):
        pair.train([grads]).check()
    pair.optimizer.finalize_variable_values(pair.variables)
    assert_close(pair.variables, pair.loop.rule.ema)


def test_a_wrapper_forwards_the_end_of_training_to_use_ema():
    nest = lambda o: o.FP16Optimizer(adam(use_ema=True, ema_momentum=0.7)(o))  # noqa: E731
    pair = Pair(nest).train([draw(1), overflowing(), draw(2), draw(3)])
    pair.optimizer.finalize_variable_values(pair.variables)
    assert_close(pair.variables, pair.loop.rule.ema)


@pytest.mark.only(path="fused")
def test_use_ema_survives_a_second_fit():
    nest = adam(use_ema=True, ema_momentum=0.7)
    model, loop, (x, y) = make_model(nest(ours)), Loop(nest), make_data()
    for _ in range(2):
        fit(model, x, y)
        overwrite(loop.fit(x, y).weights, loop.rule.ema)
        assert_close(model.weights, loop.weights)


@pytest.mark.only(path="fused")
@pytest.mark.parametrize("wrappers", [0, 1, 2])
def test_swap_ema_weights_validates_with_the_average(wrappers):
    def nest(o):
        optimizer = adam(use_ema=True, ema_momentum=0.7)(o)
        for wrap in [o.Lookahead, o.FP16Optimizer][:wrappers]:
            optimizer = wrap(optimizer)
        return optimizer

    model, loop, (x, y) = make_model(nest(ours)), Loop(nest), make_data()
    swap = keras.callbacks.SwapEMAWeights()
    history = fit(model, x, y, epochs=2, validation_data=(x, y), callbacks=[swap])
    expected = [mean_squared_error(loop.fit(x, y).rule.ema, x, y) for _ in range(2)]
    assert history["val_loss"] == pytest.approx(expected, rel=2e-5)
    assert_close(snapshot(model.weights), loop.rule.ema)


@pytest.mark.once
def test_name_is_kept():
    assert ko.FusedAdam(name="rule").name == "rule"
    assert ko.Lookahead(ko.FusedAdam(), name="outer").get_config()["name"] == "outer"


def test_a_skipped_call_adds_nothing_to_an_overwritten_variables_maximum():
    rule = adam(gradient_accumulation_steps=2)
    _, statistic, step = with_overwritten(lambda o: o.FP16Optimizer(rule(o)))
    for grad, value in [(1.0, 2.0), (np.inf, 9.0), (1.0, 3.0)]:
        step(np.full((3, 4), grad), np.full(4, value))
    assert_same([statistic], [np.full(4, 3.0)])


def test_the_norm_leaves_out_a_sum_from_an_earlier_update():
    pair = Pair(adam(gradient_accumulation_steps=2, global_clipnorm=0.5)).train(gradients(2))
    pair.train([[kernel, None] for kernel, _ in gradients(2, start=3)]).check()
