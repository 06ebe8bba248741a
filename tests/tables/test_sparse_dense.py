"""`SparseDense`: tables to one optimizer, everything else to another."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import assert_close, assert_same, snapshot
from tests.tables.bags import (
    BIAS,
    KERNEL,
    START,
    dense_warnings,
    fit,
    numpy_fit,
    regression,
    sparse_embedding,
)
from tests.tables.numpy_rules import Rows
from tests.tables.recipes import ADAGRAD, ENSEMBLE, ROWS, TABLE, WIDTH, apply, rows

# These settings make the size of a step depend on the size of the gradient.
TABLE_RULE = ADAGRAD.but(initial_accumulator_value=1.0)
HEAD_RATE = 0.05
HEAD_RULES = {
    "adam": lambda: ko.FusedAdam(HEAD_RATE, epsilon=1.0),
    "stock_sgd": lambda: keras.optimizers.SGD(HEAD_RATE),
}
GRADIENTS = [rows([1, 2, 2, 7], 0.5), 2 * KERNEL, BIAS]

both_head_rules = pytest.mark.parametrize("head", HEAD_RULES)


def make_pair(head="adam", **options):
    return ko.SparseDense(TABLE_RULE.optimizer(), HEAD_RULES[head](), **options)


def make_variables():
    return regression(sparse_embedding()).trainable_variables


def global_norm(gradients):
    table = np.zeros(TABLE.shape)
    np.add.at(table, *gradients[0])
    return np.sqrt(sum(np.sum(g**2) for g in (table, *gradients[1:])))


def scaled(gradients, factor):
    (indices, values), *others = gradients
    return [Rows(indices, factor * values), *(factor * g for g in others)]


class NumpyPair:
    def __init__(self, head="adam", global_clipnorm=np.inf):
        self.table = TABLE_RULE.numpy([TABLE])
        self.head, self.limit, self.t = head, global_clipnorm, 0
        self.dense = [w.astype("float64") for w in (KERNEL, BIAS)]
        self.moments = [(0, 0), (0, 0)]

    @property
    def weights(self):
        return [*self.table.weights, *self.dense]

    def apply(self, gradients):
        table, *others = scaled(gradients, min(1, self.limit / global_norm(gradients)))
        self.table.apply([table])
        self.t += 1
        for i, g in enumerate(others):
            self.dense[i] -= HEAD_RATE * (self.adam_direction(i, g) if self.head == "adam" else g)

    def adam_direction(self, i, g):
        m, v = self.moments[i]
        m, v = self.moments[i] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        return m / (1 - 0.9**self.t) / (np.sqrt(v / (1 - 0.999**self.t)) + 1.0)


@both_head_rules
def test_tables_go_to_the_sparse_half_and_the_rest_to_the_dense_half(head):
    variables, optimizer, expected = make_variables(), make_pair(head), NumpyPair(head)
    for _ in range(2):
        apply(optimizer, GRADIENTS, variables)
        expected.apply(GRADIENTS)
    assert_close(variables, expected.weights)
    assert int(optimizer.iterations) == 2


@both_head_rules
def test_one_norm_spans_the_table_and_the_dense_layers(head):
    variables, optimizer = make_variables(), make_pair(head, global_clipnorm=0.5)
    expected = NumpyPair(head, global_clipnorm=0.5)
    apply(optimizer, GRADIENTS, variables)
    expected.apply(GRADIENTS)
    assert_close(variables, expected.weights)
    assert_close([optimizer.gradient_norm], [global_norm(GRADIENTS)])


def test_a_halfs_own_norm_covers_that_half_alone():
    recipe = TABLE_RULE.but(global_clipnorm=0.5)
    variables = make_variables()
    apply(ko.SparseDense(recipe.optimizer(), HEAD_RULES["adam"]()), GRADIENTS, variables)
    clipped, unclipped = recipe.numpy([TABLE]), NumpyPair()
    clipped.apply(GRADIENTS[:1])
    unclipped.apply(GRADIENTS)
    assert_close(variables, [*clipped.weights, *unclipped.dense])


@both_head_rules
def test_fit_stays_sparse_under_a_loss_scaler_and_one_norm(head):
    model = regression(sparse_embedding())
    with dense_warnings(0):
        fit(model, ko.FP16Optimizer(make_pair(head, global_clipnorm=0.5)))
    assert_close(model.weights, numpy_fit(NumpyPair(head, global_clipnorm=0.5)))


@both_head_rules
@pytest.mark.parametrize(
    "overflow",
    [[rows([1, 2, 2, 7], np.inf), KERNEL, BIAS], [GRADIENTS[0], KERNEL, np.nan * BIAS]],
    ids=["in_the_table", "in_the_head"],
)
def test_an_overflow_in_either_half_skips_both(head, overflow):
    variables, optimizer = make_variables(), ko.FP16Optimizer(make_pair(head), init_scale=8.0)
    apply(optimizer, overflow, variables)
    assert_same(variables, START)
    assert (int(optimizer.skipped_steps), float(optimizer.loss_scale)) == (1, 4.0)

    expected = NumpyPair(head)
    apply(optimizer, scaled(GRADIENTS, 4), variables)
    expected.apply(GRADIENTS)
    assert_close(variables, expected.weights)


def test_a_skipped_step_fires_no_whole_table_event():
    recipe = ENSEMBLE.but(step_mode="table", step_ema=1, step_swap=1)
    variables, optimizer = make_variables(), ko.FP16Optimizer(recipe.optimizer())
    apply(optimizer, GRADIENTS, variables)
    before = snapshot([*variables, *optimizer.inner_optimizer.variables])
    apply(optimizer, scaled(GRADIENTS, np.nan), variables)
    assert_same([*variables, *optimizer.inner_optimizer.variables], before)


def test_a_half_with_no_gradient_sits_the_step_out():
    variables, expected = make_variables(), NumpyPair()
    apply(make_pair(), [None, *GRADIENTS[1:]], variables)
    expected.apply(GRADIENTS)
    assert_same(variables[:1], [TABLE])
    assert_close(variables[1:], expected.dense)


def test_a_model_may_consist_of_tables_alone():
    variables, expected = make_variables()[:1], NumpyPair()
    apply(make_pair(), GRADIENTS[:1], variables)
    expected.apply(GRADIENTS)
    assert_close(variables, expected.table.weights)


def test_an_average_outside_covers_both_halves():
    variables, optimizer = make_variables(), ko.StochasticWeightAverage(make_pair(), start_step=0)
    expected, samples = NumpyPair(), []
    for _ in range(2):
        apply(optimizer, GRADIENTS, variables)
        expected.apply(GRADIENTS)
        samples.append(snapshot(expected.weights))
    with optimizer.averaged():
        assert_close(variables, [(a + b) / 2 for a, b in zip(*samples, strict=True)])


@pytest.mark.only(path="fused")
def test_the_rate_is_the_dense_halfs_and_setting_it_keeps_the_ratio():
    optimizer = ko.SparseDense(ko.RowwiseAdagrad(0.1), ko.FusedAdam(0.001))
    assert float(optimizer.learning_rate) == pytest.approx(0.001)
    optimizer.learning_rate = 0.0  # As at the start of a warm-up; the ratio must outlive it.
    optimizer.learning_rate = 0.0005
    assert float(optimizer.dense.learning_rate) == pytest.approx(0.0005)
    assert float(optimizer.sparse.learning_rate) == pytest.approx(0.05)


@pytest.mark.once
def test_a_model_with_no_table_of_ours_is_told_which_layer_to_use():
    layer = keras.layers.Embedding(ROWS, WIDTH)
    layer.build()
    with pytest.raises(ValueError, match="SparseEmbedding"):
        make_pair().build(layer.trainable_variables)


@pytest.mark.once
def test_one_optimizer_cannot_be_both_halves():
    rule = ko.RowwiseAdagrad()
    with pytest.raises(ValueError, match=r"(?s)sparse.*dense"):
        ko.SparseDense(rule, rule)
    with pytest.raises(ValueError, match=r"(?s)sparse.*dense"):
        ko.SparseDense(rule, ko.Lookahead(rule))


@pytest.mark.once
def test_the_halves_cannot_each_have_a_loss_scaler():
    with pytest.raises(ValueError, match=r"FP16Optimizer|scaler"):
        ko.SparseDense(ko.FP16Optimizer(ko.RowwiseAdagrad()), ko.FP16Optimizer(ko.FusedAdam()))


@pytest.mark.once
def test_a_global_norm_must_be_positive():
    with pytest.raises(ValueError, match="global_clipnorm"):
        make_pair(global_clipnorm=-1.0)


def test_a_model_with_frozen_tables_trains_its_head():
    model = regression(sparse_embedding(trainable=False))
    fit(model, ko.SparseDense(ko.RowwiseAdagrad(), ko.FusedAdam()))
    table, kernel, _ = snapshot(model.weights)
    assert_same([table], [TABLE])
    assert (kernel != KERNEL).all()
