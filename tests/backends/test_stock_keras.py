"""Ours beside Keras's own wrappers, layers and ways to train."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests import runs
from tests.models import (
    BATCH,
    Loop,
    averages,
    draw,
    fit,
    full_stack,
    gradients,
    make_data,
    make_model,
    make_variables,
    number,
    ours,
    train,
    training_weights,
)
from tests.support import BACKEND, assert_close, assert_same, snapshot, tensor

fused_only = pytest.mark.only(path="fused")
once = pytest.mark.once

StockScaler = keras.optimizers.LossScaleOptimizer


def rule(o, **options):
    return o.FusedAdam(0.05, epsilon=0.1, **options)  # with this epsilon, a wrong scale shows


def averaging(o):
    return o.ExponentialAverage(rule(o), decay=0.5)


def multi(optimizer):
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(optimizer))


@fused_only
@pytest.mark.parametrize("place", ["outside", "inside"])
def test_the_stock_scaler_skips_overflows_and_resumes(place, tmp_path):
    if place == "outside":
        optimizer = StockScaler(averaging(ours), 64.0)
    else:
        optimizer = ko.ExponentialAverage(StockScaler(rule(ours), 64.0), decay=0.5)
    model, (x, y) = make_model(optimizer), make_data(spoiled=[1])
    fit(model, x, y)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    fit(model, x, y)
    loop = Loop(lambda o: o.FP16Optimizer(averaging(o))).fit(x, y, epochs=2)
    averager = model.optimizer.inner_optimizer if place == "outside" else model.optimizer
    assert_close(model.weights, loop.average)
    assert_close(training_weights(model.optimizer, model.weights), loop.weights)
    assert_close(averages(averager, model.weights), loop.average)
    assert number(model.optimizer.scale_loss(1.0)) == 16


@once
@pytest.mark.parametrize("outside", [StockScaler, multi])
@pytest.mark.parametrize("between", [lambda scaler: scaler, ko.Lookahead], ids=["bare", "wrapped"])
def test_a_stock_wrapper_that_would_not_scale_for_our_scaler_is_refused(outside, between):
    with pytest.raises(ValueError, match=r"loss scaler|LossScaleOptimizer"):
        outside(between(ko.FP16Optimizer(rule(ours))))


@fused_only
@pytest.mark.parametrize(
    "outside", [lambda inner: StockScaler(inner, 1.0), multi], ids=["scaler", "multi"]
)
def test_a_file_saved_inside_averaged_under_a_stock_wrapper_trains_on(outside, tmp_path):
    inner = averaging(ours)
    model, (x, y) = make_model(outside(inner)), make_data(2)
    fit(model, x, y)
    with inner.averaged():
        model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    fit(model, x, y, callbacks=[ko.callbacks.UseAverage()])
    assert_close(model.weights, Loop(averaging).fit(x, y, epochs=2).average)


@fused_only
@pytest.mark.parametrize(
    "between", [lambda inner: StockScaler(inner, 1.0), multi], ids=["scaler", "multi"]
)
def test_a_wrapper_counts_the_updates_of_sparse_dense_through_a_stock_wrapper(between):
    def run(between):
        model = runs.make_model("scheduled")
        pair = ko.SparseDense(ko.RowwiseAdagrad(0.1), rule(ours))
        optimizer = ko.Lookahead(between(pair), k=2)
        for seed in range(2):
            grads = [tensor(runs.numbers(seed, w.shape)) for w in model.weights]
            optimizer.apply(grads, model.weights)
        return model.weights

    with pytest.warns(UserWarning, match="is dense"):
        assert_close(run(between), run(lambda pair: pair))


@pytest.mark.parametrize("make_rule", [ko.FusedAdam, ko.RowwiseAdagrad])
def test_groups_hold_where_a_wrapper_takes_a_pass_of_its_own(make_rule):
    """As it does for constrained variables and for row-wise rules."""

    def run(wrap):
        variables = make_variables()
        variables[1].constraint = keras.constraints.NonNeg()
        optimizer = wrap(make_rule(0.05, groups=[ko.Group("w1", learning_rate_scale=3.0)]))
        train(optimizer, variables, gradients(2))
        return optimizer, variables

    optimizer, variables = run(lambda inner: ko.ExponentialAverage(inner, decay=0.0))
    expected = run(lambda inner: inner)[1]
    assert_same(variables, expected)
    assert_same(averages(optimizer, variables), expected)


@fused_only
def test_steps_per_execution_leaves_every_clock_and_skip_in_place():
    def nest(o):
        inner = o.Lookahead(rule(o, gradient_accumulation_steps=2), k=2)
        return o.FP16Optimizer(o.ModelAverage(inner, min_average_window=2, max_average_window=2))

    if BACKEND == "torch" and keras.version().startswith("3.15"):
        pytest.skip("Keras 3.15 has no steps_per_execution on torch")
    model, (x, y) = make_model(nest(ours), steps_per_execution=3), make_data(11, spoiled=[4])
    fit(model, x, y)
    Loop(nest).fit(x, y).check(model.optimizer, model.weights)


def slopes(x, y, kernel, bias):
    """The gradients of the mean squared error, in a form that all backends can compile."""
    slope = 2 * (keras.ops.matmul(x, kernel) + bias - y) / (BATCH * 4)
    return [keras.ops.matmul(keras.ops.transpose(x), slope), keras.ops.sum(slope, axis=0)]


class OwnStep(keras.Model):
    def train_step(self, *arguments):
        optimizer = self.optimizer
        if BACKEND != "jax":
            x, y = arguments[0]
            grads = [optimizer.scale_loss(g) for g in slopes(x, y, *self.trainable_weights)]
            optimizer.apply_gradients(zip(grads, self.trainable_weights, strict=True))
            return {"rate": optimizer.learning_rate}  # Keras 3.15 refuses empty logs
        (weights, frozen, state, metrics), (x, y) = arguments
        with keras.StatelessScope(list(zip(optimizer.variables, state, strict=True))):
            grads = [optimizer.scale_loss(g) for g in slopes(x, y, *weights)]
        weights, state = optimizer.stateless_apply(state, grads, weights)
        return {}, (weights, frozen, state, metrics)


@fused_only
def test_a_custom_train_step_drives_a_whole_nesting():
    linear, (x, y) = make_model(), make_data(7, spoiled=[2])
    model = OwnStep(linear.input, linear.output)
    model.compile(full_stack(ours), "mse")
    fit(model, x, y)
    Loop(full_stack).fit(x, y).check(model.optimizer, model.weights)


@fused_only
def test_two_optimizers_on_one_model_keep_and_save_their_own_state(tmp_path):
    def make():
        model = make_model(full_stack(ours), "bfloat16")
        model.second = ko.Lookahead(rule(ours), k=3)
        return model

    def take_turns(model, steps):
        for grads in steps:
            train(model.optimizer, model.weights[:1], [grads[:1]])
            train(model.second, model.weights[1:], [grads[1:]])

    model, resumed = make(), make()
    take_turns(model, gradients(4))
    model.save_weights(tmp_path / "model.weights.h5")
    resumed.load_weights(tmp_path / "model.weights.h5")
    for each in (model, resumed):
        take_turns(each, gradients(3, start=5))
    assert_same(resumed.weights, model.weights)
    assert_same(resumed.second.variables, model.second.variables)


@once
def test_two_optimizers_with_masters_each_see_the_others_steps():
    variables = make_variables("bfloat16")
    optimizers = ko.FusedAdam(0.25), ko.FusedAdam(0.125)
    for optimizer in optimizers * 2:
        train(optimizer, variables, [[np.ones((3, 4)), np.ones(4)]])
    assert_close(variables, [w - 0.75 for w in draw(0)], atol=1e-5)


@fused_only
def test_lora_trains_its_factors_as_a_stock_optimizer_does_and_nothing_frozen():
    def run(optimizer):
        keras.utils.set_random_seed(0)
        table, head = ko.layers.SparseEmbedding(3, 4, combiner="sum"), keras.layers.Dense(4)
        model = keras.Sequential([keras.Input((2,), dtype="int32"), table, head])
        table.enable_lora(2)
        head.trainable = False
        frozen = snapshot(model.non_trainable_weights)
        model.compile(optimizer, "mse")
        y = make_data()[1]
        fit(model, np.arange(2 * len(y), dtype="int32").reshape(-1, 2) % 3, y)
        assert_same(model.non_trainable_weights, frozen)
        return model

    # The two add epsilon in different places, and stock Keras's bias correction has four digits.
    options = {"learning_rate": 0.05, "weight_decay": 0.1, "epsilon": 1e-12}
    model = run(ko.ExponentialAverage(ko.FusedAdam(**options), use_average=False))
    assert_close(model.weights, run(keras.optimizers.AdamW(**options)).weights, rtol=1e-4)
    assert ko.memory_report(model.optimizer)["averages"] == 4 * (3 * 2 + 2 * 4)
