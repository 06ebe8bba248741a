"""Exposes an optimizer's state to `tf.train.Checkpoint`, which finds only its attributes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import Variable
from tensorflow import Tensor


def track(optimizer: keras.Optimizer, name: str, variable: Variable) -> None:
    """Tracks `variable`. A checkpoint restored before the build assigns its value at this point."""
    optimizer._track_trackable(variable, f"state_{name}", overwrite=True)


def untrack_list(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
    """Drops the optimizer's list of these variables, which would restore them by their position."""
    ids = list(map(id, variables))
    for name, child in optimizer._trackable_children().items():
        if isinstance(child, list) and list(map(id, child)) == ids:
            optimizer._delete_tracking(name)


def track_backups(
    optimizer: keras.Optimizer,
    variables: Sequence[Variable],
    get: Callable[[], Sequence[Any]],
    put: Callable[[Sequence[Tensor]], None],
) -> None:
    """Tracks the weights that are set aside while an average is swapped in.

    `get` returns, and `put` receives, either one value for each of `variables` or an empty
    sequence.
    """
    if variables:
        backups = _Backups([variable.dtype for variable in variables], get, put)
        optimizer._track_trackable(backups, "parked_weights", overwrite=True)


def track_text(
    optimizer: keras.Optimizer,
    name: str,
    get: Callable[[], str],
    put: Callable[[str], Callable[[], None]],
) -> None:
    """Tracks a string. `put` returns a callback, which runs when the whole restore has finished."""
    optimizer._track_trackable(_Text(get, put), name, overwrite=True)


class _Text(tf.__internal__.tracking.Trackable):
    def __init__(self, get: Callable[[], str], put: Callable[[str], Callable[[], None]]) -> None:
        self._get, self._put = get, put

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {"text": tf.constant(self._get() if tf.executing_eagerly() else "")}

    def _restore_from_tensors(self, restored: dict[str, Tensor]) -> None:
        text = restored["text"].numpy() if tf.executing_eagerly() else b""
        if text:
            # TensorFlow has no hook for the end of a restore, but it frees this tensor only then.
            weakref.finalize(restored["text"], self._put(text.decode()))


class _Backups(tf.__internal__.tracking.Trackable):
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
