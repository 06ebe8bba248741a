"""The forms that a sparse gradient may take, and what becomes of a bad one."""

import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import BACKEND, assert_close, assert_same, snapshot, tensor, variable
from tests.tables.recipes import (
    ADAGRAD,
    RECIPES,
    ROWS,
    TABLE,
    WIDTH,
    apply,
    every_recipe,
    integers,
    random_rows,
    rows,
    to_backend,
)

GRADIENT = random_rows(np.random.default_rng(0))._replace(indices=np.array([7, 2, 7, 0], "int32"))


def after_one_step(gradient):
    expected = ADAGRAD.numpy([TABLE])
    expected.apply([gradient])
    return expected.weights


def native_sparse(indices, values):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(tensor(values), integers(indices), integers(TABLE.shape))
    import torch

    return torch.sparse_coo_tensor(
        integers([indices], "int64"), tensor(values), TABLE.shape, check_invariants=False
    )


@pytest.mark.only("tensorflow", "torch")
def test_the_backends_own_sparse_type_means_the_same_as_sparse_rows():
    values = GRADIENT.values.copy()
    values[1] = 0  # This row decays only if the gradient is not made dense.
    table = variable(TABLE)
    ADAGRAD.optimizer().apply([native_sparse(GRADIENT.indices, values)], [table])
    assert_close([table], after_one_step(GRADIENT._replace(values=values)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_sparse_rows_may_hold_numpy_arrays_with_either_width_of_id(dtype):
    table = variable(TABLE)
    gradient = ko.SparseRows(GRADIENT.indices.astype(dtype), GRADIENT.values)
    ADAGRAD.optimizer().apply_gradients([(gradient, table)])
    assert_close([table], after_one_step(GRADIENT))


def test_a_step_leaves_the_gradient_as_it_was():
    gradient = to_backend(GRADIENT)
    ko.RowwiseAdagrad(clipnorm=0.1, loss_scale_factor=2.0).apply([gradient], [variable(TABLE)])
    assert_same([gradient.indices, gradient.values], GRADIENT)


def test_stateless_apply_returns_the_step_and_changes_none_of_its_inputs():
    table, optimizer = variable(TABLE), ADAGRAD.optimizer()
    optimizer.build([table])
    inputs = [keras.ops.convert_to_tensor(v) for v in (table, *optimizer.variables)]
    before = snapshot(inputs)
    weights, _ = optimizer.stateless_apply(inputs[1:], [to_backend(GRADIENT)], inputs[:1])
    assert_close(weights, after_one_step(GRADIENT))
    assert_same(inputs, before)
    assert_same([table, *optimizer.variables], before)


@pytest.mark.only("torch")
def test_a_table_is_updated_in_place():
    table = variable(TABLE)
    address = table.value.data_ptr()
    apply(ADAGRAD.optimizer(), [GRADIENT], [table])
    assert table.value.data_ptr() == address
    assert_close([table], after_one_step(GRADIENT))


@pytest.mark.only("tensorflow", "jax")
def test_a_value_read_before_the_step_does_not_change():
    table = variable(TABLE)
    earlier = table.value.read_value() if BACKEND == "tensorflow" else table.value
    apply(ADAGRAD.optimizer(), [GRADIENT], [table])
    assert_same([earlier], [TABLE])


def test_a_dense_rule_reads_rows_as_a_gradient_that_is_zero_elsewhere():
    dense = np.zeros_like(TABLE)
    np.add.at(dense, *GRADIENT)
    from_rows, from_dense = variable(TABLE), variable(TABLE)
    for table, gradient in ((from_rows, GRADIENT), (from_dense, dense)):
        apply(ko.FusedAdam(0.1, epsilon=1.0, weight_decay=0.1), [gradient], [table])
    assert_close([from_rows], [from_dense])


@every_recipe
def test_a_gradient_with_no_rows_changes_no_row_but_counts_as_an_update(recipe):
    start = np.hstack([TABLE[:, :2]] * 2)  # With equal halves, a whole-table event moves nothing.
    recipe = recipe.but(momentum=0.5) if "step_swap" in recipe.options else recipe
    table, optimizer = variable(start, name="table"), recipe.for_variables()
    expected = recipe.numpy([start])
    apply(optimizer, [rows([])], [table])
    assert_same([table], [start])

    apply(optimizer, [GRADIENT], [table])
    expected.apply([rows([])])
    expected.apply([GRADIENT])
    assert_close([table], expected.weights)


def test_a_gradient_with_no_rows_has_a_norm_of_zero_and_is_no_overflow():
    table, optimizer = variable(TABLE), ko.FP16Optimizer(ko.RowwiseAdagrad(global_clipnorm=1.0))
    apply(optimizer, [rows([])], [table])
    assert_same([table], [TABLE])
    assert float(optimizer.gradient_norm) == 0
    assert int(optimizer.skipped_steps) == 0


def assert_refused(make_gradient, *patterns):
    """The call fails with these words, and changes nothing, not even the variable before it."""
    variables = [variable(TABLE, name="users"), variable(TABLE, name="films")]
    optimizer = RECIPES["lazy_adam"].optimizer()
    apply(optimizer, [GRADIENT, GRADIENT], variables)
    before = snapshot([*variables, *optimizer.variables])
    with pytest.raises(ValueError, match=patterns[0]) as error:
        optimizer.apply([to_backend(GRADIENT), make_gradient()], variables)
    for pattern in patterns[1:]:
        error.match(pattern)
    assert_same([*variables, *optimizer.variables], before)


@pytest.mark.parametrize("bad_id", [ROWS, -1, 2**31 - 1, -(2**31)])
def test_an_id_out_of_range_is_refused_with_the_tables_size(bad_id):
    assert_refused(lambda: to_backend(rows([1, 2, bad_id, 3])), rf"\b{ROWS}\b")


def test_a_wide_id_does_not_wrap_round_to_a_real_row():
    ids = np.array([1, 2, 2**32 + 3, 4], "int64")
    assert_refused(lambda: ko.SparseRows(ids, GRADIENT.values), rf"\b{ROWS}\b")


@pytest.mark.only("tensorflow", "torch")
def test_an_id_out_of_range_in_the_backends_own_sparse_type_is_refused():
    assert_refused(lambda: native_sparse([1, 2, 37, 3], GRADIENT.values), rf"\b{ROWS}\b")


def test_more_indices_than_rows_are_refused_with_both_shapes():
    indices, values = integers([1, 2, 3]), tensor(np.ones((2, WIDTH)))
    assert_refused(lambda: ko.SparseRows(indices, values), r"\(3,\)", r"\(2, 4\)")


def test_rows_of_the_wrong_width_are_refused_with_both_shapes():
    indices, values = integers([1, 2]), tensor(np.ones((2, 1)))
    assert_refused(lambda: ko.SparseRows(indices, values), r"\(2, 1\)", r"\(10, 4\)", "films")


def test_indices_that_are_not_integers_are_refused():
    assert_refused(lambda: ko.SparseRows(tensor([1.5, 2, 3, 4]), GRADIENT.values), "float32")


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("bad_id", [37, -1])
def test_a_graph_fails_on_an_id_out_of_range_before_it_changes_a_row(bad_id):
    import tensorflow as tf

    table, optimizer = variable(TABLE), ADAGRAD.optimizer()
    optimizer.build([table])
    step = tf.function(lambda ids: optimizer.apply([ko.SparseRows(ids, GRADIENT.values)], [table]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"\b{ROWS} rows"):
        step(integers([1, 2, bad_id, 3]))
    assert_same([table], [TABLE])


@pytest.mark.only("jax")
def test_a_jitted_step_drops_ids_out_of_range_and_warns():
    import jax

    table, optimizer = variable(TABLE), ADAGRAD.optimizer()
    optimizer.build([table])

    @jax.jit
    def step(state, weights, ids):
        return optimizer.stateless_apply(
            state, [ko.SparseRows(ids, keras.ops.ones((4, WIDTH)))], weights
        )

    def step_and_store():
        state = [v.value for v in optimizer.variables]
        weights, state = step(state, [table.value], integers([1, -1, 37, 3]))
        for v, value in zip([table, *optimizer.variables], [*weights, *state], strict=True):
            v.assign(value)
        jax.effects_barrier()

    with pytest.warns(RuntimeWarning, match=rf"\b{ROWS}\b"):
        step_and_store()
    assert_close([table], after_one_step(rows([1, 3])))


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("form", [tuple, list, np.array])
def test_indexed_slices_take_their_shape_in_any_form(form):
    import tensorflow as tf

    table, shape = variable(TABLE), form([ROWS, WIDTH])
    slices = tf.IndexedSlices(tensor(GRADIENT.values), integers(GRADIENT.indices), shape)
    ADAGRAD.optimizer().apply([slices], [table])
    assert_close([table], after_one_step(GRADIENT))


def test_rows_of_width_zero_take_a_step():
    optimizer, table = ko.RowwiseAdagrad(global_clipnorm=1.0), variable(np.zeros((3, 0)))
    optimizer.apply([ko.SparseRows([1], np.zeros((1, 0)))], [table])
    assert snapshot([optimizer.iterations, optimizer.gradient_norm]) == [1, 0]


@pytest.mark.only("torch")
def test_a_tables_gradient_is_strided_and_converts_to_a_sparse_tensor():
    layer = ko.layers.SparseEmbedding(5, 1)
    layer(np.array([3, 1, 3])).sum().backward()
    gradient = layer.embeddings.value.grad
    assert not gradient.is_sparse
    assert gradient.coalesce().indices().tolist() == [[1, 3]]
    assert gradient.coalesce().values().tolist() == [[1.0], [2.0]]


@pytest.mark.only("torch", path="fused")
def test_torchs_modules_are_hooked_only_once_a_table_exists():
    script = """
import keras_opt as ko
from torch.nn.modules.module import _global_module_registration_hooks as hooks
print(len(hooks))
for _ in range(2):
    ko.layers.SparseEmbedding(5, 1).build()
print(len(hooks))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["0", "1"]
