"""A step on a torch accelerator must not wait for it. These tests need none."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._backend import tensors
from keras_opt._backend.paths import Path
from keras_opt._kernels.selection import selector
from tests.support import assert_close, assert_same, tensor, variable

pytestmark = pytest.mark.only("torch", path="fused")


def dense_stack():
    adam = ko.FusedAdam(global_clipnorm=1.0, gradient_accumulation_steps=2, use_ema=True)
    return ko.FP16Optimizer(ko.ModelAverage(ko.ExponentialAverage(ko.Lookahead(adam))))


def rows_stack():
    return ko.FP16Optimizer(ko.Lookahead(ko.EnsembleRowwiseAdagrad(clipnorm=1.0)))


@pytest.mark.parametrize("make", [dense_stack, rows_stack])
def test_a_step_reads_no_value_from_the_device(make):
    """A tensor on the meta device has no values, so that any read raises."""
    with keras.device("meta"), selector.using(Path("shapes only")):
        variables = [keras.Variable("zeros", (4, 2), name=name) for name in "abc"]
        variables[0].constraint = lambda w: w.clamp_min(0)
        optimizer = make()
        optimizer.build(variables)
        rows = ko.SparseRows(keras.ops.zeros((3,), "int32"), keras.ops.ones((3, 2)))
        before = variables[1].value._version
        optimizer.apply([keras.ops.ones((4, 2)), rows, None], variables)
    assert variables[1].value._version > before


def test_a_failed_loss_scale_raises_on_a_later_step_and_keeps_the_weights(monkeypatch):
    # As on a GPU: no value is known, no assertion can fail, and a poll sees the step before.
    seen = [None]
    monkeypatch.setattr(tensors, "known", lambda value: value)
    monkeypatch.setattr(tensors, "fail_if", lambda *args: False)
    monkeypatch.setattr(tensors, "poll", lambda v: seen.append(tensors.fetch(v)) or seen[-2])
    optimizer = ko.FP16Optimizer(ko.FusedAdam(0.25), init_scale=2.0, min_loss_scale=1.0)
    weights = variable([1.0])
    optimizer.apply([tensor([np.inf])], [weights])
    with pytest.raises(FloatingPointError, match="loss scale"):
        optimizer.apply([tensor([1.0])], [weights])
    assert_same([weights], [np.ones(1)])
    optimizer.apply([tensor([1.0])], [weights])
    assert_close([weights], [np.array([0.75])])


@pytest.mark.parametrize("combiner", [None, "sum"])
def test_a_lookup_that_cannot_raise_drops_bad_ids_and_warns(combiner, monkeypatch):
    monkeypatch.setattr("keras_opt._backend.torch.sparse._drops_bad_ids", lambda ids: True)
    layer = ko.layers.SparseEmbedding(3, 1, embeddings_initializer="ones", combiner=combiner)
    layer.build((None, 3))
    with pytest.warns(RuntimeWarning, match=r"\b3 rows"):
        found = layer(keras.ops.array([[-1, 1, 3]]))
    assert_same([found], [np.array([[1.0]] if combiner else [[[0.0], [1.0], [0.0]]])])
    found.sum().backward()
    ko.RowwiseAdagrad(0.5).apply([layer.embeddings.value.grad], [layer.embeddings])
    assert_close([layer.embeddings], [np.array([[1.0], [0.5], [1.0]])])
