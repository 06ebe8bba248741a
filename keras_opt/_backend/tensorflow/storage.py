"""Creates and edits variables outside a step on TensorFlow, without a second copy in memory."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from keras import Variable
from tensorflow import Tensor

from keras_opt import _keras
from keras_opt._backend.protocols import Storage


def _copies(variable: Variable) -> list[tf.Variable]:
    stored = _keras.storage(variable)
    return list(stored.values) if isinstance(stored, tf.distribute.DistributedValues) else [stored]


class TensorFlowStorage(Storage):
    def filled(self, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        return tf.constant(np.full(shape, value, dtype))

    def assembled(self, shape: tuple[int, ...], dtype: str, chunks: Iterable[Tensor]) -> Tensor:
        with tf.init_scope():
            whole, start = tf.raw_ops.Empty(shape=shape, dtype=dtype), 0
            for chunk in chunks:
                ids = tf.range(start, start := start + len(chunk))
                whole = tf.raw_ops.InplaceUpdate(x=whole, i=ids, v=tf.cast(chunk, dtype))
        return whole

    def overwrite_rows(self, variable: Variable, ids: np.ndarray, rows: Tensor) -> None:
        for copy in _copies(variable):
            updates = tf.cast(rows, copy.dtype)
            tf.raw_ops.ResourceScatterNdUpdate(
                ref=copy.handle, indices=ids[:, None], updates=updates
            )

    def replace_value(self, variable: Variable, value: Tensor) -> None:
        old = _copies(variable)
        strategy = getattr(_keras.storage(variable), "distribute_strategy", None)
        _keras.set_shape(variable, value.shape)
        with (strategy or tf.distribute.get_strategy()).scope(), tf.device(old[0].device):
            _keras.initialize_anew(variable, value)
        for copy in old:  # so that a stale graph fails instead of training the old table
            tf.raw_ops.DestroyResourceOp(resource=copy.handle)


storage = TensorFlowStorage()
