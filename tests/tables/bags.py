"""A tiny regression on bags of ids, as a Keras model and as a NumPy training loop.

Row 8 is never looked up. Row 9 is looked up only by a sample of weight zero, so its gradient is
all zero: it counts as touched, and decays, only if the gradient reaches the rule as rows.
"""

import contextlib
import warnings

import keras
import numpy as np

import keras_opt as ko
from tests.support import BACKEND
from tests.tables.numpy_rules import Rows
from tests.tables.recipes import ROWS, TABLE, WIDTH

BATCH, BAG = 4, 3
_rng = np.random.default_rng(1)
IDS = _rng.integers(8, size=(3 * BATCH, BAG), dtype="int32")
IDS[1] = 9
TARGETS = _rng.normal(size=(len(IDS), 1)).astype("float32")
SAMPLE_WEIGHTS = (IDS[:, 0] != 9).astype("float32")
KERNEL = _rng.uniform(-1, 1, (WIDTH, 1)).astype("float32")
BIAS = np.array([0.25], "float32")
START = [TABLE, KERNEL, BIAS]


def sparse_embedding(**options):
    return ko.layers.SparseEmbedding(ROWS, WIDTH, **{"combiner": "sum", **options})


def regression(features, start=START):
    """`Dense(1)` on `features(ids)`."""
    ids = keras.Input((BAG,), dtype="int32")
    model = keras.Model(ids, keras.layers.Dense(1, name="head")(features(ids)))
    model.set_weights(start)
    return model


def regression_for(recipe):
    """The model with the layer that the rule needs, and the weights it starts from."""
    if not recipe.splits_tables:
        return regression(sparse_embedding()), START
    start = [np.hstack([TABLE, TABLE[::-1]]), KERNEL, BIAS]
    return regression(ko.layers.FastSlowEmbedding(ROWS, WIDTH, combiner="sum"), start), start


def fit(model, optimizer, ids=IDS, **compile_options):
    model.compile(optimizer=optimizer, loss="mse", **compile_options)
    model.fit(ids, TARGETS, BATCH, sample_weight=SAMPLE_WEIGHTS, shuffle=False, verbose=0)


def batches(ids=IDS):
    parts = (np.split(array, len(ids) // BATCH) for array in (ids, TARGETS, SAMPLE_WEIGHTS))
    return zip(*parts, strict=True)


def summed(table, ids):
    return table[ids, :WIDTH].sum(axis=1)


def numpy_gradients(weights, batch, features=summed, penalty=lambda table: 0):
    """Dense gradients of the batch's loss, by central differences in float64."""
    ids, targets, sample_weights = batch
    table, kernel, bias = weights = [np.array(w, "float64") for w in weights]

    def loss():
        errors = (features(table, ids) @ kernel + bias - targets)[:, 0]
        return np.mean(sample_weights * errors**2) + penalty(table)

    def slope(array, index, h=1e-6):
        middle, losses = array[index], []
        for offset in (h, -h):
            array[index] = middle + offset
            losses.append(loss())
        array[index] = middle
        return (losses[0] - losses[1]) / (2 * h)

    return [np.reshape([slope(w, i) for i in np.ndindex(w.shape)], w.shape) for w in weights]


def numpy_fit(rule, ids=IDS, touched=np.unique, **loss_options):
    """The weights after one epoch. `touched` picks a batch's rows; None keeps gradients dense."""
    for batch in batches(ids):
        table, *others = numpy_gradients(rule.weights, batch, **loss_options)
        if touched is not None:
            indices = touched(batch[0])
            table = Rows(indices, table[indices])
        rule.apply([table, *others])
    return rule.weights


def eager_gradients(loss, variables):
    """The gradients of `loss()`, in the form that the backend's own autodiff gives them."""
    if BACKEND == "torch":
        import torch

        return list(torch.autograd.grad(loss(), [v.value for v in variables], allow_unused=True))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            value = loss()
        return tape.gradient(value, variables)
    import jax

    def pure(values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return loss()

    return jax.grad(pure)([v.value for v in variables])


@contextlib.contextmanager
def dense_warnings(count):
    """Expect this many warnings that a table's gradient arrived dense."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(w.message) for w in caught if issubclass(w.category, UserWarning)]
    assert sum("dense" in message for message in messages) == count, messages
