"""What the two lookup layers compute, and which rows their gradients touch."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import ops

import keras_opt as ko
from tests.support import BACKEND, assert_close, assert_same, tensor, to_numpy
from tests.tables.bags import dense_warnings, eager_gradients
from tests.tables.numpy_rules import Rows
from tests.tables.recipes import ADAGRAD, ROWS, TABLE, WIDTH, apply, integers

# The layers do not depend on the path, and other files cover the rules on both.
pytestmark = pytest.mark.only(path="fused")

BAGS = np.array([[3, 7, 0], [0, 0, 0], [5, 5, 1], [9, 0, 2]], "int32")
ID_WEIGHTS = np.array([[1, 2, 4], [1, 1, 1], [0.5, 0.25, 3], [0, 0, 0]], "float32")
SLOW = TABLE[::-1]
SPLIT_TABLE = np.hstack([TABLE, SLOW])

both_layers = pytest.mark.parametrize(
    "layer_class", [ko.layers.SparseEmbedding, ko.layers.FastSlowEmbedding]
)
every_combiner = pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])


def make_layer(layer_class=ko.layers.SparseEmbedding, **options):
    layer = layer_class(ROWS, WIDTH, **options)
    layer.build(BAGS.shape)
    layer.set_weights([SPLIT_TABLE if layer_class is ko.layers.FastSlowEmbedding else TABLE])
    return layer


def shares(weights, combiner):
    """The factor of each id's row in its bag's result."""
    divisors = {
        "sum": np.ones(len(weights)),
        "mean": weights.sum(axis=1),
        "sqrtn": np.sqrt((weights**2).sum(axis=1)),
    }[combiner]
    return np.array([w / d if d else 0 * w for w, d in zip(weights, divisors, strict=True)])


def pooled(weights, combiner, table=TABLE):
    return (shares(weights, combiner)[..., None] * table[BAGS]).sum(axis=1)


def take_a_step(layer, output):
    """Descend the sum of `output()` with decay, which marks every row that counts as touched."""
    variables = layer.trainable_variables
    recipe = ADAGRAD.but(initial_accumulator_value=1.0)
    expected = recipe.numpy([to_numpy(layer.embeddings)])
    with dense_warnings(0):
        recipe.optimizer().apply(eager_gradients(lambda: ops.sum(output()), variables), variables)
    return expected


@both_layers
@pytest.mark.parametrize("ids", [BAGS, BAGS[:, 0], BAGS.astype("int64"), BAGS.astype("float32")])
def test_with_no_combiner_each_id_gives_its_row(layer_class, ids):
    assert_same([make_layer(layer_class)(ids)], [TABLE[ids.astype(int)]])


@every_combiner
@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("weights", [None, ID_WEIGHTS], ids=["plain", "weighted"])
def test_a_combiner_pools_each_bag(combiner, mask_zero, weights):
    counted = np.ones(BAGS.shape) if weights is None else weights
    counted = counted * (BAGS != 0) if mask_zero else counted
    output = make_layer(combiner=combiner, mask_zero=mask_zero)(BAGS, weights=weights)
    assert_close([output], [pooled(counted, combiner)])


def test_padding_is_left_out_of_the_mean_and_a_bag_of_padding_gives_zeros():
    output = to_numpy(make_layer(combiner="mean", mask_zero=True)(BAGS))
    assert_close([output[0]], [(TABLE[3] + TABLE[7]) / 2])
    assert_same([output[1]], [np.zeros(WIDTH)])


def test_only_the_last_axis_is_pooled():
    ids = BAGS.reshape(2, 2, 3)
    assert_close([make_layer(combiner="sum")(ids)], [TABLE[ids].sum(axis=2)])


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)], ids=["no_bags", "no_ids"])
def test_an_empty_batch_or_bag_gives_zeros_and_changes_no_row(shape):
    layer, ids = make_layer(combiner="mean"), np.zeros(shape, "int32")
    assert_same([layer(ids)], [np.zeros((shape[0], WIDTH))])
    take_a_step(layer, lambda: layer(ids))
    assert_same([layer.embeddings], [TABLE])


@every_combiner
def test_the_gradient_follows_the_weights_and_spares_the_padding_row(combiner):
    layer = make_layer(combiner=combiner, mask_zero=True)
    expected = take_a_step(layer, lambda: layer(BAGS, weights=ID_WEIGHTS))
    real = BAGS != 0
    factors = shares(ID_WEIGHTS * real, combiner)[real]
    expected.apply([Rows(BAGS[real], np.outer(factors, np.ones(WIDTH)))])
    assert_close([layer.embeddings], expected.weights)
    assert_same([to_numpy(layer.embeddings)[0]], [TABLE[0]])


@every_combiner
def test_id_weights_can_be_learned_and_an_empty_bag_gives_them_no_nan(combiner):
    layer = make_layer(combiner=combiner, mask_zero=True)
    start = ID_WEIGHTS + 1
    weights = keras.Variable(start)
    (gradient,) = eager_gradients(lambda: ops.sum(layer(BAGS, weights=weights.value)), [weights])

    def slope(direction, h=1e-6):
        up, down = (pooled((start + d * direction) * (BAGS != 0), combiner) for d in (h, -h))
        return (up - down).sum() / (2 * h)

    directions = np.eye(BAGS.size).reshape(-1, *BAGS.shape)
    assert_close([gradient], [np.reshape([slope(d) for d in directions], BAGS.shape)])


def test_unpooled_padding_is_masked_for_later_layers_and_touches_no_row():
    layer, pool = make_layer(mask_zero=True), keras.layers.GlobalAveragePooling1D()
    ids = np.where(BAGS.any(axis=1, keepdims=True), BAGS, 4)  # Keras's pooling needs one real id.
    real = ids != 0
    assert_same([layer.compute_mask(integers(ids))], [real])

    expected = take_a_step(layer, lambda: pool(layer(ids)))
    expected.apply([Rows(ids[real], np.outer(shares(real, "mean")[real], np.ones(WIDTH)))])
    assert_close([layer.embeddings], expected.weights)


@both_layers
@pytest.mark.parametrize(("combiner", "shape"), [(None, (None, 3, WIDTH)), ("sum", (None, WIDTH))])
def test_the_symbolic_output_has_the_shape_and_mask_of_the_real_one(layer_class, combiner, shape):
    layer = layer_class(ROWS, WIDTH, combiner=combiner, mask_zero=True)
    ids = keras.Input((3,), dtype="int32")
    assert layer(ids).shape == shape
    mask = layer.compute_mask(ids)
    assert (mask is None) if combiner else (mask.shape == (None, 3))


def test_mixed_precision_keeps_the_table_in_float32_and_casts_the_rows():
    layer = make_layer(dtype="mixed_float16")
    output = layer(BAGS)
    assert layer.embeddings.dtype == "float32"
    assert keras.backend.standardize_dtype(output.dtype) == "float16"
    assert_same([output], [TABLE[BAGS].astype("float16")])


def test_a_table_can_be_given_to_the_constructor():
    assert_same([ko.layers.SparseEmbedding(ROWS, WIDTH, weights=TABLE)(BAGS)], [TABLE[BAGS]])


def test_the_slow_half_starts_as_a_copy_of_the_fast_one():
    layer = ko.layers.FastSlowEmbedding(ROWS, WIDTH)
    layer.build(BAGS.shape)
    fast, slow = np.hsplit(to_numpy(layer.embeddings), 2)
    assert fast.shape == (ROWS, WIDTH)
    assert fast.std() > 0
    assert_same([slow], [fast])


def test_a_split_table_can_be_given_whole_or_as_one_half():
    whole, half = (
        ko.layers.FastSlowEmbedding(ROWS, WIDTH, weights=w) for w in (SPLIT_TABLE, TABLE)
    )
    assert_same([whole.embeddings, half.embeddings], [SPLIT_TABLE, np.hstack([TABLE, TABLE])])


def test_a_regularizer_and_a_constraint_see_the_fast_half_alone():
    layer = make_layer(
        ko.layers.FastSlowEmbedding,
        embeddings_regularizer=keras.regularizers.L2(0.5),
        embeddings_constraint=keras.constraints.NonNeg(),
    )
    assert_close(layer.losses, [0.5 * np.sum(TABLE**2)])
    apply(ko.RowwiseAdagrad(), [Rows(BAGS[0], np.zeros((3, 2 * WIDTH)))], [layer.embeddings])
    assert_close([layer.embeddings], [np.hstack([np.maximum(TABLE, 0), SLOW])])


def test_a_slow_lookup_pools_the_slow_half():
    layer = make_layer(ko.layers.FastSlowEmbedding, combiner="mean", mask_zero=True)
    assert_close([layer(BAGS, slow=True)], [pooled(BAGS != 0, "mean", SLOW)])


def test_a_slow_lookup_has_no_gradient_and_touches_no_row():
    layer = make_layer(ko.layers.FastSlowEmbedding)
    fast_ids, slow_ids = BAGS % 4, BAGS % 4 + 4
    expected = take_a_step(layer, lambda: layer(fast_ids) * layer(slow_ids, slow=True))
    into_fast = SLOW[slow_ids.ravel()]
    expected.apply([Rows(fast_ids.ravel(), np.hstack([into_fast, 0 * into_fast]))])
    assert_close([layer.embeddings], expected.weights)
    assert_same([to_numpy(layer.embeddings)[4:]], [SPLIT_TABLE[4:]])


@pytest.mark.parametrize("bad_id", [ROWS, -1, 37])
@pytest.mark.parametrize(
    ("layer_class", "call_options"),
    [(ko.layers.SparseEmbedding, {}), (ko.layers.FastSlowEmbedding, {"slow": True})],
)
def test_an_id_out_of_range_is_refused_with_the_tables_size(layer_class, call_options, bad_id):
    layer = make_layer(layer_class, combiner="sum", mask_zero=True)
    with pytest.raises(ValueError, match=rf"\b{ROWS} rows"):
        layer(np.where(BAGS == 7, bad_id, BAGS), **call_options)


@pytest.mark.only("tensorflow", "torch")
def test_a_wide_id_does_not_wrap_round_to_a_real_row():
    with pytest.raises(ValueError, match=rf"\b{ROWS} rows"):
        make_layer()(integers([2**32 + 3], "int64"))


def test_id_weights_of_another_shape_are_refused_with_both_shapes():
    with pytest.raises(ValueError, match=r"(?s)weights.*\(4, 1\)") as error:
        make_layer(combiner="sum")(BAGS, weights=tensor(np.ones((4, 1))))
    error.match(r"\(4, 3\)")


@pytest.mark.once
@both_layers
def test_a_misspelt_combiner_gets_the_list_of_choices(layer_class):
    with pytest.raises(ValueError, match="combiner") as error:
        layer_class(ROWS, WIDTH, combiner="avg")
    for word in ("avg", "sum", "mean", "sqrtn"):
        error.match(word)


@both_layers
@every_combiner
def test_each_id_of_a_vector_is_a_bag_of_its_own(layer_class, combiner):
    layer = make_layer(layer_class, combiner=combiner)
    assert layer(keras.Input((), dtype="int32")).shape == (None, WIDTH)
    assert_close([layer(BAGS[:, 0])], [TABLE[BAGS[:, 0]]])


def sparse_forms():
    yield keras.Input((3,), dtype="int32", sparse=True) if BACKEND != "torch" else None
    if BACKEND == "tensorflow":
        import tensorflow as tf

        yield from (tf.sparse.from_dense(BAGS), tf.ragged.constant([[1, 2], [3]]))
    elif BACKEND == "jax":
        from jax.experimental import sparse

        yield sparse.BCOO.fromdense(BAGS)
    else:
        yield integers(BAGS).to_sparse()


@both_layers
def test_sparse_and_ragged_ids_are_refused_with_the_way_out(layer_class):
    for ids in (form for form in sparse_forms() if form is not None):
        with pytest.raises(ValueError, match=r"dense tensor.*mask_zero"):
            make_layer(layer_class, combiner="sum")(ids)


@both_layers
def test_the_arguments_of_keras_embedding_count_by_position_too(layer_class):
    arguments = ROWS, WIDTH, "ones", keras.regularizers.L1(1.0), keras.constraints.NonNeg(), True
    layer, stock = layer_class(*arguments), keras.layers.Embedding(*arguments)
    assert_same([layer(BAGS + 0)[2], *layer.losses], [stock(BAGS)[2], *stock.losses])
    assert layer.mask_zero
    assert to_numpy(layer.embeddings.constraint(-layer.embeddings.value))[:, :WIDTH].min() == 0


def test_lora_trains_as_in_keras_embedding():
    classes = ko.layers.SparseEmbedding, keras.layers.Embedding
    layers = [cls(ROWS, WIDTH, lora_rank=2, lora_alpha=6) for cls in classes]
    for layer in layers:
        layer.build()
        layer.non_trainable_weights[0].assign(TABLE)
        for adapter in layer.trainable_variables:
            adapter.assign(np.full(adapter.shape, 0.5, "float32"))
    assert_close(*([layer(BAGS)] for layer in layers))
    assert not np.allclose(to_numpy(layers[0](BAGS)), TABLE[BAGS])


@pytest.mark.parametrize("options", [{"lora_rank": 2}, {"dtype": "int8_from_float32"}], ids=str)
def test_a_split_table_refuses_what_would_stop_its_training(options):
    with pytest.raises(ValueError, match="FastSlowEmbedding"):
        ko.layers.FastSlowEmbedding(ROWS, WIDTH, **options)


@pytest.mark.only("torch")
def test_a_tables_gradient_shares_no_memory_with_another():
    import torch

    layer, offsets = make_layer(), torch.nn.Parameter(torch.zeros(3, WIDTH))
    for _ in range(3):
        ((layer(BAGS[:1]) + offsets[None]) * torch.ones(1, 3, WIDTH)).sum().backward()
    assert_same([layer.embeddings.value.grad.to_dense()[BAGS[0]]], [np.full((3, WIDTH), 3)])


@pytest.mark.only("jax", path="fused")
def test_a_step_from_the_compilation_cache_still_reports_a_bad_id(tmp_path):
    script = """if True:
        import keras, numpy as np, keras_opt as ko
        table = ko.layers.SparseEmbedding(5, 1)
        model = keras.Sequential([keras.Input((1,), dtype="int32"), table])
        model.compile(ko.RowwiseAdagrad(), "mse")
        model.train_on_batch(np.array([[7]]), np.ones((1, 1, 1)))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_LOG_COMPILES": "1",
    }
    for is_cached in (False, True):
        command = [sys.executable, "-c", script]
        log = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True
        ).stderr
        assert ("cache hit for 'jit_train_step'" in log) == is_cached
        assert "Id 7 is out of range" in log
