"""Keras's DataParallel and ModelParallel on four of JAX's CPU devices."""

import contextlib
import math
import re

import jax
import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._kernels.selection import selector
from tests import models
from tests.devices import training
from tests.devices.training import (
    BATCH,
    PATHS,
    ROWS,
    each_case,
    on_one_device,
    stays_sparse,
)
from tests.rules.table import RULES
from tests.support import assert_close, assert_same, snapshot

pytestmark = stays_sparse

COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


class Mesh(training.OneDevice):
    def __init__(self, distribution):
        self.distribution = distribution

    @contextlib.contextmanager
    def running(self, path="fused"):
        with self.distribution.scope(), PATHS[path]():
            yield self

    def copies(self, variable):
        """The whole variable, once from the first and once from the last holder of each part."""
        shards = variable.value.addressable_shards
        assert len(shards) == self.distribution.device_mesh.devices.size
        wholes = [np.empty(variable.shape, variable.dtype) for _ in range(2)]
        for whole, ordered in zip(wholes, (shards, shards[::-1]), strict=True):
            for shard in ordered:
                whole[shard.index] = shard.data
        return wholes


def data_parallel():
    return Mesh(keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:2]))


def model_parallel():
    mesh = keras.distribution.DeviceMesh(
        (2, 2), ["batch", "model"], keras.distribution.list_devices()
    )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*embeddings"] = ("model", None)
    layouts[".*by_rows/kernel"] = ("model", None)
    layouts[".*hidden/kernel"] = (None, "model")
    return Mesh(keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch"))


def compiled_step(model):
    """The text of the program that `fit` runs."""
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in groups)
    distribution = keras.distribution.distribution()
    batch = tuple(
        jax.device_put(x, distribution.get_data_layout(x.shape).backend_layout)
        for x in training.batches(1)
    )
    shardings = jax.tree.map(lambda value: value.sharding, state)
    step = jax.jit(model.train_step, donate_argnums=0, out_shardings=(None, shardings))
    return step.lower(state, batch).compile().as_text()


def sizes_in(text):
    shapes = re.findall(r"\b[a-z]+\d*\[([\d,]+)\]", text)
    return {math.prod(map(int, shape.split(","))) for shape in shapes}


def assert_only_rows_travel(program):
    # Less than even one number for each row of a shard.
    assert BATCH < max(sizes_in(" ".join(COLLECTIVE.findall(program)))) < ROWS // 2


def assert_split_like_the_tables(model):
    shapes = {v.value.addressable_shards[0].data.shape[0] for v in like_tables(model)}
    assert shapes == {ROWS // 2}
    kernel = model.get_layer("hidden").kernel
    like_kernel = [v for v in model.optimizer.variables if v.shape == kernel.shape]
    assert {v.value.addressable_shards[0].data.shape for v in like_kernel} == {(16, 2)}


def like_tables(model):
    return [v for v in training.everything(model) if tuple(v.shape[:1]) == (ROWS,)]


# A variable's sums and whole-tensor steps are XLA's, which sees all its shards.
@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(x, id=name, marks=() if x.is_elementwise else pytest.mark.uses_keras_ops)
        for name, x in RULES.items()
    ],
)
def test_every_rule_equals_one_device(entry):
    alone = training.trained_with(training.OneDevice(), entry)
    with model_parallel().running() as engine:
        training.check_rule(engine, entry, alone)


@each_case
def test_data_parallel_equals_one_device(nesting, path, tmp_path):
    expected = on_one_device(nesting)
    with data_parallel().running(path) as engine:
        model, _ = training.check_all(engine, nesting, expected, tmp_path)
        program = compiled_step(model)
    assert_only_rows_travel(program)
    assert ("keras_opt_update" in program) == (path == "fused")


@pytest.mark.parametrize(
    ("nesting", "path"), [*training.CASES, (training.accumulating, "reference")]
)
def test_tables_split_by_rows_equal_one_device_and_are_never_whole(nesting, path, tmp_path):
    expected = on_one_device(nesting)
    with model_parallel().running(path) as engine:
        model, loaded = training.check_all(engine, nesting, expected, tmp_path)
        program = compiled_step(model)
    assert_split_like_the_tables(model)
    assert_split_like_the_tables(loaded)
    assert_only_rows_travel(program)
    assert not re.search(rf"\[{ROWS}[,\]]", program)
    assert ("keras_opt_update" in program) == (path == "fused")


BY_ROWS, BY_COLUMNS = ("model", None), (None, "model")


def stepped_table(rule, axes=None, dtype="float32", is_compiled=True):
    """A table and its state after three steps with repeated ids, split along `axes` if given."""
    random, layout = np.random.default_rng(0), None
    if axes:
        mesh = keras.distribution.distribution().device_mesh
        layout = jax.sharding.NamedSharding(mesh.backend_mesh, jax.sharding.PartitionSpec(*axes))
    values = random.normal(size=(24, 8)).astype("float32")
    table = keras.Variable(values, dtype=dtype, name="table", layout=layout)
    optimizer = rule()
    optimizer.build([table])
    variables = [table, *optimizer.variables]
    step = jax.jit(optimizer.stateless_apply)
    for _ in range(3):
        ids = np.array([0, 5, 6, 11, 12, 12, 23, random.integers(24)], "int32")
        rows = ko.SparseRows(ids, random.normal(size=(8, 8)).astype("float32"))
        if not is_compiled:
            optimizer.apply([rows], [table])
            continue
        weights, state = step([v.value for v in variables[1:]], [rows], [table.value])
        for variable, value in zip(variables, [*weights, *state], strict=True):
            variable.assign(value)
    assert table.value.is_fully_replicated == (axes is None)
    return snapshot(variables)


ON_SHARDS = {
    "row clocks": (lambda: ko.EnsembleRowwiseAdagrad(0.1, step_ema=1, step_swap=2), BY_ROWS),
    "sweeps": (lambda: ko.EMAInPlaceRowwiseAdagrad(0.1, step_ema=2, tables="table"), BY_ROWS),
    "two mesh axes": (lambda: ko.PartialRowwiseAdam(0.1), (("batch", "model"), None)),
    "blocks": (lambda: ko.ModelAverage(ko.FusedAdam(0.1, clipnorm=1.0), 0.5), ("batch", "model")),
}


@pytest.mark.parametrize("case", ON_SHARDS)
def test_the_kernels_run_on_shards(case):
    rule, axes = ON_SHARDS[case]
    expected = stepped_table(rule)
    with model_parallel().running():
        assert_close(stepped_table(rule, axes), expected)


@pytest.mark.uses_keras_ops
@pytest.mark.parametrize("axes", [BY_COLUMNS, ("batch", "model")])
def test_accumulated_rows_are_clipped_by_the_norm_of_all_shards(axes):
    def rule():
        return ko.SparseSGD(0.1, clipnorm=0.5, gradient_accumulation_steps=2)

    expected = stepped_table(rule)
    with model_parallel().running():
        assert_close(stepped_table(rule, axes), expected)


def test_a_16_bit_table_that_is_split_by_rows_is_rounded_as_on_one_device():
    expected = stepped_table(ko.RowwiseAdagrad, dtype="bfloat16")
    with model_parallel().running():
        assert_same(stepped_table(ko.RowwiseAdagrad, BY_ROWS, "bfloat16"), expected)


def test_an_eager_step_keeps_masters_on_shards():
    expected = stepped_table(ko.FusedAdam, dtype="bfloat16")
    with model_parallel().running():
        assert_close(stepped_table(ko.FusedAdam, BY_ROWS, "bfloat16", is_compiled=False), expected)


BEYOND_KERNELS = {
    "columns": (ko.RowwiseAdagrad, BY_COLUMNS, "float32", "columns are split"),
    "16-bit state": (
        lambda: ko.FusedAdam(state_dtype="bfloat16"),
        BY_COLUMNS,
        "float32",
        "rounded",
    ),
    "8-bit state": (lambda: ko.FusedAdam(state_dtype="int8"), BY_ROWS, "float32", "rounded"),
}


@pytest.mark.uses_keras_ops
@pytest.mark.parametrize("case", BEYOND_KERNELS)
def test_what_a_shard_cannot_do_alone_is_left_to_keras_ops_and_reported(case, monkeypatch):
    monkeypatch.setattr(selector, "obstacles_met", [])
    rule, axes, dtype, reason = BEYOND_KERNELS[case]
    expected = stepped_table(rule, dtype=dtype)
    with model_parallel().running():
        assert_close(stepped_table(rule, axes, dtype), expected)
    assert re.search(f"{reason}.*met in this process", ko.kernel_report())


def test_a_bad_id_on_one_device_raises():
    with model_parallel().running():
        table = ko.layers.SparseEmbedding(8, 2, embeddings_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int32"), table])
        with pytest.raises(ValueError, match="Id 8 is out of range"):
            model.predict(np.array([0, 7, 3, 8]), batch_size=4, verbose=0)
        rows = model.predict(np.array([0, 7, 3, 7]), batch_size=4, verbose=0)
    assert_same([rows[:, 0]], [np.ones(4)])


def test_the_manuals_example_splits_the_tables():
    try:
        model = training.run_from_the_manual("ModelParallel")["model"]
    finally:
        keras.distribution.set_distribution(None)
    assert model.get_layer("table").embeddings.value.addressable_shards[0].data.shape[0] == ROWS / 2


def test_many_features_in_one_layer_equal_one_device_with_the_table_split_by_rows():
    expected, new_model = (
        on_one_device(training.ours, training.model_with_tables),
        training.model_with_tables,
    )
    with model_parallel().running() as engine:
        model = training.check_training(engine, training.ours, expected, new_model)
        assert_split_like_the_tables(model)
        assert_only_rows_travel(compiled_step(model))


def on_devices(count):
    devices = keras.distribution.list_devices()[:count]
    return Mesh(keras.distribution.DataParallel(devices=devices))


def share_of_state(model, alone):
    held = (v.value.addressable_shards[0].data for v in model.optimizer.variables)
    return training.bytes_of(held) / training.bytes_of(v.value for v in alone.optimizer.variables)


def jitted_steps(model, steps):
    optimizer = model.optimizer
    optimizer.build(model.weights)
    step, variables = jax.jit(optimizer.stateless_apply), [*model.weights, *optimizer.variables]
    for n in steps:
        grads = models.scaled(optimizer, models.draw(n, training.shapes_of(model)), model.weights)
        weights, state = step(
            [v.value for v in optimizer.variables], grads, [v.value for v in model.weights]
        )
        for variable, value in zip(variables, [*weights, *state], strict=True):
            variable.assign(value)
    return model


@pytest.mark.parametrize(
    ("case", "path"),
    [*((case, "fused") for case in training.SHARDED), ("8-bit state", "reference")],
)
def test_sharded_state_equals_one_device_and_resumes_on_fewer(case, path, tmp_path):
    with PATHS[path]():
        alone = jitted_steps(training.wide_model(case), range(6))
    with on_devices(4).running(path):
        model = jitted_steps(training.wide_model(case, shard_state=True), range(3))
        model.save(tmp_path / "model.keras")
        assert_close(training.outcome(jitted_steps(model, range(3, 6))), training.outcome(alone))
        assert share_of_state(model, alone) <= 0.3
    for engine in (on_devices(2).running(path), PATHS[path]()):
        with engine:
            loaded = jitted_steps(keras.saving.load_model(tmp_path / "model.keras"), range(3, 6))
            assert_close(training.outcome(loaded), training.outcome(alone))


def test_fit_keeps_the_state_sharded_and_the_average_is_whole():
    alone = training.wide_model("wrapped")
    training.OneDevice().fit(alone, *training.wide_batches())
    with on_devices(4).running() as engine:
        model = training.wide_model("wrapped", shard_state=True)
        engine.fit(model, *training.wide_batches())
        assert share_of_state(model, alone) <= 0.3
        assert_close(model.weights, alone.weights, atol=2e-5)
        assert_close(training.averages(model), training.averages(alone), atol=2e-5)


@pytest.mark.uses_keras_ops
@pytest.mark.parametrize("name", [name for name, entry in RULES.items() if entry.is_dense])
def test_every_dense_rule_takes_shard_state(name):
    alone = jitted_steps(models.make_model(RULES[name].make()), range(3))
    with on_devices(4).running():
        model = jitted_steps(models.make_model(RULES[name].make(shard_state=True)), range(3))
        assert_close(training.outcome(model), training.outcome(alone), atol=2e-5)


def test_monitor_equals_one_device():
    training.check_monitor(data_parallel())
