"""FusedAdam's formula, its step count per variable, and the gradients that it takes."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    SHAPES,
    Loop,
    Pair,
    TorchAdam,
    draw,
    fit,
    full_stack,
    gradients,
    make_data,
    make_variables,
    number,
    ours,
    scaled,
    train,
)
from tests.support import BACKEND, assert_close, assert_same, snapshot, tensor, to_numpy, variable


def adamw(o):
    return o.FusedAdam(0.05, weight_decay=0.1)


@pytest.mark.parametrize(
    ("options", "kind", "torch_options"),
    [
        ({}, "Adam", {}),
        ({"learning_rate": 0.05, "weight_decay": 0.2}, "AdamW", {"lr": 0.05, "weight_decay": 0.2}),
        (
            {"learning_rate": 0.05, "weight_decay": 0.3, "adam_w_mode": False},
            "Adam",
            {"lr": 0.05, "weight_decay": 0.3},
        ),
        (
            {"learning_rate": 0.05, "beta_2": 0.5, "amsgrad": True},
            "Adam",
            {"lr": 0.05, "betas": (0.9, 0.5), "amsgrad": True},
        ),
        (
            {"learning_rate": 0.05, "beta_1": 0.0, "epsilon": 0.5},
            "Adam",
            {"lr": 0.05, "betas": (0.0, 0.999), "eps": 0.5},
        ),
    ],
    ids=["defaults", "decoupled_decay", "l2_decay", "amsgrad", "large_epsilon"],
)
def test_equals_torch(options, kind, torch_options):
    variables, steps = make_variables(), gradients(8)
    train(ko.FusedAdam(**options), variables, steps)
    assert_close(variables, TorchAdam(draw(0), kind, **torch_options).train(steps).weights)


def test_bias_correction_can_be_left_out():
    Pair(lambda o: o.FusedAdam(0.01, bias_correction=False)).train(gradients(4)).check()


def test_a_late_variable_starts_with_steps_of_the_learning_rate():
    variables = make_variables()
    optimizer = ko.FusedAdam(0.01)
    ones = [tensor(np.ones(shape)) for shape in SHAPES]
    for _ in range(1000):
        optimizer.apply([ones[0], None], variables)
    start = draw(0)[1]
    assert_same(variables[1:], [start])
    for count in range(1, 13):
        optimizer.apply(ones, variables)
        assert_close(variables[1:], [start - 0.01 * count])


def test_a_missing_gradient_pauses_decay_moments_and_count():
    steps = gradients(8)
    steps[2][0] = steps[3][0] = steps[5][1] = None
    variables = make_variables()
    train(adamw(ours), variables, steps)
    assert_close(variables, TorchAdam(draw(0), lr=0.05, weight_decay=0.1).train(steps).weights)


def test_zeros_are_an_ordinary_step():
    zeros = [np.zeros(shape) for shape in SHAPES]
    steps = [zeros, draw(1), zeros, zeros]
    variables = make_variables()
    train(adamw(ours), variables, steps)
    assert_close(variables, TorchAdam(draw(0), lr=0.05, weight_decay=0.1).train(steps).weights)


def test_a_step_with_no_gradient_at_all_warns_and_moves_nothing():
    pair = Pair(adamw).train(gradients(1))
    before = snapshot(pair.variables)
    with pytest.warns(UserWarning, match="No variable has a gradient"):
        pair.optimizer.apply([None, None], pair.variables)
    assert_same(pair.variables, before)
    assert_close(pair.train(gradients(2, start=5)).variables, pair.loop.weights)


@pytest.mark.only(path="fused")
def test_an_unused_variable_under_fit_decays_on_jax_alone():
    class WithSpare(keras.layers.Dense):
        def build(self, input_shape):
            super().build(input_shape)
            self.spare = self.add_weight(shape=(4,), initializer="ones")

    layer = WithSpare(4)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(optimizer=adamw(ours), loss="mse")
    fit(model, *make_data(4))
    # JAX's trainer hands over zeros where the other two hand over None.
    expected = (1 - 0.05 * 0.1) ** 4 if BACKEND == "jax" else 1.0
    assert_close([layer.spare], [np.full(4, expected)])


def test_variables_may_come_in_part_or_in_another_order():
    optimizer, variables = adamw(ours), make_variables()
    optimizer.build(variables)
    first, second, third = gradients(3)
    train(optimizer, variables[::-1], [first[::-1]])
    train(optimizer, variables[1:], [second[1:]])
    optimizer.apply(scaled(optimizer, third, variables))
    Loop(adamw).train([first, [None, second[1]], third]).check(optimizer, variables)


def test_variables_with_one_path_keep_their_own_state():
    shapes = [(4,), (4,)]
    variables = [variable(w, name="twin") for w in draw(0, shapes)]
    optimizer, steps = adamw(ours), gradients(3, shapes)
    train(optimizer, variables, steps)
    Loop(adamw, shapes).train(steps).check(optimizer, variables)


def test_scalars_and_empty_variables_train():
    shapes = [(), (0, 4), (4,)]
    Pair(full_stack, shapes=shapes).train(gradients(3, shapes)).check()


@pytest.mark.only(path="fused")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_element_is_updated_across_vector_and_thread_boundaries(dtype):
    shapes = [(1,), (17,), (3, 5, 7), (200_003,)]
    Pair(full_stack, dtype, shapes).train(gradients(3, shapes)).check()


@pytest.mark.only(path="fused")
def test_many_variables_train_in_one_step():
    shapes = SHAPES * 35
    nest = lambda o: o.FusedAdam(0.05, epsilon=0.1, global_clipnorm=1.0)  # noqa: E731
    Pair(nest, shapes=shapes).train(gradients(2, shapes)).check()


def test_a_step_writes_into_no_tensor_of_the_caller():
    shapes = [(4,), (4,)]
    start, grad = tensor(draw(0)[1]), tensor(draw(1)[1])
    variables = make_variables(shapes=shapes)
    for v in variables:
        v.assign(start)
    optimizer = ko.FusedAdam(0.05, clipnorm=0.5, loss_scale_factor=4.0)
    optimizer.apply([grad, grad], variables)
    assert_same([start, grad], [draw(0)[1], draw(1)[1]])
    assert_close(variables, [draw(0)[1] - 0.05 * np.sign(draw(1)[1])] * 2)


@pytest.mark.only("torch")
def test_strided_gradients_are_read_in_their_own_layout():
    pair = Pair(adamw)
    for matrix, vector in gradients(2):
        transposed = tensor(matrix.T.copy()).T
        repeated = tensor(vector[:1]).expand(4)
        pair.optimizer.apply([transposed, repeated], pair.variables)
        pair.loop.train([[matrix, np.full(4, vector[0])]])
    pair.check()


@pytest.mark.only("torch")
def test_autograd_notices_that_a_step_changed_a_saved_weight():
    variables = make_variables()
    loss = (variables[0].value ** 2).sum()
    train(adamw(ours), variables, gradients(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def as_sparse_rows(indices, values):
    return ko.SparseRows(keras.ops.array(indices, "int32"), tensor(values))


def as_indexed_slices(indices, values):
    import tensorflow as tf

    return tf.IndexedSlices(tensor(values), tf.constant(indices), tf.constant(SHAPES[0]))


def as_torch_sparse(indices, values):
    import torch

    return torch.sparse_coo_tensor([indices], tensor(values), SHAPES[0], check_invariants=True)


@pytest.mark.parametrize(
    "as_rows",
    [
        as_sparse_rows,
        pytest.param(as_indexed_slices, marks=pytest.mark.only("tensorflow")),
        pytest.param(as_torch_sparse, marks=pytest.mark.only("torch")),
    ],
)
def test_rows_add_up_to_a_dense_gradient(as_rows):
    pair = Pair(adamw).train(gradients(1))
    values, vector = draw(2)
    pair.optimizer.apply([as_rows([2, 0, 2], values), tensor(vector)], pair.variables)
    pair.loop.train([[np.stack([values[1], np.zeros(4), values[0] + values[2]]), vector]])
    pair.check()


def test_building_again_keeps_the_state():
    pair = Pair(full_stack).train(gradients(2))
    state = list(pair.optimizer.variables)
    pair.optimizer.build(pair.variables)
    assert list(map(id, pair.optimizer.variables)) == list(map(id, state))
    pair.train(gradients(2, start=3)).check()


@pytest.mark.only(path="fused")
def test_the_state_lists_nothing_twice_and_no_variable_of_the_model():
    optimizer, variables = full_stack(ours), make_variables()
    optimizer.build(variables)
    everything = [*optimizer.variables, *variables]
    assert len(set(map(id, everything))) == len(everything)


@pytest.mark.only(path="fused")
def test_a_step_keeps_the_shape_and_type_of_all_state():
    optimizer, variables = full_stack(ours), make_variables("bfloat16")
    optimizer.build(variables)
    before = [(tuple(v.shape), v.dtype) for v in optimizer.variables]
    train(optimizer, variables, gradients(3))
    values = [keras.ops.convert_to_tensor(v.value) for v in optimizer.variables]
    assert [(to_numpy(v).shape, keras.ops.dtype(v)) for v in values] == before


def test_without_a_scaler_the_scale_is_one_and_nothing_is_measured():
    optimizer = Pair(adamw).train(gradients(1)).optimizer
    assert number(optimizer.loss_scale) == 1
    assert number(optimizer.skipped_steps) == 0
    assert optimizer.gradient_norm is None
