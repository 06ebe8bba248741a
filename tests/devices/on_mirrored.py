"""tf.distribute.MirroredStrategy on two logical CPUs."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt as ko
from tests.devices import training
from tests.devices.training import PATHS, each_case, on_one_device, stays_sparse
from tests.support import assert_close, assert_same, snapshot

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

pytestmark = stays_sparse


class Mirrored(training.OneDevice):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def scope(self):
        return self.strategy.scope()

    def copies(self, variable):
        first, second = self.strategy.experimental_local_results(variable.value)
        return [first.numpy(), second.numpy()]


@each_case
def test_fit_equals_one_device(nesting, path, tmp_path):
    expected = on_one_device(nesting)
    with PATHS[path]():
        training.check_all(Mirrored(), nesting, expected, tmp_path)


@training.every_kind_of_rule
def test_every_kind_of_rule_equals_one_device(entry):
    alone = training.trained_with(training.OneDevice(), entry)
    training.check_rule(Mirrored(), entry, alone)


def test_the_manuals_example_trains(monkeypatch):
    # A second strategy in one process would reuse the first one's collective keys.
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda: Mirrored.strategy)
    model = training.run_from_the_manual("strategy.scope()", tf=tf)["model"]
    assert model.optimizer.iterations.numpy() == 1


def new_table(dtype="float32"):
    table = ko.layers.SparseEmbedding(16, 4, combiner="sum", dtype=dtype)
    table.build()
    table.embeddings.assign(np.arange(64, dtype="float32").reshape(16, 4) / 64)
    return table


def step(table, optimizer, ids):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_sum(tf.cast(table(ids), "float32") ** 2))
    optimizer.apply(tape.gradient(loss, table.weights), table.weights)


def mirrored_step(table, optimizer, shares):
    strategy = Mirrored.strategy
    ids = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(shares[context.replica_id_in_sync_group])
    )
    strategy.run(lambda own: step(table, optimizer, own), (ids,))


IDS = np.array([[7, 1], [2, 7], [7, 9]], "int32")
OWN_LOOPS = {
    "uneven shares": (lambda: ko.RowwiseAdagrad(0.1, clipnorm=1.0), "float32", 2),
    "an empty share": (lambda: ko.LazyAdam(0.1), "float32", 3),
    "stochastic rounding": (lambda: ko.RowwiseAdagrad(0.1), "bfloat16", 2),
    "stock, clipping by norm": (
        lambda: ko.Lookahead(keras.optimizers.SGD(0.1, global_clipnorm=1.0), k=2),
        "float32",
        2,
    ),
    "stock, with masters": (
        lambda: ko.FP16Optimizer(keras.optimizers.SGD(0.125), init_scale=2.0),
        "float16",
        2,
    ),
}


@pytest.mark.parametrize("case", OWN_LOOPS)
def test_an_own_loop_equals_one_device(case):
    new_optimizer, dtype, cut = OWN_LOOPS[case]
    alone, its_optimizer = new_table(dtype), new_optimizer()
    with Mirrored().scope():
        table, optimizer = new_table(dtype), new_optimizer()
    traced = tf.function(lambda: mirrored_step(table, optimizer, np.split(IDS, [cut])))
    for _ in range(2):
        step(alone, its_optimizer, IDS)
        traced()
    first, second = Mirrored().replicas([*table.weights, *optimizer.variables])
    assert_same(second, first)
    assert_close(first, [*alone.weights, *its_optimizer.variables])


@pytest.mark.parametrize("wrap", [lambda stock: stock, ko.Lookahead], ids=["bare", "wrapped"])
def test_a_stock_optimizer_cannot_accumulate_with_or_without_us(wrap):
    with Mirrored().scope():
        table = new_table()
        optimizer = wrap(keras.optimizers.SGD(gradient_accumulation_steps=2))
        optimizer.build(table.weights)
    with pytest.raises(RuntimeError, match="merge_call"):
        tf.function(lambda: mirrored_step(table, optimizer, np.split(IDS, [2])))()


def test_an_optimizer_from_outside_the_scope_is_refused():
    with Mirrored().scope():
        table = new_table()
    optimizer, before = ko.RowwiseAdagrad(), snapshot(table.weights)
    with pytest.raises(ValueError, match="no copy on each replica"):
        mirrored_step(table, optimizer, np.split(IDS, [2]))
    assert_same(table.weights, before)


@pytest.mark.parametrize("combiner", [None, "sum"])
@pytest.mark.parametrize("real_rows", [0, 2], ids=["all padding", "one replica of padding"])
def test_a_batch_of_padding_touches_no_row(real_rows, combiner):
    ids = np.zeros((4, 3), "int32")
    ids[:real_rows] = 1
    with Mirrored().scope():
        table = ko.layers.SparseEmbedding(8, 2, mask_zero=True, combiner=combiner)
        layers = [table, keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        model.compile(ko.RowwiseAdagrad(weight_decay=0.5), "mse")
    (before,) = snapshot(table.weights)
    model.fit(ids, np.ones((4, 1)), batch_size=4, shuffle=False, verbose=0)
    has_moved = (snapshot(table.weights)[0] != before).any(axis=1)
    assert np.flatnonzero(has_moved).tolist() == [1] * bool(real_rows)


def test_many_features_in_one_layer_equal_one_device():
    expected = on_one_device(training.ours, training.model_with_tables)
    training.check_training(Mirrored(), training.ours, expected, training.model_with_tables)


def test_shard_state_is_refused():
    with Mirrored.strategy.scope():
        model = training.wide_model("masters", shard_state=True)
        with pytest.raises(ValueError, match="not supported under a TensorFlow strategy"):
            model.optimizer.build(model.weights)


def test_monitor_equals_one_device():
    training.check_monitor(Mirrored())
