"""Turns every kind of gradient into a dense tensor, Rows or None, and checks it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_opt._backend import ops, sparse, tensors
from keras_opt._backend.id_errors import check_id_range
from keras_opt._backend.sparse_rows import Rows, joined
from keras_opt._kernels.formats import FLOATS, wide_dtype
from keras_opt._kernels.rows import as_rows
from keras_opt._kernels.scalars import dtype_of
from keras_opt._kernels.update import Gradient
from keras_opt._types import Tensor, Variable


class SparseRows(NamedTuple):
    """A gradient for some rows of a table, on every backend. Repeated indices add up.

    It has the same meaning as `tf.IndexedSlices` or a sparse torch tensor.

    >>> table = keras.Variable(np.zeros((10, 2), "float32"))
    >>> ko.RowwiseAdagrad(0.5).apply([ko.SparseRows([3, 3], np.ones((2, 2)))], [table])
    >>> table.numpy()[3].tolist()
    [-0.5, -0.5]

    Args:
        indices: The row numbers, as integers in `[0, rows)`.
        values: The gradient's values, one row for each index.
    """

    indices: Any
    values: Any


def gather(gradient: object, variable: Variable) -> Gradient:
    if gradient is None:
        return None
    if isinstance(gradient, SparseRows):
        return _checked_rows(Rows(*gradient), variable)
    if (found := sparse.find_rows(gradient)) is None:
        return _dense(gradient, variable)
    parts = found.parts if found.is_checked else [_checked_rows(x, variable) for x in found.parts]
    if found.shape is not None and not fits(found.shape, tuple(variable.shape)):
        raise _wrong_shape(found.shape, variable)
    return joined(parts, ops)


def fits(shape: Sequence[int | None], expected: Sequence[int | None]) -> bool:
    """Whether the shapes agree. None matches any size: TensorFlow knows some only at run time."""
    if len(shape) != len(expected):
        return False
    pairs = zip(shape, expected, strict=True)
    return tuple(shape) == expected or all(a is None or b is None or a == b for a, b in pairs)


def _wrong_shape(shape: Sequence[int | None], variable: Variable) -> ValueError:
    return ValueError(
        f"The gradient of '{variable.path}' has shape {tuple(shape)}, but the variable has shape "
        f"{tuple(variable.shape)}. Pass gradients in the order of their variables."
    )


def _floats(values: object, variable: Variable) -> Tensor:
    tensor = tensors.as_tensor(values)
    dtype = dtype_of(tensor)
    if dtype.startswith("complex") or dtype == "string":
        raise ValueError(f"The gradient of '{variable.path}' must be real. Received: {dtype}.")
    return tensor if dtype in FLOATS else ops.cast(tensor, wide_dtype(variable.dtype))


def _dense(gradient: object, variable: Variable) -> Tensor:
    tensor, shape = _floats(gradient, variable), tuple(variable.shape)
    if getattr(tensor.shape, "rank", 0) is not None and not fits(tensor.shape, shape):
        raise _wrong_shape(tensor.shape, variable)
    return tensors.with_shape(tensor, shape)


def as_ids(ids: object, rows: int, table: str) -> Tensor:
    """Converts `ids` to int32 or int64 and checks their range. A compiled step drops bad ids."""
    if isinstance(ids, list | tuple | np.ndarray):
        ids = np.asarray(ids) if np.size(ids) else np.zeros(np.shape(ids), "int32")
        if ids.size and ids.dtype.kind in "iu":  # before a conversion can wrap them to 32 bits
            check_id_range(ids.min(), ids.max(), table, rows)
    ids = tensors.as_tensor(ids)
    if not keras.backend.is_int_dtype(dtype_of(ids)):
        raise ValueError(f"The indices for '{table}' must be integers. Received: {dtype_of(ids)}.")
    if dtype_of(ids) not in ("int32", "int64"):
        ids = ops.cast(ids, "int64" if dtype_of(ids) == "uint64" else "int32")
    return sparse.checked_ids(ids, rows, table)


def _checked_rows(rows: Rows, variable: Variable) -> Rows:
    shape = tuple(variable.shape)
    if not shape:
        raise ValueError(f"'{variable.path}' is a scalar and has no rows. Pass a dense gradient.")
    ids, values = as_ids(rows.ids, shape[0], variable.path), _floats(rows.values, variable)
    is_empty = tuple(ids.shape) == tuple(values.shape) == (0,)
    if not is_empty and not fits(values.shape, (*ids.shape, *shape[1:])):
        raise ValueError(
            f"The sparse gradient of '{variable.path}' has indices of shape {tuple(ids.shape)} and "
            f"values of shape {tuple(values.shape)}, but the variable has shape {shape}. "
            f"Pass values of shape {(*ids.shape, *shape[1:])}: one row for each index."
        )
    if len(ids.shape) == 1 and not is_empty:
        return Rows(ids, values)
    return Rows(ops.reshape(ids, (-1,)), as_rows(values, shape[1:], len(ids.shape)))
