"""Shows an optimizer's state to `tf.train.Checkpoint`, which finds only its attributes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import Variable
from tensorflow import Tensor


def track(optimizer: keras.Optimizer, name: str, variable: Variable) -> None:
    """A checkpoint that was restored before the build assigns to `variable` here."""
    optimizer._track_trackable(variable, f"state_{name}", overwrite=True)


def track_parked(
    optimizer: keras.Optimizer,
    variables: Sequence[Variable],
    get: Callable[[], Sequence[Any]],
    put: Callable[[Sequence[Tensor]], None],
) -> None:
    """`get` and `put` have a value for each of `variables`, or none at all."""
    if variables:
        parked = _Parked([variable.dtype for variable in variables], get, put)
        optimizer._track_trackable(parked, "parked_weights", overwrite=True)


def track_text(
    optimizer: keras.Optimizer,
    name: str,
    get: Callable[[], str],
    put: Callable[[str], Callable[[], None]],
) -> None:
    """What `put` returns is called once the rest of the checkpoint is restored as well."""
    optimizer._track_trackable(_Text(get, put), name, overwrite=True)


class _Text(tf.__internal__.tracking.Trackable):
    def __init__(self, get: Callable[[], str], put: Callable[[str], Callable[[], None]]) -> None:
        self._get, self._put = get, put

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {"text": tf.constant(self._get() if tf.executing_eagerly() else "")}

    def _restore_from_tensors(self, restored: dict[str, Tensor]) -> None:
        text = restored["text"].numpy() if tf.executing_eagerly() else b""
        if text:
            # TensorFlow has no hook for the end, but holds all that it has read until then.
            weakref.finalize(restored["text"], self._put(text.decode()))


class _Parked(tf.__internal__.tracking.Trackable):
    def __init__(
        self,
        dtypes: Sequence[str],
        get: Callable[[], Sequence[Any]],
        put: Callable[[Sequence[Tensor]], None],
    ) -> None:
        self._dtypes, self._get, self._put = dtypes, get, put

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        values = self._get() if tf.executing_eagerly() else ()  # a SavedModel traces this
        stored = values or [tf.zeros(0, dtype) for dtype in self._dtypes]
        tensors = {str(i): tf.convert_to_tensor(value) for i, value in enumerate(stored)}
        return {"is_parked": tf.constant(bool(values)), **tensors}

    def _restore_from_tensors(self, restored: dict[str, Tensor]) -> None:
        if tf.executing_eagerly():
            count = len(self._dtypes) if restored["is_parked"] else 0
            self._put([restored[str(i)] for i in range(count)])
