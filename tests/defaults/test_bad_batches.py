"""One bad batch is skipped wherever the norm is known, and a run of nothing else is stopped."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import BATCH, fit, make_data, make_model, make_variables, overflowing, train
from tests.support import assert_close, assert_same, snapshot, tensor, variable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SKIPPING = {
    "global_clipnorm": lambda: ko.FusedAdam(0.05, global_clipnorm=1.0),
    "clipnorm": lambda: ko.Lookahead(ko.FusedSGD(0.05, clipnorm=1.0), k=2),
    "asked": lambda: ko.FusedAdam(0.05, skip_nonfinite=True),
    "fp16": lambda: ko.FP16Optimizer(ko.FusedAdam(0.05)),
    "keras_scaler": lambda: keras.optimizers.LossScaleOptimizer(ko.FusedAdam(0.05)),
}
each_way = pytest.mark.parametrize("make", SKIPPING.values(), ids=SKIPPING)


@each_way
@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_a_bad_batch_changes_no_weight_and_no_statistic(make, value):
    def run(x, y):
        layers = keras.layers.BatchNormalization(), make_model()
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile(make(), "mse")
        fit(model, x, y)
        return model

    x, y = make_data(4, spoiled=[0])
    x[0, 0] = value
    model = run(x, y)
    assert_close(model.weights, run(x[BATCH:], y[BATCH:]).weights)
    assert int(getattr(model.optimizer, "skipped_steps", 1)) == 1


@each_way
def test_an_epoch_of_skipped_steps_stops_the_run(make):
    model, (x, y) = make_model(make()), make_data(4, spoiled=range(4))
    before = snapshot(model.weights)
    with pytest.raises(FloatingPointError, match="skipping every step"):
        fit(model, x, y, epochs=5)
    assert_same(model.weights, before)
    fit(model, *make_data())


@pytest.mark.parametrize("way", ["train_on_batch", "apply"])
def test_so_does_a_long_row_of_them(way):
    model, (x, y) = make_model(SKIPPING["global_clipnorm"]()), make_data(1, spoiled=[0])

    def steps(count):
        for _ in range(count):
            if way == "apply":
                train(model.optimizer, model.weights, [overflowing()])
            else:
                model.train_on_batch(x, y)

    steps(40)
    with pytest.raises(FloatingPointError, match="skipping every step"):
        steps(20)


def test_a_joint_clip_skips_for_both_halves():
    (table := ko.layers.SparseEmbedding(3, 4)).build()
    variables = [*table.weights, variable(np.ones(4))]
    optimizer = ko.SparseDense(ko.RowwiseAdagrad(0.1), ko.FusedAdam(0.1), global_clipnorm=1.0)
    before, rows = snapshot(variables), ko.SparseRows(np.array([1]), tensor(np.ones((1, 4))))
    optimizer.apply([rows, tensor(np.full(4, np.nan))], variables)
    assert_same(variables, before)
    assert int(optimizer.skipped_steps) == 1


@pytest.mark.once
def test_a_clip_that_is_set_later_skips_too_unless_that_is_turned_off():
    for skips in (None, False):
        optimizer, variables = ko.FusedAdam(skip_nonfinite=skips), make_variables()
        optimizer.build(variables)
        optimizer.global_clipnorm = 1.0
        train(optimizer, variables, [overflowing(np.nan)])
        assert np.isfinite(snapshot(variables)[0]).all() == (skips is None)
        assert int(optimizer.skipped_steps) == (skips is None)
