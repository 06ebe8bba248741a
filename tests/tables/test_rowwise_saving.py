"""A model with tables goes on from a file exactly as if it had never stopped."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import assert_same
from tests.tables.bags import (
    IDS,
    dense_warnings,
    fit,
    regression,
    regression_for,
    sparse_embedding,
)
from tests.tables.recipes import (
    ADAGRAD,
    RECIPES,
    ROWS,
    WIDTH,
    apply,
    eighths,
    every_recipe,
    random_rows,
)


def take_steps(model, seed, count=3):
    rng = np.random.default_rng(seed)
    table, *others = variables = model.trainable_variables
    for _ in range(count):
        gradients = [random_rows(rng, table.shape), *(eighths(rng, v.shape) for v in others)]
        apply(model.optimizer, gradients, variables)


def save_and_load(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def assert_same_run(resumed, unbroken):
    assert_same(resumed.weights, unbroken.weights)
    assert_same(resumed.optimizer.variables, unbroken.optimizer.variables)


def assert_resumes(model, optimizer, folder):
    model.compile(optimizer=optimizer, loss="mse")
    take_steps(model, seed=0)
    loaded = save_and_load(model, folder)
    assert type(loaded.optimizer) is type(optimizer)
    for run in (model, loaded):
        take_steps(run, seed=1)
    assert_same_run(loaded, model)


@every_recipe
@pytest.mark.only(path="fused")
def test_every_rule_resumes(recipe, tmp_path):
    assert_resumes(regression_for(recipe)[0], recipe.optimizer(), tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_stochastic_rounding_resumes_bit_for_bit(dtype, tmp_path):
    assert_resumes(regression(sparse_embedding(dtype=dtype)), ADAGRAD.optimizer(), tmp_path)


def test_a_run_resumes_in_the_middle_of_an_accumulation(tmp_path):
    optimizer = ADAGRAD.but(gradient_accumulation_steps=2).optimizer()
    assert_resumes(regression(sparse_embedding()), optimizer, tmp_path)


@pytest.mark.only(path="fused")
def test_a_table_that_a_pattern_splits_is_still_split_after_loading(tmp_path):
    optimizer = RECIPES["ema_in_place"].but(tables="films").optimizer()
    assert_resumes(regression(sparse_embedding(name="films")), optimizer, tmp_path)


@pytest.mark.only(path="fused")
def test_a_weights_file_restores_the_state_of_both_halves(tmp_path):
    models = unbroken, resumed = [regression(sparse_embedding()) for _ in range(2)]
    for model in models:
        pair = ko.SparseDense(RECIPES["ensemble_iteration"].optimizer(), keras.optimizers.Adam())
        model.compile(optimizer=pair, loss="mse")
        pair.build(model.trainable_variables)
    take_steps(unbroken, seed=0)
    unbroken.save_weights(tmp_path / "model.weights.h5")
    resumed.load_weights(tmp_path / "model.weights.h5")
    for model in models:
        take_steps(model, seed=1)
    assert_same_run(resumed, unbroken)


@pytest.mark.only(path="fused")
def test_a_loaded_pair_keeps_its_state_its_ratio_of_rates_and_its_sparse_gradients(tmp_path):
    model = regression(sparse_embedding())
    pair = ko.SparseDense(ADAGRAD.optimizer(), ko.FusedAdam(0.025), global_clipnorm=0.5)
    fit(model, ko.FP16Optimizer(pair))
    model.optimizer.learning_rate = 0.0
    loaded = save_and_load(model, tmp_path)
    with dense_warnings(0):
        for run in (model, loaded):
            run.optimizer.learning_rate = 0.0125
            fit(run, run.optimizer)
    assert float(loaded.optimizer.inner_optimizer.sparse.learning_rate) == pytest.approx(0.05)
    assert_same_run(loaded, model)


@pytest.mark.only(path="fused")
def test_both_layers_load_with_their_arguments_and_both_halves(tmp_path):
    options = {"combiner": "sqrtn", "mask_zero": True}
    plain = ko.layers.SparseEmbedding(ROWS, WIDTH, **options)
    split = ko.layers.FastSlowEmbedding(ROWS, WIDTH, **options)
    ids, weights = keras.Input((3,), dtype="int32"), keras.Input((3,))
    outputs = [plain(ids, weights=weights), split(ids), split(ids, slow=True)]
    model = keras.Model([ids, weights], outputs)
    rng = np.random.default_rng(0)
    split.set_weights([eighths(rng, (ROWS, 2 * WIDTH))])

    loaded = save_and_load(model, tmp_path)
    inputs = [IDS[:4] % 4, eighths(rng, (4, 3))]
    assert_same(loaded.weights, model.weights)
    assert_same(loaded(inputs), model(inputs))
