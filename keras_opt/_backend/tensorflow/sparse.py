"""Lookups and sparse gradients on TensorFlow."""

import warnings
from typing import Any

import tensorflow as tf
from keras import Variable
from tensorflow import Tensor

from keras_opt import _keras
from keras_opt._backend.common import DROPPED_NOTE, Found, Rows, bad_id_message, check_id_range
from keras_opt._backend.tensorflow.tensors import is_under_xla, local, ops, read

# XLA needs fixed shapes, so there an id is left out by moving it past every table. XLA's scatters
# drop such an id, and its gathers read the last row.
_LEFT_OUT = 2**31 - 1

_SPREAD_OVER_BAG = "keras_opt_spread_over_bag"

# XLA also drops assertions. It counts bad ids here instead, by the message that they deserve.
_dropped_ids: dict[str, tf.Variable] = {}


def lookup(table: Variable, ids: Tensor, pooled: bool, skips_zero: bool, trains: bool) -> Tensor:
    value, counted = table.value, tf.not_equal(ids, 0)
    if is_under_xla():
        kept = tf.where(counted, ids, tf.constant(_LEFT_OUT, ids.dtype)) if skips_zero else ids
        rows = tf.gather(value, kept)
        rows = tf.where(tf.not_equal(kept, _LEFT_OUT)[..., None], rows, tf.zeros((), rows.dtype))
    elif skips_zero:
        flat = tf.reshape(ids, [-1])
        places = tf.where(tf.not_equal(flat, 0))[:, 0]
        kept = tf.gather(flat, places)
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            # TensorFlow crashes when it sums empty rows over replicas, so row 0 gets zeros.
            kept, places = tf.pad(kept, [[0, 1]]), tf.pad(places, [[0, 1]], constant_values=-1)
        rows = tf.gather(value, kept)
        rows = tf.math.unsorted_segment_sum(rows, places, tf.size(flat))
        rows = tf.reshape(rows, tf.concat([tf.shape(ids), [table.shape[1]]], 0))
        rows.set_shape(ids.shape.concatenate(table.shape[1:]))
    else:
        rows = tf.gather(value, ids)
    if pooled:
        rows = _pooled(rows) if rows.shape[-2] else tf.reduce_sum(rows, axis=-2)
    elif skips_zero:
        rows = tf.where(counted[..., None], rows, tf.stop_gradient(tf.gather(value, [0])[0]))
    return rows if trains else tf.stop_gradient(rows)


@tf.custom_gradient
def _pooled(rows: Tensor) -> Any:
    multiples = [1] * (rows.shape.rank - 2) + [rows.shape[-2], 1]

    def backward(per_bag: Tensor) -> Tensor:
        per_bag = tf.expand_dims(tf.convert_to_tensor(per_bag), -2)
        return tf.tile(per_bag, multiples, name=_SPREAD_OVER_BAG)

    return tf.reduce_sum(rows, axis=-2), backward


def lay_out_by_rows(table: Variable) -> None:
    pass


def is_sparse(value: Any) -> bool:
    return isinstance(value, tf.SparseTensor | tf.RaggedTensor)


def padded(gradient: Any) -> Any:
    return gradient


def find_rows(gradient: Any) -> Found | None:
    if not isinstance(gradient, tf.IndexedSlices):
        return None
    ids, values = gradient.indices, gradient.values
    # In a graph, take a pooled lookup's gradient from before it is spread: that op is then pruned.
    if tf.is_symbolic_tensor(values) and values.op.type == "Reshape" and values.shape.rank == 2:
        spread = values.op.inputs[0].op
        if spread.type == "Tile" and spread.name.rpartition("/")[2].startswith(_SPREAD_OVER_BAG):
            per_bag = tf.reshape(spread.inputs[0], (-1, values.shape[1]))
            bag = int(tf.get_static_value(spread.inputs[1])[-2])
            return Found((Rows(ids, per_bag, bag),), is_checked=True)
    return Found((Rows(ids, values),), is_checked=False)


def dense_shape(gradient: Any) -> tuple[int, ...] | None:
    if gradient.dense_shape is None:
        return None
    shape = tf.get_static_value(tf.convert_to_tensor(gradient.dense_shape))
    return None if shape is None else tuple(shape.tolist())


def sparse_for_stock(rows: Rows, shape: tuple[int, ...]) -> Any:
    return tf.IndexedSlices(rows.per_id(ops), rows.ids, tf.constant(shape, rows.ids.dtype))


def checked_ids(ids: Tensor, rows: int, table: str) -> Tensor:
    if tf.executing_eagerly():
        if (on_host := ids.numpy()).size:
            check_id_range(on_host.min(), on_host.max(), table, rows)
        return ids
    is_bad = (ids < 0) | (ids >= rows)
    message = bad_id_message(table, rows)
    if not is_under_xla():
        with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(is_bad), [message])]):
            return tf.identity(ids)
    if message not in _dropped_ids:
        with tf.init_scope():
            _dropped_ids[message] = tf.Variable(
                0.0,
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
    is_news = tf.reduce_any(is_bad & tf.not_equal(ids, _LEFT_OUT))
    _dropped_ids[message].assign_add(tf.cast(is_news, "float32"))
    return tf.where(is_bad, tf.constant(_LEFT_OUT, ids.dtype), ids)


def warn_of_dropped_ids() -> None:
    if not tf.executing_eagerly():
        return
    for message, count in _dropped_ids.items():
        if count.numpy():
            count.assign(0.0)
            warnings.warn(message + DROPPED_NOTE, RuntimeWarning, stacklevel=2)


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    source = read(variable) if _keras.stateless_scope() else local(variable)
    return tf.gather(source, tf.minimum(ids, variable.shape[0] - 1))


def write_rows(variable: Variable, ids: Tensor, rows: Tensor) -> None:
    if not is_under_xla():
        counts = ids < variable.shape[0]
        ids, rows = tf.boolean_mask(ids, counts), tf.boolean_mask(rows, counts)
    if _keras.stateless_scope():
        variable.assign(tf.tensor_scatter_nd_update(read(variable), ids[:, None], rows))
    else:
        tf.raw_ops.ResourceScatterNdUpdate(
            ref=local(variable).handle, indices=ids[:, None], updates=rows
        )
