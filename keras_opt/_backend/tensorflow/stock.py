"""Steps a stock Keras optimizer inside one of our wrappers, on TensorFlow."""

import keras
import tensorflow as tf
from keras import Variable
from tensorflow import Tensor

from keras_opt import _keras
from keras_opt._backend.protocols import Stock
from keras_opt._backend.sparse_rows import Gradient
from keras_opt._backend.tensorflow.data_parallel import replica_context
from keras_opt._backend.tensorflow.sparse import with_filler
from keras_opt._backend.tensorflow.tensors import tensors
from keras_opt._types import Flag


class TensorFlowStock(Stock):
    def apply(
        self,
        flag: Flag,
        optimizer: keras.Optimizer,
        gradients: list[Gradient],
        variables: list[Variable],
    ) -> None:
        if _keras.stateless_scope():
            raise ValueError(
                f"On TensorFlow, the stock optimizer {type(optimizer).__name__} has no "
                "`stateless_apply`. Call `apply`, or wrap one of keras_opt's rules instead."
            )
        replica = replica_context()
        if replica is None:
            tensors.when(flag, (), lambda: optimizer.apply(gradients, variables))
            return

        # A stock optimizer clips each replica's gradient and then sums them. The gradients are
        # summed already, so the first replica gets the whole sum and the others get zeros.
        is_first = tf.equal(replica.replica_id_in_sync_group, 0)

        def share(gradient: Tensor) -> Tensor:
            if isinstance(gradient, tf.IndexedSlices):
                count = tf.where(is_first, tf.size(gradient.indices), 0)
                values, indices = gradient.values[:count], gradient.indices[:count]
                return with_filler(tf.IndexedSlices(values, indices, gradient.dense_shape), 0)
            return tf.where(is_first, gradient, tf.zeros_like(gradient))

        # Replicas cannot synchronize inside a conditional, so one conditional encloses all of them.
        def across_replicas(
            strategy: tf.distribute.Strategy, flags: object, shares: object
        ) -> None:
            def act() -> None:
                strategy.extended.call_for_each_replica(
                    lambda own: optimizer.apply(own, variables), args=(shares,)
                )

            tensors.when(strategy.experimental_local_results(flags)[0], (), act)

        shares = [None if g is None else share(g) for g in gradients]
        replica.merge_call(across_replicas, args=(flag, shares))


stock = TensorFlowStock()
