"""Recomputes the statistics of batch normalization, which a weight average does not cover."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._state import averaging
from keras_opt._types import Tensor


class _Moments:
    """The mean and variance over all batches, merged with Chan, Golub and LeVeque's formula."""

    def __init__(self) -> None:
        self.count = 0.0
        self.mean: Any = 0.0
        self.squares: Any = 0.0

    def add(
        self, layer: keras.layers.BatchNormalization, inputs: Tensor, mask: Tensor | None
    ) -> None:
        x = keras.ops.convert_to_numpy(inputs).astype("float64")
        is_kept = True if mask is None else keras.ops.convert_to_numpy(mask).astype(bool)[..., None]
        is_kept = np.broadcast_to(is_kept, x.shape)
        axes = tuple(axis for axis in range(x.ndim) if axis != layer.axis % x.ndim)
        count = is_kept.sum() / x.shape[layer.axis]
        if count:
            mean, variance = x.mean(axes, where=is_kept), x.var(axes, where=is_kept)
            shift, total = mean - self.mean, self.count + count
            self.squares = self.squares + variance * count + shift**2 * self.count * count / total
            self.mean, self.count = self.mean + shift * count / total, total


@contextlib.contextmanager
def _observing(layer: keras.layers.BatchNormalization, moments: _Moments) -> Iterator[None]:
    def call(inputs: Tensor, training: bool | None = None, mask: Tensor | None = None) -> Tensor:
        if training:
            moments.add(layer, inputs, mask)
        return type(layer).call(layer, inputs, training=training, mask=mask)

    vars(layer)["call"] = call
    try:
        yield
    finally:
        del vars(layer)["call"]


def refresh_batch_norm(model: keras.Model, x: Any, batch_size: int = 32) -> None:
    """Recomputes the statistics of batch normalization for the current weights.

    Averaged weights need this, since the stored statistics belong to the training weights. The new
    statistics are the mean and variance over all of `x`, and replace the old ones completely.
    Frozen layers and all other state, such as dropout's seeds, are not changed. If the model
    currently holds an average, as inside `averaged()`, the old statistics are restored together
    with the training weights.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    >>> ko.refresh_batch_norm(model, np.array([[1.0], [2.0], [6.0]]), batch_size=2)
    >>> model.layers[0].moving_mean.numpy().tolist()
    [3.0]

    Args:
        model: The model whose `BatchNormalization` layers are refreshed.
        x: Arrays or tensors as for `predict`, or a finite iterable of batches. A batch that is a
            tuple is `(inputs, targets, ...)`, as for `fit`.
        batch_size: The batch size to use if `x` is given as arrays.
    """
    batch_size = _checks.integer("batch_size", batch_size)
    _keras.sync_state(model)
    if not model.built:
        raise ValueError("The model is not built, so it has no statistics. Train or call it first.")
    found = [
        (layer, _Moments())
        for layer in _keras.sublayers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    if not found:
        return
    batches = 0
    with contextlib.ExitStack() as observers:
        for layer, moments in found:
            observers.enter_context(_observing(layer, moments))
        # This scope discards the layers' own updates, so an error leaves the model unchanged.
        observers.enter_context(keras.StatelessScope())
        for batch in _batches(x, batch_size, model):
            tensors.step_function(functools.partial(model, training=True))(batch)
            batches += 1
    if not batches:
        raise ValueError("`x` holds no data. Pass some of the training inputs.")
    for average in averaging.swapped_into(model.weights):
        average.back_up_statistics(_keras.statistics_of(model))
    for layer, moments in found:
        if moments.count:
            layer.moving_mean.assign(moments.mean)
            layer.moving_variance.assign(moments.squares / moments.count)


def _is_batched(x: Any, model: keras.Model) -> bool:
    leaves = keras.tree.flatten(x)
    if not all(hasattr(leaf, "shape") for leaf in leaves):
        return True
    if not isinstance(x, list):
        return False
    # A list holds either batches, or one array for each of the model's inputs.
    if inputs := getattr(model, "inputs", None):
        return len(leaves) > len(inputs)
    return all(isinstance(item, tuple) for item in x)


def _batches(x: Any, batch_size: int, model: keras.Model) -> Iterator[Any]:
    if _is_batched(x, model):
        indexed = isinstance(x, keras.utils.PyDataset)
        for batch in (x[i] for i in range(len(x))) if indexed else x:
            inputs = batch[0] if isinstance(batch, tuple | list) else batch
            yield keras.tree.map_structure(_as_input, inputs)
        return
    leaves = keras.tree.flatten(x)
    if len(lengths := {len(leaf) for leaf in leaves}) > 1:
        raise ValueError(
            f"The arrays of `x` must have one length. Received: lengths {sorted(lengths)}. "
            "If they are batches, pass `iter(x)`."
        )
    for start in range(0, max(lengths, default=0), batch_size):
        rows = slice(start, start + batch_size)
        yield keras.tree.pack_sequence_as(x, [_as_input(leaf[rows]) for leaf in leaves])


def _as_input(values: Any) -> Tensor:
    return keras.ops.convert_to_tensor(
        values if keras.ops.is_tensor(values) else np.asarray(values)
    )
