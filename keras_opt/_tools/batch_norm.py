"""The statistics of batch normalization, which neither an average nor a skipped step covers."""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.scalars import always, dtype_of, select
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
        # The sums are taken on the device, and only a number for each channel comes back.
        x = keras.ops.cast(inputs, wide_dtype(dtype_of(inputs)))
        axes = [axis for axis in range(len(x.shape)) if axis != layer.axis % len(x.shape)]
        is_kept = True if mask is None else keras.ops.cast(mask, "bool")[..., None]
        share = 1.0 if mask is None else float(keras.ops.mean(keras.ops.cast(mask, "float32")))
        if count := round(share * math.prod(x.shape) / x.shape[layer.axis]):
            first = keras.ops.sum(select(is_kept, x, 0.0), axes, keepdims=True) / count
            gaps = select(is_kept, x - first, 0.0)
            sums = first, keras.ops.sum(gaps, axes), keras.ops.sum(gaps * gaps, axes)
            mean, rest, squares = (np.float64(keras.ops.convert_to_numpy(x)).ravel() for x in sums)
            mean, variance = mean + rest / count, squares / count - (rest / count) ** 2
            if not np.isfinite(variance).all():  # training skips such a batch, too
                return
            shift, total = mean - self.mean, self.count + count
            self.squares = self.squares + variance * count + shift**2 * self.count * count / total
            self.mean, self.count = self.mean + shift * count / total, total


@contextlib.contextmanager
def _calling(layer: keras.Layer, call: Callable[..., Tensor]) -> Iterator[None]:
    """In this context, `call` takes the place of the layer's own."""
    own, outer = vars(layer), vars(layer).get("call")
    own["call"] = types.MethodType(call, layer)
    try:
        yield
    finally:
        del own["call"]
        own.update({"call": outer} if outer else {})


def _observing(moments: _Moments) -> Callable[..., Tensor]:
    def call(layer: keras.Layer, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("training", args and args[0]):
            moments.add(layer, inputs, kwargs.get("mask"))
        return type(layer).call(layer, inputs, *args, **kwargs)

    return call


def _guarded_call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Tensor:
    if not (layer.trainable and kwargs.get("training", args[1:2] == (True,))):
        return type(layer).call(layer, *args, **kwargs)
    statistics = [v for v in layer.weights if "moving" in v.name or "renorm" in v.name]
    before = [tensors.copy(tensors.read(variable)) for variable in statistics]
    outputs = type(layer).call(layer, *args, **kwargs)
    # A mean that is not finite makes the variance so too.
    is_finite = tensors.known(ops.sum(tensors.read(layer.moving_variance) * 0) == 0)
    if not always(is_finite):
        for variable, old in zip(statistics, before, strict=True):
            tensors.write(variable, select(is_finite, tensors.read(variable), old))
    return outputs


@contextlib.contextmanager
def guarded_statistics(model: keras.Model) -> Iterator[None]:
    """In this context, a batch whose statistics are not finite leaves the old ones as they are."""
    with contextlib.ExitStack() as stack:
        for layer in _keras.sublayers(model):
            if isinstance(layer, keras.layers.BatchNormalization):
                stack.enter_context(_calling(layer, _guarded_call))
        yield


def refresh_batch_norm(model: keras.Model, x: Any, batch_size: int = 32) -> None:
    """Recomputes the statistics of batch normalization for the current weights.

    Averaged weights need this in a loop of your own; `fit` does it by itself. The new statistics
    are the mean and variance over all of `x`, apart from batches in which they are not finite.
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
            observers.enter_context(_calling(layer, _observing(moments)))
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
