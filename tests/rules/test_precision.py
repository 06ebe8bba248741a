"""Variables in 16 and 64 bits."""

import contextlib

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    Loop,
    Pair,
    assert_rounded,
    digits,
    draw,
    full_stack,
    gradients,
    make_variables,
    norm,
    number,
    ours,
    train,
)
from tests.support import BACKEND, assert_close, assert_same, tensor, to_numpy, variable

narrow = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def adamw(o):
    return o.FusedAdam(0.01, weight_decay=0.1, amsgrad=True)


def loss_on_digits(policy):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    hidden = keras.layers.Dense(64, activation="relu")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10)])
    assert hidden.kernel.dtype == policy
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
    model.compile(optimizer=ko.FusedAdam(1e-3), loss=loss)
    x, y = (part[: 56 * 32] for part in digits())  # Whole batches compile once.
    model.fit(x, y, batch_size=32, epochs=3, verbose=0)

    kernel, bias, out_kernel, out_bias = map(to_numpy, model.weights)
    logits = np.maximum(x @ kernel + bias, 0) @ out_kernel + out_bias
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y])


def test_a_bfloat16_model_learns_digits_as_float32_does():
    expected = loss_on_digits("float32")
    assert expected < 1.2  # An untrained model has 2.3.
    assert loss_on_digits("bfloat16") == pytest.approx(expected, rel=0.1)


@narrow
def test_small_updates_add_up_and_a_master_never_undoes_an_assignment(dtype):
    weight, grad = variable(np.ones(4), dtype), tensor(np.ones(4), dtype)
    optimizer = ko.FusedAdam(1e-4)
    for _ in range(200):
        optimizer.apply([grad], [weight])
    assert_rounded([weight], [np.full(4, 0.98)], dtype)
    weight.assign(tensor(np.full(4, 5), dtype))
    optimizer.apply([grad], [weight])
    assert_same([weight], [np.full(4, 5)])


@narrow
def test_assigning_one_element_keeps_the_masters_of_the_others(dtype):
    pair = Pair(adamw, dtype).train(gradients(3))
    bias = to_numpy(pair.variables[1])
    bias[2] = pair.loop.weights[1][2] = 3.0
    pair.variables[1].assign(tensor(bias, dtype))
    for grads in gradients(6, start=4):
        pair.train([grads]).check()


@narrow
def test_an_assignment_counts_for_wrappers_while_the_variable_has_no_gradient(dtype):
    pair = Pair(full_stack, dtype).train(gradients(1))
    pair.variables[1].assign(tensor(np.full(4, 3), dtype))
    for weights in (pair.loop.weights, *(getattr(x, "copy", None) for x in pair.loop.levels)):
        if weights:
            weights[1][...] = 3
    pair.train([[kernel, None] for kernel, _ in gradients(3, start=2)]).check()


@narrow
@pytest.mark.parametrize("nest", [adamw, full_stack])
def test_a_narrow_variable_is_its_float32_run_rounded_to_nearest(nest, dtype):
    pair = Pair(nest, dtype)
    for grads in gradients(6):
        pair.train([grads]).check()
    assert [v.dtype for v in pair.variables] == [dtype, dtype]
    assert {v.dtype for v in pair.optimizer.variables if "float" in v.dtype} == {"float32"}


@pytest.mark.parametrize("size", [2.0**-18, 2.0**14], ids=["tiny", "huge"])
def test_float16_gradients_are_widened_before_they_are_squared_or_summed(size):
    def nest(o):
        return o.FusedAdam(0.05, global_clipnorm=1.0, gradient_accumulation_steps=4)

    grads = [g * size for g in draw(1)]
    pair = Pair(nest, "float16").train([grads] * 8)
    pair.check()
    assert number(pair.optimizer.gradient_norm) == pytest.approx(norm(grads), rel=1e-6)


@pytest.mark.parametrize(("held", "given"), [("bfloat16", "float32"), ("float32", "float16")])
def test_a_gradient_may_have_another_type_than_its_variable(held, given):
    # The factor leaves digits that bfloat16 would drop and float16 keeps.
    pair = Pair(lambda o: o.FusedAdam(1.0, epsilon=1.0), held)
    for grads in gradients(4):
        grads = [g * (1 + 2**-4) for g in grads]
        pair.optimizer.apply([tensor(g, given) for g in grads], pair.variables)
        pair.loop.train([grads])
    pair.check()


def test_variables_of_several_types_share_one_norm_and_one_clock():
    dtypes = ["float32", "bfloat16", "float16", "float32"]
    shapes = [(3, 4), (4,)] * 2
    variables = [variable(w, dtype) for w, dtype in zip(draw(0, shapes), dtypes, strict=True)]
    train(full_stack(ours), variables, gradients(4, shapes))
    expected = Loop(full_stack, shapes).train(gradients(4, shapes)).weights
    for got, weight, dtype in zip(variables, expected, dtypes, strict=True):
        assert_rounded([got], [weight], dtype)


@pytest.fixture
def float64():
    with contextlib.ExitStack() as stack:
        if BACKEND == "jax":
            import jax

            stack.enter_context(jax.enable_x64())
        yield


@pytest.mark.usefixtures("float64")
def test_float64_variables_are_computed_in_float64():
    # The rate is a float32 variable, so the test takes one that float32 holds exactly.
    def nest(o):
        return o.FusedAdam(2.0**-4, weight_decay=0.25, amsgrad=True)

    variables = make_variables("float64")
    steps = [[g / 3 for g in grads] for grads in gradients(5)]
    train(nest(ours), variables, steps)
    assert to_numpy(variables[0]).dtype == "float64"
    assert_close(variables, Loop(nest).train(steps).weights, rtol=1e-12, atol=1e-12)


@pytest.mark.usefixtures("float64")
def test_float64_variables_train_under_wrappers():
    pair = Pair(full_stack, "float64").train(gradients(4))
    pair.check()
    assert to_numpy(pair.variables[0]).dtype == "float64"
