"""Training under a TensorFlow distribution strategy.

Each replica runs the whole step on its own copy of the variables, from gradients that were summed
first. The copies stay equal because the step is deterministic.
"""

import tensorflow as tf
from keras import Variable
from tensorflow import Tensor

from keras_opt._backend.protocols import DataParallel
from keras_opt._backend.sparse_rows import TABLE_MARK, Gradient, Rows
from keras_opt._backend.tensorflow.sparse import with_filler
from keras_opt._backend.tensorflow.tensors import is_under_xla, ops


def replica_context() -> tf.distribute.ReplicaContext | None:
    """The replica context, if there are other replicas."""
    replica = tf.distribute.get_replica_context()
    if replica is None and tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise RuntimeError(
            "Under a distribution strategy, gradients must be applied inside `strategy.run`."
        )
    return replica if replica and replica.num_replicas_in_sync > 1 else None


def _sendable(values: Tensor) -> Tensor:
    """TensorFlow's collectives refuse bfloat16."""
    return tf.cast(values, "float32") if values.dtype == tf.bfloat16 else values


def _without_fillers(slices: tf.IndexedSlices, variable: Variable) -> Rows:
    ids, values = slices.indices, slices.values
    if is_under_xla():  # XLA needs static shapes, and ignores ids past the table's end
        return Rows(tf.where(ids < 0, tf.constant(variable.shape[0], ids.dtype), ids), values)
    is_kept = ids >= 0
    if getattr(getattr(variable, TABLE_MARK, None), "masks_zero", False):  # see `sparse._RowSlices`
        is_kept &= tf.not_equal(ids, 0) | tf.reduce_any(tf.not_equal(values, 0), axis=1)
    return Rows(tf.boolean_mask(ids, is_kept), tf.boolean_mask(values, is_kept))


class TensorFlowDataParallel(DataParallel):
    def devices(self) -> None:
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "`shard_state=True` is not supported under a TensorFlow strategy, which mirrors "
                "every variable. Leave it out, and save memory with `state_dtype`; or train on JAX "
                "or torch."
            )

    def sum_over_replicas(
        self, gradients: list[Gradient], variables: list[Variable]
    ) -> list[Gradient]:
        replica = replica_context()
        if replica is None:
            return gradients
        # Sparse gradients stay sparse: the all-reduce concatenates their rows.
        given = [
            with_filler(tf.IndexedSlices(_sendable(g.per_id(ops)), g.ids), -1)
            if isinstance(g, Rows)
            else _sendable(g)
            for g in gradients
            if g is not None
        ]
        sums = iter(replica.all_reduce(tf.distribute.ReduceOp.SUM, given) if given else ())
        summed: list[Tensor] = [None if g is None else next(sums) for g in gradients]
        return [
            _without_fillers(total, variable) if isinstance(g, Rows) else total
            for g, total, variable in zip(gradients, summed, variables, strict=True)
        ]


data_parallel = TensorFlowDataParallel()
