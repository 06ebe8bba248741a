"""Short runs that hold every public class between them, and stop in the middle of everything.

The files in `saved/v1`, `v2` and `v3` were written from these. Add runs, but change none.
"""

import math

import keras
import numpy as np

import keras_opt as ko
from tests.support import snapshot, tensor, to_numpy

# Seven calls end inside every accumulation, Lookahead cycle and window below.
BEFORE, AFTER = range(7), range(7, 12)
OVERFLOWING = (2, 9)
ROWS = 6


def everything():
    every_two = {"gradient_accumulation_steps": 2}
    tables = ko.EnsembleRowwiseAdagrad(0.1, step_ema=2, step_swap=4, **every_two)
    rest = ko.FusedAdam(0.05, amsgrad=True, state_dtype="int8", **every_two)
    pair = ko.SparseDense(tables, rest, global_clipnorm=2.0)
    average = ko.ExponentialAverage(ko.Lookahead(pair, k=4), decay=0.8, warmup=True)
    return ko.FP16Optimizer(average, 128.0, scale_window=3, tolerance=0.25)


def no_masters():
    tables = ko.EMAInPlaceRowwiseAdagrad(0.1, weight_decay=0.1, step_ema=3)
    rest = ko.FusedAdam(0.05, state_dtype="bfloat16", master_weights=False)
    return ko.StochasticWeightAverage(ko.SparseDense(tables, rest), every=2, start_step=1)


def scheduled():
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, decay_steps=4, decay_rate=0.5)
    groups = [ko.Group("kernel", learning_rate_scale=0.5)]
    rest = ko.FusedAdam(
        rate, weight_decay=0.1, groups=groups, use_ema=True, ema_overwrite_frequency=5
    )
    rest.exclude_from_weight_decay(var_names=["bias"])
    tables = ko.EnsembleRowwiseAdagrad(0.1, step_ema=2, step_swap=3, step_mode="counter")
    return ko.ModelAverage(ko.SparseDense(tables, rest), 0.15, 4, 4)


def whole_table():
    tables = ko.EnsembleRowwiseAdagrad(0.1, step_ema=3, step_swap=5, step_mode="table")
    return ko.SparseDense(tables, ko.LazyAdam(0.05, clipnorm=1.0))


def around_stock():
    rest = keras.optimizers.SGD(0.05, momentum=0.5)
    pair = ko.SparseDense(ko.PartialRowwiseAdam(0.05, weight_decay=0.1), rest)
    return ko.StochasticWeightAverage(
        ko.Lookahead(ko.FP16Optimizer(pair, 128.0, scale_window=3), k=4), start_step=0
    )


def parked():
    rule = ko.RowwiseAdagrad(0.1, max_norm=2.0, initial_accumulator_value=0.1)
    return ko.ExponentialAverage(rule, decay=0.5, warmup=False)


def many_tables():
    rules = {"a": ko.SparseSGD(0.1), "b": ko.SparseAdagrad(0.1), "c": ko.SparseFtrl(0.1)}
    decay = keras.optimizers.schedules.ExponentialDecay(0.2, decay_steps=4, decay_rate=0.5)
    groups = [ko.no_decay(), ko.Group("kernel|bias", learning_rate_scale=0.5)]
    rest = ko.FusedAdam(0.05, weight_decay=decay, groups=groups, skip_nonfinite=True)
    return ko.ExponentialAverage(ko.SparseDense(rules, rest), decay=0.5, warmup=False)


RUNS = {
    "everything": (everything, "bfloat16"),
    "no_masters": (no_masters, "bfloat16"),
    "scheduled": (scheduled, "float32"),
    "whole_table": (whole_table, "float32"),
    "around_stock": (around_stock, "float16"),
    "parked": (parked, "bfloat16"),
    "many_tables": (many_tables, "float32"),
}
IN_FORMAT_1 = [name for name in RUNS if name != "many_tables"]


def numbers(seed, shape):
    """Exact in every float type, and from no generator that a NumPy release could change."""
    n = np.arange(math.prod(shape)).reshape(shape) + 29 * seed
    return ((n * n * 7 + n * 13) % 61 - 30.5) / 32


def look_up(name, ids, dtype):
    if name == "many_tables":
        tables = {table: ko.Table(ROWS, 4) for table in "abc"}
        features = {table: ko.Feature(table, "sum") for table in tables}
        return ko.layers.EmbeddingTables(tables, features, "concat")(dict.fromkeys(tables, ids))
    plain = ko.layers.SparseEmbedding(ROWS, 4, combiner="mean", mask_zero=True, dtype=dtype)
    split = ko.layers.FastSlowEmbedding(ROWS, 2, combiner="sum", dtype=dtype)
    return keras.layers.Concatenate(dtype=dtype)([plain(ids), split(ids)])


def make_model(name):
    """The matrices share a shape, since JAX compiles each eager operation once per shape."""
    nest, dtype = RUNS[name]
    ids = keras.Input((2,), dtype="int32")
    model = keras.Model(ids, keras.layers.Dense(4, dtype=dtype)(look_up(name, ids, dtype)))
    for i, weight in enumerate(model.weights):
        weight.assign(tensor(numbers(i, weight.shape), dtype))
    model.compile(nest(), "mse")
    return model


def train(model, calls):
    optimizer = model.optimizer
    has_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    for call in calls:
        scale = np.inf if has_scaler and call in OVERFLOWING else to_numpy(optimizer.loss_scale)
        ids = np.array([call, 2 * call, call * call], "int32") % ROWS
        tables = len(model.weights) - 2
        shapes = [(3, 4)] * tables + [weight.shape for weight in model.weights[tables:]]
        grads = [
            tensor(numbers(4 * call + i + 4, shape) * scale, model.weights[i].dtype)
            for i, shape in enumerate(shapes)
        ]
        grads[:tables] = [ko.SparseRows(ids, rows) for rows in grads[:tables]]
        if call % 4 == 1:  # so that the variables' step counts differ
            grads[1] = None
        optimizer.apply(grads, model.weights)


def save(name, model, write):
    if name == "parked":
        with model.optimizer.averaged():
            write()
    else:
        write()


def go_on(model):
    train(model, AFTER)
    return model


def outcome(model):
    """What a user can see: weights, averages and counts."""
    optimizer = model.optimizer
    with optimizer.averaged():
        averages = snapshot(model.weights)
    counts = [optimizer.iterations, optimizer.loss_scale, optimizer.skipped_steps]
    return snapshot(model.weights) + averages + snapshot(counts)
