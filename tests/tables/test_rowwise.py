"""The arithmetic, state and arguments of the five row-wise rules."""

import math

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import keras_opt as ko
from tests import support
from tests.support import assert_close, assert_same, snapshot, tensor, to_numpy, variable
from tests.tables.numpy_rules import Rows
from tests.tables.recipes import (
    ADAGRAD,
    ENSEMBLE,
    RECIPES,
    ROWS,
    TABLE,
    WIDTH,
    apply,
    eighths,
    every_recipe,
    random_rows,
    rows,
)

NAMES = ("table", "vector", "scalar")
VALUES = (TABLE, TABLE[:, 0], TABLE[0, 0])

choice = st.sampled_from
ADAM_OPTIONS = {
    "beta_1": choice([0.9, 0.5, 0.0]),
    "beta_2": choice([0.999, 0.75]),
    "epsilon": choice([1e-8, 0.1]),
}
ADAGRAD_OPTIONS = {
    "epsilon": choice([1e-8, 0.1]),
    "weight_decay": choice([0.1, 0.0]),
    "weight_decay_mode": choice(["decouple", "l2"]),
    "max_norm": choice([None, 0.75]),
    "initial_accumulator_value": choice([0.0, 0.5]),
}
CLOCKS = {"step_ema": st.integers(1, 3), "step_start": st.integers(0, 4)}
RULE_OPTIONS = {
    "LazyAdam": ADAM_OPTIONS,
    "PartialRowwiseAdam": ADAM_OPTIONS | {"weight_decay": choice([0.1, 0.0])},
    "RowwiseAdagrad": ADAGRAD_OPTIONS,
    "EMAInPlaceRowwiseAdagrad": ADAGRAD_OPTIONS | CLOCKS | {"coef_ema": choice([0.6, 1.0])},
    "EnsembleRowwiseAdagrad": ADAGRAD_OPTIONS
    | CLOCKS
    | {
        "momentum": choice([0.9, 0.5, 0.0]),
        "step_swap": st.integers(1, 4),
        "step_start": st.integers(-1, 3),
    },
}
CLIPPING = choice([{}, {"clipvalue": 0.5}, {"clipnorm": 1.5}, {"global_clipnorm": 2.0}])
SCALING = choice([{}, {"loss_scale_factor": 4.0}])
ACCUMULATION = choice([{}, {"gradient_accumulation_steps": 2}])


def make_variables(values=VALUES):
    return [variable(value, name=name) for name, value in zip(NAMES, values, strict=False)]


def random_gradient(rng, shape):
    kind = rng.choice(["rows", "dense", "none"], p=[0.5, 0.3, 0.2])
    if kind == "none":
        return None
    if kind == "rows" and shape:
        return random_rows(rng, shape)
    gradient = eighths(rng, shape)
    gradient[rng.random(shape[:1]) < 0.4] = 0
    return gradient


def random_calls(seed, count=6):
    rng = np.random.default_rng(seed)
    return [[random_gradient(rng, np.shape(value)) for value in VALUES] for _ in range(count)]


def train(recipe, calls, values=VALUES):
    variables, optimizer = make_variables(values), recipe.for_variables()
    for gradients in calls:
        apply(optimizer, gradients, variables)
    return variables, optimizer


def assert_follows_numpy(recipe, calls, values=VALUES):
    variables, optimizer = train(recipe, calls, values)
    expected = recipe.numpy(values)
    for gradients in calls:
        expected.apply(gradients)
    assert_close(variables, expected.weights)
    if recipe.name == ENSEMBLE.name:
        states = [(optimizer.state_of(variable), variable) for variable in variables]
        assert_close([x["slow"] if x["steps"] else v for x, v in states], expected.slow_copies)


@every_recipe
@settings(max_examples=8, phases=[Phase.generate])
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_any_mix_of_gradients_and_arguments_follows_the_numpy_loop(recipe, data, seed):
    options = data.draw(st.fixed_dictionaries(RULE_OPTIONS[recipe.name]))
    for shared in (CLIPPING, SCALING, ACCUMULATION):
        options |= data.draw(shared)
    assert_follows_numpy(recipe.but(**options), random_calls(seed))


@every_recipe
@pytest.mark.only(path="fused")
def test_both_paths_reach_the_same_weights_and_state(recipe):
    recipe, calls = recipe.but(global_clipnorm=2.0), random_calls(seed=0)
    variables, optimizer = train(recipe, calls)
    with support.reference_path():
        expected_variables, expected_optimizer = train(recipe, calls)
    assert_close(variables, expected_variables)
    assert_close(optimizer.variables, expected_optimizer.variables)


@every_recipe
@pytest.mark.only(path="fused")
def test_rows_may_have_an_awkward_width_or_several_axes(recipe):
    rng = np.random.default_rng(0)
    values = [eighths(rng, (5, 70)), eighths(rng, (3, 3, 7))]
    calls = [[random_rows(rng, value.shape) for value in values] for _ in range(4)]
    assert_follows_numpy(recipe, calls, values)


@pytest.mark.only(path="fused")
def test_a_large_batch_is_right_and_gives_the_same_bits_every_time():
    rng = np.random.default_rng(0)
    values = [eighths(rng, (3000, 64))]
    exact = random_rows(rng, values[0].shape, count=8192)
    assert_follows_numpy(ADAGRAD, [[exact]], values)

    # Sums of these depend on the order in which they are added.
    inexact = exact._replace(values=rng.standard_normal(exact.values.shape, "float32"))
    first, second = (train(ADAGRAD, [[inexact]], values)[0] for _ in range(2))
    assert_same(first, second)


@pytest.mark.parametrize("rule", [ko.RowwiseAdagrad, ko.LazyAdam, ko.PartialRowwiseAdam])
def test_an_id_that_comes_four_times_takes_one_step(rule):
    table = variable(TABLE)
    apply(rule(0.1), [rows([3, 3, 3, 3])], [table])
    expected = TABLE.copy()
    expected[3] -= 0.1
    assert_close([table], [expected])


@pytest.mark.parametrize(
    "name", [n for n in RECIPES if n not in ("ensemble_table", "ema_in_place")]
)
def test_rows_that_are_not_named_keep_their_bits_despite_momentum_and_decay(name):
    (table,), optimizer = train(RECIPES[name], [[rows([1, 2, 3, 4])]], [TABLE])
    before = to_numpy(table)
    for _ in range(3):
        apply(optimizer, [rows([5, 5, 6, 6])], [table])
    changed = np.flatnonzero((to_numpy(table) != before).any(axis=1))
    assert changed.tolist() == [5, 6]


def test_a_zero_row_is_touched_if_it_is_named_but_not_in_a_dense_gradient():
    named, _ = train(ADAGRAD, [[rows([0, 1, 2, 3], 0.0)]], [TABLE])
    dense, _ = train(ADAGRAD, [[np.zeros_like(TABLE)]], [TABLE])
    assert_close(named, [np.vstack([0.99 * TABLE[:4], TABLE[4:]])])
    assert_same(dense, [TABLE])


def test_accumulated_gradients_that_cancel_still_touch_their_rows():
    calls = [[rows([0, 1, 2, 3], g), np.full(ROWS, g), g] for g in (1.0, -1.0)]
    variables, _ = train(ADAGRAD.but(gradient_accumulation_steps=2), calls)
    decayed = [0.99 * value for value in VALUES]
    assert_close(variables, [np.vstack([decayed[0][:4], TABLE[4:]]), *decayed[1:]])


def test_groups_set_the_rate_and_decay_of_each_variable():
    groups = [ko.Group("vector", learning_rate_scale=0.5, weight_decay=0.0)]
    gradients = [rows([1, 2, 2, 7]), TABLE[:, 1]]
    variables, _ = train(ADAGRAD.but(groups=groups), [gradients], VALUES[:2])
    table = ADAGRAD.numpy(VALUES[:1])
    vector = ADAGRAD.but(learning_rate=0.05, weight_decay=0.0).numpy(VALUES[1:2])
    table.apply(gradients[:1])
    vector.apply(gradients[1:])
    assert_close(variables, table.weights + vector.weights)


def test_a_schedule_sets_the_rate_of_each_step():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, decay_steps=1, decay_rate=0.5)
    calls = [[rows([i] * 4)] for i in range(3)]
    variables, _ = train(ADAGRAD.but(learning_rate=schedule, weight_decay=0.0), calls, [TABLE])
    expected = TABLE.copy()
    expected[:3] -= [[0.1], [0.05], [0.025]]
    assert_close(variables, [expected])


def test_a_constraint_comes_last_and_reaches_every_row():
    table = variable(TABLE)
    table.constraint = keras.constraints.NonNeg()
    apply(ko.RowwiseAdagrad(0.5), [rows([0, 1, 2, 3])], [table])
    assert_close([table], [np.maximum(np.vstack([TABLE[:4] - 0.5, TABLE[4:]]), 0)])


def test_lookahead_pulls_back_rows_that_its_last_step_did_not_touch():
    table, optimizer = variable(TABLE), ko.Lookahead(ko.RowwiseAdagrad(0.1), alpha=0.5, k=2)
    apply(optimizer, [rows([0, 0, 1, 1])], [table])
    apply(optimizer, [rows([2, 2, 3, 3])], [table])
    assert_close([table], [np.vstack([TABLE[:4] - 0.05, TABLE[4:]])])


@pytest.mark.parametrize("mode", ["counter", "iteration", "table"])
def test_the_slow_copy_starts_from_weights_that_were_loaded_after_build(mode):
    recipe = ENSEMBLE.but(step_mode=mode)
    table, optimizer = variable(np.zeros_like(TABLE)), recipe.optimizer()
    optimizer.build([table])
    table.assign(TABLE)
    with optimizer.averaged():
        assert_same([table], [TABLE])

    expected = recipe.numpy([TABLE])
    for _ in range(2):
        apply(optimizer, [rows([1, 2, 2, 7])], [table])
        expected.apply([rows([1, 2, 2, 7])])
    trained = snapshot([table])
    with optimizer.averaged():
        assert_close([table], expected.slow_copies)
    assert_same([table], trained)
    optimizer.assign_average()
    assert_close([table], expected.slow_copies)


@pytest.mark.parametrize("mode", ["counter", "iteration", "table"])
def test_swaps_before_step_start_do_not_raise_the_loss(mode):
    def losses(step_start):
        """Of descending |w|^2 from w = 1, where a stale slow copy is always worse."""
        table = variable(np.ones_like(TABLE))
        optimizer = ko.EnsembleRowwiseAdagrad(
            0.1, step_ema=3, step_swap=3, step_start=step_start, step_mode=mode
        )
        history = []
        for _ in range(7):
            apply(optimizer, [to_numpy(table)], [table])
            history.append(np.sum(to_numpy(table) ** 2))
        return np.array(history)

    assert (np.diff(losses(step_start=100)) < 0).all()
    assert (np.diff(losses(step_start=-1)) > 0).any()


def test_the_in_place_average_is_not_one_for_averaged():
    _, optimizer = train(RECIPES["ema_in_place"], [[rows([1, 2, 2, 7])]], [TABLE])
    with pytest.raises(ValueError, match="average"), optimizer.averaged():
        pass


@pytest.mark.parametrize(
    ("name", "floats", "integers"),
    [
        ("lazy_adam", 2 * WIDTH, 0),
        ("adagrad", 1, 0),
        ("ema_in_place", 1, 0),
        ("partial_adam", WIDTH + 1, 0),
        ("ensemble_counter", WIDTH + 1, 1),
        ("ensemble_iteration", WIDTH + 1, 2),
        ("ensemble_table", WIDTH + 1, 0),
    ],
)
@pytest.mark.only(path="fused")
def test_state_per_row(name, floats, integers):
    optimizer = RECIPES[name].for_variables()
    optimizer.build(make_variables([TABLE]))
    per_row = [v for v in optimizer.variables if tuple(v.shape[:1]) == (ROWS,)]
    assert sum(math.prod(v.shape) for v in per_row if v.dtype == "float32") == floats * ROWS
    assert sum(math.prod(v.shape) for v in per_row if "int" in v.dtype) == integers * ROWS


@pytest.mark.once
@pytest.mark.parametrize(
    ("rule", "argument", "value"),
    [
        (ko.LazyAdam, "beta_1", 1.0),
        (ko.LazyAdam, "epsilon", -1e-8),
        (ko.PartialRowwiseAdam, "beta_2", math.nan),
        (ko.PartialRowwiseAdam, "weight_decay", -0.1),
        (ko.RowwiseAdagrad, "learning_rate", -0.1),
        (ko.RowwiseAdagrad, "max_norm", -1.0),
        (ko.RowwiseAdagrad, "initial_accumulator_value", -0.1),
        (ko.EnsembleRowwiseAdagrad, "momentum", 1.5),
        (ko.EnsembleRowwiseAdagrad, "step_ema", 0),
        (ko.EnsembleRowwiseAdagrad, "step_swap", 2.5),
        (ko.EMAInPlaceRowwiseAdagrad, "step_ema", 0),
        (ko.EMAInPlaceRowwiseAdagrad, "coef_ema", 1.5),
    ],
)
def test_an_argument_out_of_range_is_named(rule, argument, value):
    with pytest.raises(ValueError, match=argument):
        rule(**{argument: value})


@pytest.mark.once
@pytest.mark.parametrize(
    ("rule", "argument", "misspelt", "choices"),
    [
        (ko.RowwiseAdagrad, "weight_decay_mode", "decoupled", ["decouple", "l2"]),
        (ko.EnsembleRowwiseAdagrad, "step_mode", "count", ["counter", "iteration", "table"]),
    ],
)
def test_a_misspelt_choice_gets_the_list_of_choices(rule, argument, misspelt, choices):
    with pytest.raises(ValueError, match=argument) as error:
        rule(**{argument: misspelt})
    for word in (misspelt, *choices):
        error.match(rf"\b{word}\b")


@pytest.mark.once
def test_a_split_table_of_odd_width_is_refused_at_build():
    with pytest.raises(ValueError, match=r"odd|even") as error:
        ko.EMAInPlaceRowwiseAdagrad(tables="users").build([variable(TABLE[:, :3], name="users")])
    error.match("users")


@pytest.mark.once
def test_a_pattern_that_finds_no_table_is_refused_at_build():
    with pytest.raises(ValueError, match="films"):
        ko.EMAInPlaceRowwiseAdagrad(tables="films").build([variable(TABLE, name="users")])


@pytest.mark.once
@pytest.mark.parametrize("layer_class", [keras.layers.Embedding, ko.layers.SparseEmbedding])
def test_a_model_with_no_split_table_is_told_which_layer_to_use(layer_class):
    layer = layer_class(ROWS, WIDTH)
    layer.build((None,))
    with pytest.raises(ValueError, match="FastSlowEmbedding"):
        ko.EMAInPlaceRowwiseAdagrad().build(layer.trainable_variables)


@pytest.mark.once
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_the_rules_named_after_torchs_give_its_numbers_on_sparse_gradients(name):
    import torch

    table, theirs = variable(TABLE), torch.nn.Parameter(torch.tensor(TABLE))
    ours, original = getattr(ko, f"Sparse{name}")(0.1), getattr(torch.optim, name)([theirs], 0.1)
    random = np.random.default_rng(0)
    for gradient in (random_rows(random) for _ in range(5)):
        apply(ours, [gradient], [table])
        theirs.grad = torch.sparse_coo_tensor(gradient.indices[None], gradient.values, TABLE.shape)
        original.step()
    assert_close([table], [theirs])


def test_sparse_ftrl_gives_keras_ftrls_numbers_on_the_rows_that_it_touches():
    strengths = {"l1_regularization_strength": 0.3, "l2_shrinkage_regularization_strength": 0.1}
    arguments = {"beta": 0.5, "l2_regularization_strength": 0.2, "weight_decay": 0.1, **strengths}
    table, touched = variable(TABLE), variable(TABLE[:3])
    ours, original = ko.SparseFtrl(0.1, **arguments), keras.optimizers.Ftrl(0.1, **arguments)
    for values in np.random.default_rng(0).normal(size=(5, 3, WIDTH)):
        apply(ours, [Rows(np.arange(3), values)], [table])
        original.apply([tensor(values)], [touched])
    assert_close([table], [np.vstack([to_numpy(touched), TABLE[3:]])])
