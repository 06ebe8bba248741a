"""FP16Optimizer: the loss scale, skipped steps, masters and the fatal minimum."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    BATCH,
    Loop,
    Pair,
    assert_rounded,
    draw,
    fit,
    full_stack,
    gradients,
    make_data,
    make_model,
    make_variables,
    norm,
    number,
    ours,
    overflowing,
    train,
    training_weights,
)
from tests.support import assert_close, assert_same, snapshot, tensor, to_numpy, variable

only = pytest.mark.only
narrow = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def scaler(**options):
    return lambda o: o.FP16Optimizer(o.FusedAdam(0.05, epsilon=0.5), **options)


def steps_from(pattern):
    """A step for each character: `x` overflows, and any other is clean."""
    return [overflowing() if mark == "x" else draw(n) for n, mark in enumerate(pattern, start=1)]


def scales_after(pattern, **options):
    pair = Pair(scaler(**options))
    scales = [number(pair.train([grads]).optimizer.loss_scale) for grads in steps_from(pattern)]
    pair.check()
    return scales


def placed(position, rule):
    """Lookahead inside an average, with the scaler outside both (0), between, or inside (2)."""

    def nest(o):
        wrappers = [lambda x: o.ExponentialAverage(x, decay=0.5), lambda x: o.Lookahead(x, k=2)]
        wrappers.insert(position, o.FP16Optimizer)
        outer, middle, inner = wrappers
        return outer(middle(inner(rule(o))))

    return nest


def test_the_scale_grows_after_a_clean_window_which_an_overflow_restarts():
    scales = scales_after("...x....", init_scale=16.0, scale_factor=4.0, scale_window=2)
    assert scales == [16, 64, 64, 16, 16, 64, 64, 256]


def test_overflows_within_the_tolerance_are_skipped_but_keep_the_scale():
    assert scales_after("....xxx.", init_scale=16.0, tolerance=0.4) == [16] * 6 + [8, 8]


def test_the_scale_stops_at_the_threshold():
    assert scales_after("xxx.", init_scale=16.0, threshold=6.0) == [8, 6, 6, 6]


def test_the_scale_stops_at_its_ceiling_and_training_goes_on():
    optimizer, variables = scaler(init_scale=2.0**38, scale_window=1)(ours), make_variables()
    train(optimizer, variables, gradients(5))
    assert number(optimizer.loss_scale) == 2.0**40
    assert_close(variables, Loop(scaler()).train(gradients(5)).weights)


def test_a_given_scale_above_the_ceiling_is_brought_down():
    assert number(scaler(init_scale=2.0**126)(ours).loss_scale) == 2.0**40


@pytest.mark.parametrize("way", ["file", "set_weights"])
def test_a_saved_scale_above_the_ceiling_is_brought_down(way, tmp_path):
    old, new = make_model(scaler()(ours)), make_model(scaler()(ours))
    for model in (old, new):
        model.optimizer.build(model.weights)
    next(v for v in old.optimizer.variables if v.name == "scale").assign(2.0**127)
    if way == "file":
        old.save_weights(tmp_path / "old.weights.h5")
        new.load_weights(tmp_path / "old.weights.h5")
    else:
        new.optimizer.set_weights(snapshot(old.optimizer.variables))
    train(new.optimizer, new.weights, gradients(2))
    assert number(new.optimizer.loss_scale) == 2.0**40
    assert_close(new.weights, Loop(scaler()).train(gradients(2)).weights)


def test_a_finite_gradient_whose_square_is_not_finite_is_no_overflow():
    optimizer, variables = ko.FP16Optimizer(ko.FusedSGD(2.0**-40), 2.0**40), make_variables()
    train(optimizer, variables, [[g * 2.0**40 for g in draw(1)]])
    assert number(optimizer.skipped_steps) == 0
    assert_close(variables, [w - g for w, g in zip(draw(0), draw(1), strict=True)])


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
def test_clipping_holds_where_its_factor_is_too_small_for_float32(clip):
    optimizer, w = ko.FP16Optimizer(ko.FusedSGD(1.0, **{clip: 2.0**-10})), variable([0.0])
    optimizer.apply([tensor([2.0**126])], [w])
    assert_close([w], [[-(2.0**-10)]], atol=0)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_one_bad_element_skips_the_step(dtype, value):
    pair = Pair(full_stack, dtype).train([draw(1), overflowing(value), draw(2)])
    assert number(pair.optimizer.skipped_steps) == 1
    pair.check()


def test_clipvalue_does_not_hide_an_overflow():
    pair = Pair(lambda o: o.FP16Optimizer(o.FusedAdam(0.1, epsilon=0.5, clipvalue=0.5)))
    pair.train(steps_from(".x.")).check()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("rule", ["FusedAdam", "SGD"])
def test_a_skipped_step_changes_no_state_inside_the_scaler(rule, dtype):
    def nest(o):
        inner = getattr(o, rule)(0.1, gradient_accumulation_steps=2)
        return o.FP16Optimizer(o.ModelAverage(o.Lookahead(inner, k=2)))

    pair = Pair(nest, dtype).train(gradients(3))
    watched = [*pair.variables, *pair.optimizer.inner_optimizer.variables]
    before = snapshot(watched)
    pair.train([overflowing(np.nan)])
    assert_same(watched, before)
    pair.train(gradients(1, start=4)).check()


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("rule", ["FusedAdam", "SGD"])
def test_the_place_of_the_scaler_does_not_matter(rule, position):
    nest = placed(position, lambda o: getattr(o, rule)(0.1, global_clipnorm=1.0))
    pair = Pair(nest, "float16")
    assert number(pair.optimizer.scale_loss(tensor(0.5))) == 64  # TensorFlow asks before `build`.
    pair.train(steps_from("x..x.")).check()
    assert number(pair.optimizer.scale_loss(tensor(0.5))) == 16


def test_gradient_norm_is_unscaled():
    pair = Pair(full_stack).train(gradients(2))
    assert number(pair.optimizer.gradient_norm) == pytest.approx(norm(draw(2)), rel=1e-6)


def test_a_run_with_overflows_equals_a_run_of_the_other_batches():
    def without_scaler(o):
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, decay_steps=5, decay_rate=0.5)
        return o.Lookahead(o.FusedAdam(rate))

    model = make_model(ko.FP16Optimizer(without_scaler(ours)))
    x, y = make_data(20, spoiled=[0, 6, 13])
    fit(model, x, y)
    good = np.repeat(np.isfinite(y[::BATCH, 0]), BATCH)
    Loop(without_scaler).fit(x[good], y[good]).check(model.optimizer, model.weights)
    assert number(model.optimizer.iterations) == 17
    assert number(model.optimizer.skipped_steps) == 3
    assert number(model.optimizer.loss_scale) == 2**15 / 8


@pytest.mark.parametrize("position", [0, pytest.param(2, marks=only(path="fused"))])
def test_mixed_float16_scales_the_loss_once(position):
    keras.config.set_dtype_policy("mixed_float16")
    nest = placed(position, lambda o: o.SGD(0.1))
    optimizer, (x, y) = nest(ours), make_data()
    model = make_model(optimizer)
    assert model.optimizer is optimizer
    fit(model, x, y)
    trained = training_weights(optimizer, model.weights)
    for got, start, end in zip(trained, draw(0), Loop(nest).fit(x, y).weights, strict=True):
        assert norm([to_numpy(got) - end]) < 0.03 * norm([end - start])


@only(path="fused")
@pytest.mark.parametrize("position", [0, 1, 2])
def test_compile_adds_no_scaler_to_a_nesting_that_has_one(position):
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = placed(position, lambda o: o.FusedAdam())(ours)
    assert make_model(optimizer).optimizer is optimizer


@only(path="fused")
def test_a_wrapper_around_the_scaler_is_still_an_instance_of_its_class():
    with_scaler = ko.Lookahead(ko.FP16Optimizer(ko.FusedAdam()))
    assert isinstance(with_scaler, ko.Lookahead)
    assert not isinstance(ko.Lookahead(ko.FusedAdam()), keras.optimizers.LossScaleOptimizer)


@narrow
def test_a_stock_rule_gets_masters_and_float32_state(dtype):
    pair = Pair(lambda o: o.FP16Optimizer(o.SGD(2.0**-12, momentum=0.5)), dtype)
    pair.train([draw(1)] * 12).check()
    assert not np.array_equal(to_numpy(pair.variables[0]), draw(0)[0])
    assert {v.dtype for v in pair.optimizer.variables if "float" in v.dtype} == {"float32"}

    pair.variables[1].assign(tensor(np.full(4, 5), dtype))
    pair.loop.weights[1][...] = 5
    pair.train([draw(1)]).check()


@only(path="fused")
@pytest.mark.parametrize(
    ("nest", "dtype", "copies"),
    [
        (lambda o: o.FP16Optimizer(o.SGD(0.1)), "float32", 0),
        (lambda o: o.FP16Optimizer(o.SGD(0.1)), "float16", 1),
        (scaler(), "float32", 2),
        (scaler(), "float16", 3),
        (scaler(memory_efficient=True), "float16", 2),
    ],
    ids=["sgd", "sgd_master", "adam", "adam_one_master", "adam_memory_efficient"],
)
def test_no_copy_of_the_weights_is_kept_without_need(nest, dtype, copies):
    optimizer = nest(ours)
    optimizer.build(make_variables(dtype))
    assert sum(tuple(v.shape) == (3, 4) for v in optimizer.variables) == copies


@narrow
def test_memory_efficient_rounds_after_every_update(dtype):
    weight = variable(np.ones(4), dtype)
    optimizer = ko.FP16Optimizer(ko.FusedAdam(1e-4), memory_efficient=True)
    train(optimizer, [weight], [[np.ones(4)]] * 30)
    assert_same([weight], [np.ones(4)])
    optimizer.learning_rate = 0.1
    train(optimizer, [weight], [[np.ones(4)]])
    assert_rounded([weight], [np.full(4, 0.9)], dtype)


@pytest.mark.parametrize("position", [0, 1])
def test_reaching_the_minimum_fails_that_very_step_and_keeps_the_weights(position):
    def nest(o):
        options = {"init_scale": 4.0, "min_loss_scale": 1.0}
        if position == 0:
            return o.FP16Optimizer(o.Lookahead(o.FusedAdam(0.1)), **options)
        return o.Lookahead(o.FP16Optimizer(o.SGD(0.1), **options))

    pair = Pair(nest).train(steps_from("..x"))
    with pytest.raises(FloatingPointError, match="loss scale"):
        train(pair.optimizer, pair.variables, [overflowing()])
    assert_close(pair.variables, pair.loop.weights)
    assert number(pair.optimizer.loss_scale) == 2


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="default"),
        pytest.param(
            {"steps_per_execution": 4},
            id="steps_per_execution",
            marks=only("jax", "tensorflow", path="fused"),
        ),
        pytest.param(
            {"jit_compile": True},
            id="xla",
            marks=only("tensorflow", path="fused"),
        ),
    ],
)
def test_fit_stops_at_the_minimum_with_the_last_good_weights(options):
    nest = scaler(init_scale=4.0, min_loss_scale=1.0)
    # The good batches after the failure must not be applied while the error is on its way.
    model, (x, y) = make_model(nest(ours), **options), make_data(8, spoiled=[2, 3, 4])
    with pytest.raises(Exception, match="loss scale"):
        fit(model, x, y, epochs=2)
    assert_close(model.weights, Loop(nest).fit(x[: 2 * BATCH], y[: 2 * BATCH]).weights)
    assert number(model.optimizer.loss_scale) == 2


@only(path="fused")
def test_train_on_batch_stops_at_the_minimum():
    model = make_model(scaler(init_scale=4.0, min_loss_scale=1.0)(ours))
    x, y = make_data(1, spoiled=[0])
    model.train_on_batch(x, y)
    with pytest.raises(Exception, match="loss scale"):
        model.train_on_batch(x, y)
    assert_same(model.weights, draw(0))


def test_with_no_minimum_the_scale_stops_while_its_inverse_is_finite():
    variables = make_variables()
    optimizer = ko.FP16Optimizer(ko.FusedSGD(1.0), 1e-30, scale_factor=1e4, min_loss_scale=0.0)
    train(optimizer, variables, [overflowing()])
    with pytest.raises(FloatingPointError, match="fell to its minimum"):
        train(optimizer, variables, [overflowing()])
    assert number(optimizer.loss_scale) == pytest.approx(1e-34, abs=0, rel=1e-6)


def test_masters_cannot_be_given_up_once_they_exist():
    pair = Pair(lambda o: o.FP16Optimizer(o.FusedAdam(0.05))).train(gradients(1))
    with pytest.raises(ValueError, match="`memory_efficient` cannot change"):
        pair.optimizer.memory_efficient = True
    assert pair.optimizer.get_config()["memory_efficient"] is False
