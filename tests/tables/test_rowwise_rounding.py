"""Tables in 16 bits: no master copy, and rounding that loses no update on average."""

import math

import numpy as np
import pytest

import keras_opt as ko
from tests import support
from tests.support import assert_same, to_numpy, variable
from tests.tables.numpy_rules import Rows
from tests.tables.recipes import RECIPES, Recipe, apply

SIZE = 64
# Columns of 1 and of -1. A gradient equal to the table moves every element toward zero.
SIGNS = np.tile(np.array([1, -1], "float32"), (SIZE, SIZE // 2))
INWARD = Rows(np.arange(SIZE, dtype="int32"), SIGNS)
GAP_BELOW_ONE = {"bfloat16": 2.0**-8, "float16": 2.0**-11}

both_dtypes = pytest.mark.parametrize("dtype", GAP_BELOW_ONE)


def gaps_moved(table):
    return (1 - SIGNS * to_numpy(table)) / GAP_BELOW_ONE[table.dtype]


def train(optimizer, dtype, steps, gradient=INWARD):
    table = variable(SIGNS, dtype, name="table")
    for _ in range(steps):
        apply(optimizer, [gradient], [table])
    return table


def assert_frequency(events, probability):
    deviation = math.sqrt(probability * (1 - probability) / events.size)
    assert events.mean() == pytest.approx(probability, abs=6 * deviation)


@both_dtypes
@pytest.mark.parametrize("gradient", [INWARD, SIGNS], ids=["rows", "dense"])
def test_a_value_goes_to_each_neighbour_in_proportion_to_its_nearness(dtype, gradient):
    moved = gaps_moved(train(ko.RowwiseAdagrad(GAP_BELOW_ONE[dtype] / 4), dtype, 1, gradient))
    assert set(moved.flat) == {0, 1}
    assert_frequency(moved[SIGNS > 0], 1 / 4)
    assert_frequency(moved[SIGNS < 0], 1 / 4)


def test_noise_is_drawn_anew_for_each_step_row_column_and_table():
    # With a constant gradient, each of Adam's steps is the learning rate: half a gap.
    optimizer = ko.PartialRowwiseAdam(GAP_BELOW_ONE["bfloat16"] / 2)
    tables = [variable(SIGNS, "bfloat16") for _ in range(2)]
    apply(optimizer, [INWARD, INWARD], tables)
    first, other_table = map(gaps_moved, tables)
    apply(optimizer, [INWARD, INWARD], tables)
    second = gaps_moved(tables[0]) - first
    for other in (second, other_table, np.roll(first, 1, axis=0), np.roll(first, 2, axis=1)):
        assert_frequency(first == other, 1 / 2)


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "lazy_adam"])
def test_updates_under_half_a_gap_add_up_as_in_full_precision(name):
    steps, gap = 7, GAP_BELOW_ONE["bfloat16"]
    recipe = RECIPES[name].but(learning_rate=0.4 * gap)
    expected = recipe.numpy([SIGNS])
    for _ in range(steps):
        expected.apply([INWARD])
    moved = gaps_moved(train(recipe.for_variables(), "bfloat16", steps))

    # A rounding has a deviation of at most half a gap, and a step rounds at most twice.
    band = 6 * 0.5 * math.sqrt(2 * steps / SIGNS.size)
    expected_move = np.mean(1 - SIGNS * expected.weights[0]) / gap
    assert expected_move > band
    assert moved.mean() == pytest.approx(expected_move, abs=band)


@both_dtypes
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("RowwiseAdagrad", {"stochastic_rounding": False}),
        Recipe("LazyAdam", {"stochastic_rounding": False}),
    ],
    ids=["rowwise", "lazy_adam"],
)
@pytest.mark.parametrize(("step", "nearest"), [(0.4, 0), (0.6, 1)])
def test_without_stochastic_rounding_a_value_goes_to_the_nearest(dtype, recipe, step, nearest):
    optimizer = recipe.but(learning_rate=step * GAP_BELOW_ONE[dtype]).optimizer()
    assert set(gaps_moved(train(optimizer, dtype, 1)).flat) == {nearest}


@both_dtypes
def test_a_value_that_16_bits_can_hold_is_stored_exactly(dtype):
    table = train(ko.RowwiseAdagrad(0.25), dtype, 1)
    assert_same([table], [0.75 * SIGNS])


@both_dtypes
@pytest.mark.only(path="fused")
def test_both_paths_draw_the_same_noise(dtype):
    optimizer = ko.RowwiseAdagrad(GAP_BELOW_ONE[dtype] / 4)
    twin = ko.RowwiseAdagrad.from_config(optimizer.get_config())
    fused = train(optimizer, dtype, 1)
    with support.reference_path():
        reference = train(twin, dtype, 1)
    assert_same([fused], [reference])


def test_repeated_ids_are_summed_in_float32():
    # In float16 this sum would be infinite.
    gradient = Rows(np.zeros(SIZE, "int32"), 2048 * SIGNS)
    table = train(ko.RowwiseAdagrad(0.25, stochastic_rounding=False), "float16", 1, gradient)
    assert_same([table], [np.vstack([0.75 * SIGNS[:1], SIGNS[1:]])])


def test_a_table_gets_no_master_copy_even_under_a_loss_scaler():
    optimizer = ko.FP16Optimizer(ko.RowwiseAdagrad(0.25), init_scale=1.0)
    table = train(optimizer, "float16", 1)
    assert_same([table], [0.75 * SIGNS])
    large = [(tuple(v.shape), v.dtype) for v in optimizer.variables if math.prod(v.shape) >= SIZE]
    assert large == [((SIZE,), "float32")]
