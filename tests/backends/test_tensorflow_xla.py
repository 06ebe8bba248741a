"""TensorFlow's ops under XLA. On the fused path, a test fails if keras.ops does their work."""

import numpy as np
import pytest

import keras_opt as ko
from keras_opt._build import compiler
from keras_opt._kernels.selection import selector
from tests.support import assert_close, assert_same, reference_path, tensor, variable

pytestmark = pytest.mark.only("tensorflow", path="fused")

START = np.random.default_rng(0).normal(size=(23, 6))
VALUES = np.random.default_rng(1).normal(size=(5, 6))
IDS = [3, 22, 3, 0, 7]


def under_xla(function):
    import tensorflow as tf

    return tf.function(function, jit_compile=True)


def stack():
    adam = ko.FusedAdam(0.1, weight_decay=0.1, global_clipnorm=1.0, state_dtype="int8")
    return ko.FP16Optimizer(ko.ExponentialAverage(ko.Lookahead(adam, k=2)))


def indexed_slices(ids, values):
    import tensorflow as tf

    return tf.IndexedSlices(values, ids)


def distinct_slices(ids, values):
    """Their number is known only when the step runs."""
    import tensorflow as tf

    distinct, places = tf.unique(ids)
    return tf.IndexedSlices(
        tf.math.unsorted_segment_sum(values, places, tf.size(distinct)), distinct
    )


def trained(make, gradient, wrap):
    import tensorflow as tf

    optimizer, table = make(), variable(START)
    optimizer.build([table])
    step = wrap(lambda ids, values: optimizer.apply([gradient(ids, values)], [table]))
    for _ in range(3):
        step(tf.constant(IDS), tensor(VALUES))
    return [table, *optimizer.variables]


@pytest.mark.parametrize(
    ("make", "gradient"),
    [
        (stack, indexed_slices),
        (lambda: ko.RowwiseAdagrad(0.1, clipnorm=1.0), indexed_slices),
        (lambda: ko.PartialRowwiseAdam(0.1, weight_decay=0.1, clipnorm=1.0), distinct_slices),
        (lambda: ko.Lookahead(ko.LazyAdam(0.1), k=2), ko.SparseRows),
    ],
    ids=["stack", "indexed_slices", "dynamic_count", "wrapped_rows"],
)
def test_matches_eager_steps_on_keras_ops(make, gradient):
    got = trained(make, gradient, under_xla)
    with reference_path():
        assert_close(got, trained(make, gradient, lambda step: step))


def test_the_compiled_step_calls_the_kernels_and_copies_no_table():
    optimizer, table = ko.LazyAdam(clipnorm=1.0), variable(START)
    optimizer.build([table])
    step = under_xla(lambda values: optimizer.apply([ko.SparseRows(IDS, values)], [table]))
    program = step.experimental_get_compiler_ir(tensor(VALUES))(stage="optimized_hlo")
    assert program.count('custom_call_target="keras_opt_measure"') == 1
    assert program.count('custom_call_target="keras_opt_update"') == 1
    assert "f32[23,6]{1,0} copy(" not in program


def test_a_tensor_read_before_the_step_keeps_its_values():
    optimizer, weights = ko.FusedAdam(0.25), variable([1.0, 2.0])
    optimizer.build([weights])
    before = weights.value.read_value()
    under_xla(lambda g: optimizer.apply([g], [weights]))(tensor([3.0, -3.0]))
    assert_same([before], [np.array([1.0, 2.0])])
    assert_close([weights], [np.array([0.75, 2.25])])


@pytest.mark.uses_keras_ops
def test_a_failed_build_is_an_error_under_fused_and_else_one_warning(monkeypatch):
    def fail(kind):
        raise compiler.BuildError("no C++ compiler was found. Install g++")

    monkeypatch.setattr("keras_opt._backend.tensorflow.native._open_xla", fail)
    for name, value in {
        "_passed": set(),
        "_failed": {},
        "_told": set(),
        "obstacles_met": [],
    }.items():
        monkeypatch.setattr(selector, name, value)
    with pytest.raises(RuntimeError, match="Install g"):
        trained(ko.RowwiseAdagrad, indexed_slices, under_xla)

    monkeypatch.setattr(selector, "mode", "auto")
    with pytest.warns(RuntimeWarning, match="Install g") as caught:
        runs = [trained(ko.RowwiseAdagrad, indexed_slices, under_xla) for _ in range(2)]
    assert sum("Install g" in str(warning.message) for warning in caught) == 1
    assert_close(runs[0], trained(ko.RowwiseAdagrad, indexed_slices, lambda step: step))
