"""Tables under `fit` and in custom loops: the right numbers, from gradients that stay sparse."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_opt as ko
from examples import recommender
from tests.models import training_weights
from tests.support import BACKEND, assert_close, assert_same, to_numpy
from tests.tables.bags import (
    BIAS,
    IDS,
    KERNEL,
    START,
    batches,
    dense_warnings,
    eager_gradients,
    fit,
    numpy_fit,
    numpy_gradients,
    regression,
    regression_for,
    sparse_embedding,
    summed,
)
from tests.tables.recipes import ADAGRAD, RECIPES, ROWS, TABLE, WIDTH, every_recipe

# Plain Adagrad ignores the size of a gradient, and would hide one that is scaled wrongly.
SENSITIVE = ADAGRAD.but(initial_accumulator_value=1.0)
BAD_IDS = IDS.copy()
BAD_IDS[0, 0], BAD_IDS[2, 1] = 37, -1


def weighted_mse(predicted, targets, sample_weights):
    return ops.mean(
        ops.multiply(sample_weights, ops.square(ops.subtract(predicted, targets))[:, 0])
    )


@every_recipe
def test_fit_keeps_the_gradient_sparse(recipe):
    model, start = regression_for(recipe)
    with dense_warnings(0):
        fit(model, recipe.optimizer())
    assert_close(training_weights(model.optimizer, model.weights), numpy_fit(recipe.numpy(start)))


@pytest.mark.parametrize(
    "options",
    [{"global_clipnorm": 0.5, "loss_scale_factor": 8.0}, {"gradient_accumulation_steps": 3}],
    ids=["clipped_and_scaled", "accumulated"],
)
def test_the_rules_own_arguments_act_on_the_rows(options):
    recipe, model = SENSITIVE.but(**options), regression(sparse_embedding())
    with dense_warnings(0):
        fit(model, recipe.optimizer())
    assert_close(model.weights, numpy_fit(recipe.but(loss_scale_factor=1.0).numpy(START)))


@pytest.mark.only("tensorflow", "jax", path="fused")
def test_several_steps_per_execution_keep_the_gradient_sparse():
    model = regression(sparse_embedding())
    with dense_warnings(0):
        fit(model, SENSITIVE.optimizer(), steps_per_execution=3)
    assert_close(model.weights, numpy_fit(SENSITIVE.numpy(START)))


def test_padding_touches_no_row_under_fit():
    def mean_of_real_ids(table, ids):
        return np.array([table[bag[bag > 0]].sum(0) / max(1, np.sum(bag > 0)) for bag in ids])

    ids = IDS.copy()
    ids[2], ids[5, 1:] = 0, 0
    model = regression(sparse_embedding(combiner="mean", mask_zero=True))
    with dense_warnings(0):
        fit(model, SENSITIVE.optimizer(), ids)
    rule = SENSITIVE.numpy(START)
    expected = numpy_fit(rule, ids, lambda ids: np.setdiff1d(ids, 0), features=mean_of_real_ids)
    assert_close(model.weights, expected)
    assert_same([to_numpy(model.weights[0])[0]], [TABLE[0]])


def test_a_table_that_is_looked_up_twice_gets_both_gradients_and_stays_sparse():
    layer = sparse_embedding()
    model = regression(lambda ids: layer(ids) * layer(ids[:, :1]))
    with dense_warnings(0):
        fit(model, SENSITIVE.optimizer())
    expected = numpy_fit(
        SENSITIVE.numpy(START), features=lambda table, ids: summed(table, ids) * table[ids[:, 0]]
    )
    assert_close(model.weights, expected)


class TiedReadout(keras.Layer):
    """Looks ids up, scores the result against every row, and keeps the last few scores."""

    def __init__(self):
        super().__init__()
        self.lookup = sparse_embedding()

    def build(self, input_shape):
        self.lookup.build(input_shape)

    def call(self, ids):
        return ops.matmul(self.lookup(ids), ops.transpose(self.lookup.embeddings))[:, -WIDTH:]


def test_a_tied_table_gets_its_whole_gradient_and_one_warning():
    model = regression(TiedReadout())
    with dense_warnings(1):
        fit(model, SENSITIVE.optimizer())
    expected = numpy_fit(
        SENSITIVE.numpy(START),
        touched=None,
        features=lambda table, ids: summed(table, ids) @ table[-WIDTH:].T,
    )
    assert_close(model.weights, expected)


def test_a_regularized_table_gets_its_whole_gradient_and_one_warning():
    model = regression(sparse_embedding(embeddings_regularizer=keras.regularizers.L2(0.05)))
    with dense_warnings(1):
        fit(model, SENSITIVE.optimizer())
    expected = numpy_fit(
        SENSITIVE.numpy(START), touched=None, penalty=lambda table: 0.05 * np.sum(table**2)
    )
    assert_close(model.weights, expected)


@pytest.mark.only(path="fused")
def test_a_frozen_table_stays_as_it_is_while_the_head_trains():
    model = regression(sparse_embedding(trainable=False))
    fit(model, SENSITIVE.optimizer())
    expected = SENSITIVE.numpy([KERNEL, BIAS])
    for batch in batches():
        expected.apply(numpy_gradients([TABLE, *expected.weights], batch)[1:])
    assert_same(model.weights[:1], [TABLE])
    assert_close(model.weights[1:], expected.weights)


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_16_bit_training_under_a_loss_scaler_stays_sparse(policy):
    keras.config.set_dtype_policy(policy)
    recipe, model = SENSITIVE.but(weight_decay=1.0), regression(sparse_embedding())
    with dense_warnings(0):
        fit(model, ko.FP16Optimizer(recipe.optimizer()))
    assert int(model.optimizer.skipped_steps) == 0
    # The weights are under 1, and each of the three steps may be off by one rounding.
    gap = 2.0**-11 if policy == "mixed_float16" else 2.0**-8
    assert_close(model.weights, numpy_fit(recipe.numpy(START)), rtol=0, atol=3 * gap)


@pytest.mark.only(path="fused")
def test_a_stock_optimizer_trains_our_layers_as_it_trains_a_stock_embedding():
    def trained(layer, start):
        pool = keras.layers.GlobalAveragePooling1D()
        model = regression(lambda ids: pool(layer(ids)), [start, KERNEL, BIAS])
        with dense_warnings(0):
            fit(model, keras.optimizers.Adam(0.1))
        return model.get_weights()

    stock = trained(keras.layers.Embedding(ROWS, WIDTH), TABLE)
    assert_close(trained(ko.layers.SparseEmbedding(ROWS, WIDTH), TABLE), stock)
    split = trained(ko.layers.FastSlowEmbedding(ROWS, WIDTH), np.hstack([TABLE, TABLE]))
    assert_close(split, [np.hstack([stock[0], TABLE]), *stock[1:]])


def test_an_eager_custom_loop_keeps_the_gradient_sparse():
    model, optimizer = regression(sparse_embedding()), SENSITIVE.optimizer()
    variables = model.trainable_variables

    def step(ids, *labels):
        gradients = eager_gradients(lambda: weighted_mse(model(ids), *labels), variables)
        optimizer.apply(gradients, variables)

    with dense_warnings(0):
        for batch in batches():
            step(*batch)
    assert_close(model.weights, numpy_fit(SENSITIVE.numpy(START)))


@pytest.mark.only("tensorflow")
def test_a_custom_loop_in_a_graph_keeps_the_gradient_sparse():
    import tensorflow as tf

    model, optimizer = regression(sparse_embedding()), SENSITIVE.optimizer()
    variables = model.trainable_variables

    @tf.function(input_signature=[tf.TensorSpec((None, 3), "int32"), *[tf.TensorSpec(None)] * 2])
    def step(ids, targets, sample_weights):
        labels = (tf.reshape(targets, (-1, 1)), sample_weights)
        gradients = eager_gradients(lambda: weighted_mse(model(ids), *labels), variables)
        assert isinstance(gradients[0], tf.IndexedSlices)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    for batch in batches():
        step(*batch)
    assert_close(model.weights, numpy_fit(SENSITIVE.numpy(START)))


def jitted_step(model, optimizer):
    """A JAX training step that donates its weights and state, and the first values of both."""
    import jax

    optimizer.build(model.trainable_variables)

    def loss(weights, ids, *labels):
        return weighted_mse(model.stateless_call(weights, [], ids)[0], *labels)

    def step(carried, batch):
        weights, state = carried
        return optimizer.stateless_apply(state, jax.grad(loss)(weights, *batch), weights)

    groups = (model.trainable_variables, optimizer.variables)
    return jax.jit(step, donate_argnums=0), tuple([v.value for v in group] for group in groups)


@pytest.mark.only("jax")
def test_a_jitted_custom_loop_keeps_the_gradient_sparse():
    step, carried = jitted_step(regression(sparse_embedding()), SENSITIVE.optimizer())
    with dense_warnings(0):
        for batch in batches():
            carried = step(carried, batch)
    assert_close(carried[0], numpy_fit(SENSITIVE.numpy(START)))


def scaled_and_clipped_pair():
    return ko.FP16Optimizer(
        ko.SparseDense(ko.RowwiseAdagrad(), ko.FusedAdam(), global_clipnorm=1.0)
    )


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    "make_optimizer",
    [ko.LazyAdam, RECIPES["ensemble_counter"].optimizer, scaled_and_clipped_pair],
    ids=["lazy_adam", "ensemble", "scaled_and_clipped_pair"],
)
def test_a_compiled_step_needs_no_memory_of_the_tables_size(make_optimizer):
    table = np.ones((50_000, WIDTH), "float32")
    layer = ko.layers.SparseEmbedding(*table.shape, embeddings_initializer="ones", combiner="sum")
    step, carried = jitted_step(regression(layer, [table, KERNEL, BIAS]), make_optimizer())
    memory = step.lower(carried, next(batches())).compile().memory_analysis()
    assert memory.temp_size_in_bytes < table.nbytes / 20
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < table.nbytes / 20


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("name", ["adagrad", "ensemble_iteration", "ema_in_place"])
def test_xla_keeps_the_gradient_sparse(name):
    recipe = RECIPES[name].but(global_clipnorm=0.5)
    model, start = regression_for(recipe)
    with dense_warnings(0):
        fit(model, optimizer := recipe.optimizer(), jit_compile=True)
    assert_close(training_weights(optimizer, model.weights), numpy_fit(recipe.numpy(start)))


@pytest.mark.only("torch", path="fused")
@pytest.mark.slow
def test_torch_compile_keeps_the_gradients_of_two_lookups_sparse():
    layer = sparse_embedding()
    model = regression(lambda ids: layer(ids) + layer(ids))
    with dense_warnings(0):
        fit(model, SENSITIVE.optimizer(), jit_compile=True)
    expected = numpy_fit(SENSITIVE.numpy(START), features=lambda *args: 2 * summed(*args))
    assert_close(model.weights, expected)


@pytest.mark.only("tensorflow", "torch")
def test_fit_stops_at_an_id_out_of_range_before_it_changes_a_weight():
    error = ValueError
    if BACKEND == "tensorflow":
        from tensorflow.errors import InvalidArgumentError as error

    model = regression(sparse_embedding())
    with pytest.raises(error, match=rf"\b{ROWS} rows"):
        fit(model, SENSITIVE.optimizer(), BAD_IDS)
    assert_same(model.weights, START)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("jax", marks=pytest.mark.only("jax")),
        pytest.param("xla", marks=pytest.mark.only("tensorflow")),
    ],
)
def test_a_compiled_fit_drops_ids_out_of_range_and_then_raises(backend):
    def real(ids):
        return ids[(ids >= 0) & (ids < ROWS)]

    model = regression(sparse_embedding())
    with pytest.raises(ValueError, match=rf"\b{ROWS} rows"):
        fit(model, SENSITIVE.optimizer(), BAD_IDS, jit_compile=True)
    expected = numpy_fit(
        SENSITIVE.numpy(START),
        BAD_IDS,
        touched=lambda ids: np.unique(real(ids)),
        features=lambda table, ids: np.array([table[real(bag)].sum(axis=0) for bag in ids]),
    )
    assert_close(model.weights, expected)


def test_the_recommender_predicts_held_out_ratings():
    with dense_warnings(0):
        assert recommender.train() < 0.90
