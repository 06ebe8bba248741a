"""Sums the rows of a sparse gradient by id, on keras.ops."""

import math

from keras_opt._backend import ops, shards, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import select
from keras_opt._types import Tensor


def _inside(ids: Tensor, parameter: Parameter) -> Tensor:
    """Replaces each out-of-range id with the id just past the end of the table."""
    return select((ids >= 0) & (ids < parameter.rows), ids, parameter.rows)


def _sum_by_row(ids: Tensor, values: Tensor, parameter: Parameter) -> Tensor:
    if shards.split_axes(parameter.variable):
        return shards.sum_rows(parameter.variable, _inside(ids, parameter), values)
    return ops.segment_sum(values, _inside(ids, parameter), parameter.rows + 1)[:-1]


def as_rows(values: Tensor, shape: tuple[int, ...], leading_axes: int = 1) -> Tensor:
    """Reshapes `values` to `(count, *shape)`. With empty rows, -1 cannot infer the count."""
    count = -1 if math.prod(shape) else math.prod(ops.shape(values)[:leading_axes])
    return ops.reshape(values, (count, *shape))


def densified(rows: Rows, parameter: Parameter) -> Tensor:
    return _sum_by_row(rows.ids, ops.cast(rows.per_id(ops), parameter.wide_dtype), parameter)


def merged(rows: Rows, parameter: Parameter) -> Rows:
    """Sums the rows of repeated ids, and returns distinct ids with a matrix of their sums.

    To keep shapes static, the result is padded with rows of zeros whose id is past the table's end.
    """
    if rows.is_aligned:
        is_touched, values = (
            rows.ids > 0,
            ops.reshape(rows.values, (parameter.rows, parameter.width)),
        )
        ids = select(is_touched, tensors.arange(parameter.rows, values), parameter.rows)
        return Rows(ids, select(is_touched[:, None], values, 0.0))
    ids = _inside(rows.ids, parameter)
    values = ops.cast(as_rows(rows.per_id(ops), (parameter.width,)), parameter.wide_dtype)
    if ids.shape[0] == 0:
        return Rows(ids, values)
    order = ops.argsort(ids)
    ids, values = ops.take(ids, order, axis=0), ops.take(values, order, axis=0)
    is_first = ids != ops.concatenate([ids[:1] - 1, ids])[:-1]
    segments, count = ops.cumsum(ops.cast(is_first, "int32")) - 1, ops.shape(ids)[0]
    ids = (
        ops.segment_sum(select(is_first, ids - parameter.rows, 0), segments, count) + parameter.rows
    )
    sums = ops.segment_sum(values, segments, count)
    return Rows(ids, select((ids < parameter.rows)[:, None], sums, 0.0))
